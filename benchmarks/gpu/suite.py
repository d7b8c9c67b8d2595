"""tests/test_cuda.py as a job. A test that needs a missing package counts as skipped."""

import os
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu.records import Setting, Skip
from benchmarks.gpu.worker import missing_package

_TESTS = Path(__file__).parents[2] / "tests" / "test_cuda.py"


def cuda_tests(setting: Setting) -> str:
    if setting.device == "cpu":
        raise Skip("they need a CUDA device")
    # Our own `addopts` need pytest-xdist, and the machine's plugins are no concern of these tests.
    options = ["-o", "addopts=", "-p", "no:cacheprovider", "-q", "--tb=short"]
    options += ["-m", "not slow", "-k", "not stand_in_device", f"--basetemp={setting.folder / 'tests'}"]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    code = pytest.main([str(_TESTS), *options], [tally := _Tally()])
    summary = ", ".join(f"{count} {what}" for what, count in sorted(tally.counts.items()))
    if code or not tally.counts["passed"]:
        raise RuntimeError(f"pytest exited with {int(code)}: {summary or 'no test ran'}")
    return summary


class _Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and (package := missing_package(call.excinfo and call.excinfo.value)):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"{package} is not installed")
            self.counts[f"skipped without {package}"] += 1
        elif call.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        return report
