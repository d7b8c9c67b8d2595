"""A comparison rests on other runs, which may be replaced after it is saved. It is then marked as outdated."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from tempsae.artifacts import folders
from tempsae.runs.folder import Run


def places(run: Run, others: Sequence[Run]) -> dict[str, list[Any]]:
    """What a comparison records of the other runs, among its settings. The runs may be moved together or apart."""
    paths = [other.path.resolve() for other in others]
    return {
        "against": [other.identity for other in others],
        "places": [[os.path.relpath(path, run.path.resolve()), str(path)] for path in paths],
    }


class ComparedRuns:
    def __init__(self, run: Run) -> None:
        self._folder = run.path.resolve()
        self._is_replaced = cache(self._look)

    def marked(self, made_with: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        """A row's values, in which the entry of each run that was replaced is `outdated`."""
        if "places" not in made_with:
            return values
        others = zip(made_with["against"], made_with["places"], strict=True)
        replaced = [self._is_replaced(identity, *own) for identity, own in others]
        return outdated(values, replaced) if any(replaced) else values

    def _look(self, identity: str, *places: str) -> bool:
        """A run that is gone was not replaced: what was found in it stays true of it."""
        for place in places:
            if folders.kind_of(folder := self._folder / place) == folders.RUN:
                return folders.identity(folder) != identity
        return False


def outdated(values: dict[str, Any], which: Sequence[bool]) -> dict[str, Any]:
    """Of an edge's row or a selection's totals, each of which has an entry for each other run."""
    column = "counterparts" if "counterparts" in values else "against"
    entries = [
        entry | {"outdated": True} if is_outdated else entry
        for entry, is_outdated in zip(values[column], which, strict=True)
    ]
    return values | {column: entries, "needs_retest": ["compare"]}
