"""Run every stage on a GPU against the CPU, and time it. Exits with 1 if anything fails."""

import argparse
import json
import math
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

REQUIRED = ("torch", "numpy", "scipy", "numba", "safetensors", "transformers", "rich", "pytest")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)

    from rich.console import Console

    from benchmarks.gpu import plan, printing, substitutes, worker
    from benchmarks.gpu.records import Setting

    console, outcomes = Console(markup=False, highlight=False, soft_wrap=True), []
    for name, how in (substituted := substitutes.install()).items():
        console.print(f"{name} is not installed. Its substitute, for this command's own files, is {how}.")
    if not find_spec("nnsight"):
        console.print("nnsight is not installed, so stores come from a plain forward pass and not from `extract`.")
    with tempfile.TemporaryDirectory(prefix="tempsae-gpu-") as folder:
        setting = Setting(Path(folder), options.device, options.scale, options.tiny)
        for outcome in worker.outcomes(plan.jobs(), setting, 60 * options.minutes):
            console.print(printing.line(outcome))
            outcomes.append(outcome)
    console.print("", *printing.summary(outcomes, setting), sep="\n")

    passed = all(outcome.status != "failed" for outcome in outcomes)
    if options.json:
        figures = {"passed": passed, "device": setting.device, "scale": setting.scale, "tiny": setting.tiny}
        figures |= {"substitutes": substituted, "jobs": [asdict(one, dict_factory=_finite) for one in outcomes]}
        options.json.write_text(json.dumps(figures, indent=1) + "\n")
    return 0 if passed else 1


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N or cpu")
    parser.add_argument("--scale", type=float, help="multiplies the timed inputs; by default 1, or 0.01 on the CPU")
    parser.add_argument("--tiny", action="store_true", help="a toy model and dictionary, to try the command itself")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop within this time; by default 7.5")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings there")
    options = parser.parse_args(arguments)
    if options.scale is None:
        options.scale = 0.01 if options.device == "cpu" else 1.0
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error(f"--device must be cuda, cuda:N or cpu, not {options.device!r}.")
    if not (0 < options.scale < math.inf and 0 < options.minutes < math.inf):
        parser.error("--scale and --minutes must be above 0.")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, not {options.json}.")
    if missing := [name for name in REQUIRED if not find_spec(name)]:
        parser.error(f"Nothing can run without: pip install {' '.join(missing)}")
    return options


def _finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in items}


if __name__ == "__main__":
    sys.exit(main())
