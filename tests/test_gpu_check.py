"""`python -m benchmarks.gpu`: it passes on a CPU, it can fail, and one failure hides nothing."""

import json
import os
import shutil
import subprocess
import time
import venv
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import tempsae
from benchmarks.gpu import checks, inputs, plan, stores, worker
from benchmarks.gpu.__main__ import REQUIRED, main
from benchmarks.gpu.records import Difference, Job, Setting

ROOT = Path(__file__).parent.parent
TESTS = "tests/test_cuda.py"


def named(jobs, status):
    return {job["name"]: job["remark"] for job in jobs if job["status"] == status}


def wrong_refit(setting):
    """The real check, on a device whose lasso has the wrong penalty."""
    train, penalties = tempsae.train, iter([0.2, None])
    checks._refitted.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempsae, "train", lambda *given, **more: train(*given, **more, refit_penalty=next(penalties)))
        return checks.refit(setting)


def test_every_stage_passes_and_a_wrong_one_fails(tmp_path, monkeypatch, capsys):
    jobs = plan.jobs()
    monkeypatch.setattr(plan, "jobs", lambda: [*jobs, Job("wrong", wrong_refit)])
    assert main(["--device", "cpu", "--tiny", "--scale", "0.001", "--json", str(tmp_path / "found.json")]) == 1
    found, printed = json.loads((tmp_path / "found.json").read_text()), capsys.readouterr().out
    assert [*named(found["jobs"], "failed")] == ["wrong"] and [*named(found["jobs"], "skipped")] == [TESTS], printed
    assert not found["passed"] and not found["substitutes"]
    assert "is NOT within 0.02" in printed and "Failed: wrong." in printed
    speeds = [job["speed"] for job in found["jobs"] if job["name"].startswith("time")]
    assert speeds and all(one["tokens"] > 0 and one["busy"] > 0 and one["host_bytes"] > 1e8 for one in speeds)


def fine(setting):
    return "fine"


def raising(setting):
    raise RuntimeError("CUDA error")


def dying(setting):
    os._exit(3)


def hanging(setting):
    time.sleep(600)


def lacking(setting):
    import a_package_that_is_absent  # noqa: F401


def misspelt(setting):
    import tempsae.a_module_that_is_absent  # noqa: F401


def test_a_broken_job_hides_no_other(tmp_path):
    jobs = [Job(work.__name__, work) for work in (raising, dying, lacking, misspelt)]
    jobs += [Job("dependent", fine, "raising"), Job("last", fine)]
    outcomes = list(worker.outcomes(jobs, Setting(tmp_path, "cpu"), 600))
    assert [one.status for one in outcomes] == ["failed", "failed", "skipped", "failed", "skipped", "passed"]
    assert "exit code 3" in outcomes[1].remark and outcomes[2].remark == "a_package_that_is_absent is not installed"


def test_the_budget_holds(tmp_path):
    outcomes = list(worker.outcomes([Job("hanging", hanging)] * 6, Setting(tmp_path, "cpu"), 1))
    assert {one.status for one in outcomes} == {"failed"}
    assert "stopped after" in outcomes[0].remark and "no time was left" in outcomes[-1].remark


@pytest.mark.parametrize(("device", "cpu"), [([], []), ([0], [0]), ([None], [1]), ([1], [1, 1]), (1.1, 1)])
def test_nothing_to_compare_is_no_pass(device, cpu):
    assert not Difference.relative("", device, cpu, 0.05).within


@pytest.mark.slow
def test_the_plain_pass_stores_what_extract_does(tmp_path):
    inputs.save_model(Setting(tmp_path, "cpu", tiny=True))
    inputs.save_text(tmp_path / "text.jsonl", 10_000, 48, 0)
    made = (
        tempsae.open_store(make(tmp_path / "model", tmp_path / "text.jsonl", 9216, "cpu", tmp_path / make.__name__))
        for make in (stores.by_plain_pass, stores.extracted)
    )
    for one, other in zip(*made, strict=True):
        assert one.tokens.equal(other.tokens) and one.mask.equal(other.mask)
        np.testing.assert_allclose(one.activations, other.activations, atol=1e-4, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="it compiles a mock of the driver's library")
def test_the_drivers_busy_share_is_read(tmp_path):
    from benchmarks.gpu.meter import utilisation

    source = """
        #include <string.h>
        static int gpu;
        int nvmlInit_v2(void) { return 0; }
        int nvmlDeviceGetHandleByUUID(const char *id, void **found) { *found = &gpu; return strcmp(id, "GPU-1"); }
        int nvmlDeviceGetUtilizationRates(void *of, unsigned *rates) { rates[0] = 83; rates[1] = 7; return of != &gpu; }
    """
    library = str(tmp_path / "nvml.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    assert utilisation("GPU-1", library)() == 0.83
    assert utilisation("GPU-2", library) is None and utilisation("GPU-1", library + ".absent") is None


def install_stand_in(setting):
    from tempsae import devices
    from tests import stand_in

    device = stand_in.install()
    devices.choose = lambda name: device if name == "cuda" else devices.CPU
    return "a stand-in"


@pytest.mark.slow
def test_it_passes_on_a_stand_in_device(tmp_path):
    jobs = [replace(job, work=install_stand_in) if job.name == plan.MACHINE else job for job in plan.jobs()]
    jobs = [job for job in jobs if job.name != TESTS]
    outcomes = list(worker.outcomes(jobs, Setting(tmp_path, "cuda", 0.001, tiny=True), 3600))
    assert [one for one in outcomes if one.status != "passed"] == []


def bare_environment(folder):
    """Links to just the listed packages and their own requirements, from this environment. Returns its Python."""
    venv.create(folder, symlinks=True)
    (site,), waiting, seen = folder.glob("lib/python*/site-packages"), [*REQUIRED, "typer"], set()
    while waiting:
        if (package := metadata.distribution(waiting.pop())).name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or ())
            waiting += [one.name for one in needs if not one.marker or one.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(site)}:
                (site / top).symlink_to(package.locate_file(top))
    return folder / "bin/python"


@pytest.mark.slow
def test_it_passes_with_only_the_listed_packages(tmp_path):
    command = [bare_environment(tmp_path / "venv"), "-E", "-m", "benchmarks.gpu", "--device", "cpu", "--tiny"]
    done = subprocess.run([*command, "--json", tmp_path / "found.json"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert {"xxhash", "msgspec", "psutil"} <= found["substitutes"].keys() and "SHA-256" in done.stdout
    without = dict.fromkeys(["check extract", "check splicing", "check intervene"], "nnsight is not installed")
    assert named(found["jobs"], "skipped") == without | {TESTS: "they need a CUDA device"}
