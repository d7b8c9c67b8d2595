"""`run`: a recipe's steps, at every point of its grid or at one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tempsae.registry import command
from tempsae.settings.recipe import RunSettings


@dataclass
class Point:
    """One point of a recipe's grid, or the whole of a recipe that has none."""

    values: dict[str, Any]  # the grid's keys and their values here
    steps: dict[str, Any]  # each command's name and its result, in the order run


@dataclass
class RunResult:
    path: Path
    points: list[Point]


@command(
    "run",
    RunSettings,
    "quickstart",
    "quickstart --set extract.data=notes.txt --set train.topk=32",
    "paper-grid --index 7 --out runs/grid",
    in_recipes=False,
    uses_torch=False,
)
def run(settings: RunSettings) -> RunResult:
    """Run a recipe's steps in order, skipping finished ones."""
    from tempsae.pipeline.running import run_recipe

    path, points = run_recipe(settings)
    return RunResult(path, [Point(values, steps) for values, steps in points])
