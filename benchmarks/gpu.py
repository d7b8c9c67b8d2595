"""Run every stage on a GPU against the CPU, and time it. Exits with 1 if anything fails."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import checks, findings, jobs, planted, stages
from benchmarks.jobs import Job, Setting, Skip

_ROOT = Path(__file__).parents[1]
_TESTS = "tests/test_cuda.py"


def plan() -> list[Job]:
    """The checks come first, so they also compile the kernels before anything is timed."""
    return [
        Job("machine", _machine),
        Job("model", planted.save_model, "machine"),
        Job("reference", checks.reference, "model"),
        Job("check extract", checks.extract, "reference"),
        Job("check stage 1", checks.stage_1, "reference"),
        Job("check refit", checks.refit, "reference"),
        Job("check aggregate", checks.aggregate, "reference"),
        Job("check probe", checks.probe, "reference"),
        Job("check eval", checks.evaluate, "reference"),
        Job("check splicing", checks.splice, "reference"),
        Job("check intervene", checks.intervene, "reference"),
        Job("check circuit", checks.circuit, "reference"),
        Job("check synth", checks.synth, "machine"),
        Job("report", checks.report, "reference"),
        Job(_TESTS, _cuda_tests, "machine"),
        *stages.JOBS,
    ]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N or cpu")
    parser.add_argument("--scale", type=float, help="multiplies the timed inputs; by default 1, or 0.01 on the CPU")
    parser.add_argument("--tiny", action="store_true", help="a toy model and dictionary, to try the command itself")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop within this time; by default 7.5")
    options = jobs.parse(parser, arguments)
    scale = options.scale or (0.01 if options.device == "cpu" else 1.0)
    with tempfile.TemporaryDirectory(prefix="tempsae-gpu-") as folder:
        setting = Setting(Path(folder), options.device, scale, options.tiny)
        return findings.show(jobs.outcomes(plan(), setting, 60 * options.minutes), options.device, options.json)


def _machine(setting: Setting) -> str:
    import torch

    if setting.device == "cpu":
        device = "the CPU, so each check compares it with itself"
    elif (index := torch.device(setting.device).index or 0) < torch.cuda.device_count():
        device = torch.cuda.get_device_name(index)
    else:
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU {index}. Use --device cpu to try this command")
    return f"{device}; PyTorch {torch.__version__}; CPU threads: {torch.get_num_threads()}"


def _cuda_tests(setting: Setting) -> str:
    if setting.device == "cpu":
        raise Skip("they need a CUDA device")
    # Our own `addopts` need pytest-xdist, and the machine's plugins are no concern of these tests.
    options = ["-o", "addopts=", "-p", "no:cacheprovider", "-q", "--tb=short"]
    options += ["-m", "not cluster", f"--basetemp={setting.folder / 'tests'}"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", _TESTS, *options]
    done = subprocess.run(command, cwd=_ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    summary = done.stdout.strip().rpartition("\n")[2]
    if done.returncode or "passed" not in summary:
        print(done.stdout)
        raise RuntimeError(f"pytest exited with {done.returncode}: {summary}")
    return summary


if __name__ == "__main__":
    sys.exit(main())
