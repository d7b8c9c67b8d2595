"""`python -m benchmarks.gpu`: it passes on a CPU, it can fail, and one failure hides nothing."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import tempsae
from benchmarks import checks, gpu
from benchmarks.findings import Difference
from benchmarks.jobs import Job, Setting, outcomes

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


@pytest.mark.cluster
def test_every_stage_passes_and_a_wrong_one_fails(tmp_path, monkeypatch, capsys):
    jobs = gpu.plan()
    monkeypatch.setattr(gpu, "plan", lambda: [*jobs, Job("wrong", wrong_refit)])
    assert gpu.main(["--device", "cpu", "--tiny", "--scale", "0.001", "--json", str(tmp_path / "found.json")]) == 1
    found, printed = json.loads((tmp_path / "found.json").read_text()), capsys.readouterr().out
    assert [*named(found["jobs"], "failed")] == ["wrong"] and [*named(found["jobs"], "skipped")] == [TESTS], printed
    assert not found["passed"]
    assert "is NOT within 0.02" in printed and "Failed: wrong." in printed
    rows = [row for job in found["jobs"] for row in job["rows"]]
    assert len(rows) == 7 and all(row["rate"] > 0 and row["busy"] > 0 and row["peak_bytes"] > 1e8 for row in rows)


@pytest.mark.parametrize(
    ("are_planted", "passes"), [("11110011", True), ("11110000", False), ("01111111", False), ("", False)]
)
def test_the_probe_fails_unless_the_top_edges_are_the_planted_ones(are_planted, passes, tmp_path, monkeypatch):
    probed = SimpleNamespace(features=[SimpleNamespace(max_activation=1.0)])
    pairs = [("w0", "w1" if is_planted == "1" else "w5") for is_planted in are_planted]
    monkeypatch.setattr(checks, "_on_both", lambda *_, **__: (probed, probed))
    monkeypatch.setattr(checks, "_word_pairs", lambda _: pairs)
    assert all(one.within for one in checks.probe(Setting(tmp_path, "cpu"))) == passes


def fine(setting):
    return "fine"


def raising(setting):
    raise RuntimeError("CUDA error")


def dying(setting):
    os._exit(3)


def hanging(setting):
    time.sleep(600)


def test_a_broken_job_hides_no_other(tmp_path):
    jobs = [Job("raising", raising), Job("dying", dying), Job("dependent", fine, "raising"), Job("last", fine)]
    found = list(outcomes(jobs, Setting(tmp_path, "cpu")))
    assert [one.status for one in found] == ["failed", "failed", "skipped", "passed"]
    assert "CUDA error" in found[0].remark and "exit code 3" in found[1].remark


def test_the_budget_holds(tmp_path):
    found = list(outcomes([Job("hanging", hanging)] * 6, Setting(tmp_path, "cpu"), 1))
    assert {one.status for one in found} == {"failed"}
    assert "stopped after" in found[0].remark and "no time was left" in found[-1].remark


@pytest.mark.parametrize(("device", "cpu"), [([], []), ([0], [0]), ([None], [1]), ([1], [1, 1]), (1.1, 1)])
def test_nothing_to_compare_is_no_pass(device, cpu):
    assert not Difference.relative("", device, cpu, 0.05).within


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="it compiles a mock of the driver's library")
def test_the_drivers_busy_share_is_read(tmp_path):
    from benchmarks.measuring import utilisation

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
    from tempsae.base import devices
    from tests import stand_in

    device = stand_in.install()
    devices.choose = lambda name: device if name == "cuda" else devices.CPU
    return "a stand-in"


@pytest.mark.slow
def test_it_passes_on_a_stand_in_device(tmp_path):
    jobs = [replace(job, work=install_stand_in) if job.name == "machine" else job for job in gpu.plan()]
    jobs = [job for job in jobs if job.name != TESTS]
    found = outcomes(jobs, Setting(tmp_path, "cuda", 0.001, tiny=True), 3600)
    assert [one for one in found if one.status != "passed"] == []
