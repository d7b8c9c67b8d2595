"""The commands that a report suggests. The page names no local path, so each has RUN where the run's folder goes."""

import shlex
from dataclasses import replace
from itertools import count

from tempsae.registry import analyses
from tempsae.runs.folder import Run
from tempsae.runs.saved import selection_names
from tempsae.settings.base import flag
from tempsae.settings.selection import SelectionOptions

_BETTER = {"intervene": ["--mode", "patch"]}


def steps(run: Run) -> list[str]:
    """The analyses that add evidence to this run's edges."""
    return [step for step, command in analyses().items() if command.saves.evidence and command.saves.suits(run)]


def step(command: str, name: str | None, run: str = "RUN") -> str:
    return shlex.join(["tempsae", command, run, *_BETTER.get(command, ()), *(["--name", name] if name else ())])


def selecting(run: Run, options: SelectionOptions, name: str) -> str:
    """A pipe that makes a selection and all of its evidence. It takes a free name, and so outdates nothing."""
    taken, defaults = selection_names(run), SelectionOptions().essential()
    name = next(free for number in count(1) if (free := f"{name}-{number}" if number > 1 else name) not in taken)
    words = []
    for key, value in options.essential().items():
        if value != defaults.get(key):
            for one in value if isinstance(value, tuple) else [value]:
                words += [flag(key)] if one is True else [flag(key), str(one)]
    later = [step(command, name, "-") for command in steps(run)]
    return " | ".join([f"{step('aggregate', name)} {shlex.join(words)}", *later, "tempsae report -"])


def longer(run: Run, options: SelectionOptions, min_lag: int) -> str:
    return selecting(run, replace(options, min_lag=min_lag), f"lag-{min_lag}")


def general(run: Run) -> str:
    return selecting(run, SelectionOptions(rank="general"), "general")
