"""The results that analyses save in a run, each with the selection of edges that it is about.

`aggregate` makes the selection. A result about another selection, or another training of the run, is outdated: it
stays on the disk, and is never returned from here. Only `save` writes.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from tempsae.artifacts import files
from tempsae.artifacts.folders import SELECTIONS
from tempsae.edges import AggregateResult, Edge
from tempsae.errors import InputError
from tempsae.registry import COMMANDS, analyses
from tempsae.runs.folder import Run
from tempsae.settings.base import Settings, suggestion

R = TypeVar("R", bound=AggregateResult)


class _Record(msgspec.Struct):
    run: str  # its identity
    selection: dict[str, Any]
    settings: dict[str, Any]
    result: dict[str, Any]  # without `path`, so that a run can be moved


class Saved:
    """The results about one selection: the run's own, or a named one beside it."""

    def __init__(self, run: Run, name: str | None = None) -> None:
        self.run, self.name = run, name
        self.folder = files.inside(run.path, f"{SELECTIONS}/{name}") if name else run.path

    @classmethod
    def existing(cls, run: Run, name: str | None) -> "Saved":
        if name and name not in (known := selection_names(run)):
            others = suggestion(name, known) if known else "It has no named ones."
            raise InputError(f"{run.path} has no selection {name!r}. {others} `aggregate --name` makes one.")
        return cls(run, name)

    @classmethod
    def writable(cls, run: Run, name: str | None) -> "Saved":
        (saved := cls.existing(run, name)).require_writable()
        return saved

    def require_writable(self) -> None:
        """Refuse an analysis now if it could not save."""
        if not os.access(folder := self.folder if self.folder.exists() else self.run.path, os.W_OK):
            raise InputError(
                f"{folder} is read-only, and this command saves its result there. Run it on a copy. "
                "`show`, `trace`, `export` and `report --out` work on the run as it is."
            )

    def _path(self, stem: str) -> Path:
        return files.inside(self.folder, f"{stem}.json")

    def _record(self, stem: str) -> _Record | None:
        if not self._path(stem).exists():
            return None
        record = files.read_record(self._path(stem), _Record)
        is_selection = stem in COMMANDS["aggregate"].saves.stems
        current = record.run == self.run.identity and (is_selection or record.selection == self.selection())
        return record if current else None

    def selection(self) -> dict[str, Any] | None:
        """The options with which `aggregate` last selected the edges."""
        record = self._record(*COMMANDS["aggregate"].saves.stems)
        return record.selection if record else None

    def state(self, command: str) -> Literal["current", "outdated", "missing"]:
        stems = [stem for stem in COMMANDS[command].saves.stems if self._path(stem).exists()]
        return "current" if any(map(self._record, stems)) else "outdated" if stems else "missing"

    def results(self, command: str) -> list[Any]:
        """The command's current results, one for each of its files, with its own evidence alone."""
        records = ((stem, self._record(stem)) for stem in COMMANDS[command].saves.stems)
        return [self._result(command, stem, record) for stem, record in records if record]

    def result(self, command: str) -> Any:
        return next(reversed(self.results(command)), None)

    def _result(self, command: str, stem: str, record: _Record) -> Any:
        return files.as_record(record.result | {"path": self.run.path}, COMMANDS[command].result, self._path(stem))

    def reusable(self, command: str, settings: Settings) -> Any:
        """What the command would return, if it has been run with these settings and that is still current."""
        record = self._record(stem := _stem(command, settings))
        if not record or files.fingerprint(record.settings) != files.fingerprint(settings.essential()):
            return None
        return self._completed(command, self._result(command, stem, record))

    def save(
        self, command: str, settings: Settings, selection: dict[str, Any], result: R, stored: R | None = None
    ) -> R:
        """Save a result about `selection`, or `stored` in its place, and return it with all other evidence joined."""
        body = {name: value for name, value in vars(stored or result).items() if name != "path"}
        record = _Record(self.run.identity, selection, settings.essential(), body)
        files.write_json(self._path(_stem(command, settings)), record)
        return self._completed(command, result)

    def _completed(self, command: str, result: R) -> R:
        if not (evidence := COMMANDS[command].saves.evidence):
            return result
        pairs = zip(self.joined(result.edges), result.edges, strict=True)
        return replace(result, edges=[whole.joined(*map(own.part, evidence)) for whole, own in pairs])

    def joined(self, edges: list[Edge]) -> list[Edge]:
        """The same edges, with all that the current results say about them."""
        for name, command in analyses().items():
            for result in self.results(name) if command.saves.evidence else ():
                found = {edge.key: [*map(edge.part, command.saves.evidence)] for edge in result.edges}
                edges = [edge.joined(*found.get(edge.key, ())) for edge in edges]
        return edges


def selection_names(run: Run) -> list[str]:
    """Of the named selections that are current."""
    names = sorted(path.name for path in run.path.glob(f"{SELECTIONS}/*/"))
    return [name for name in names if Saved(run, name).selection() is not None]


def _stem(command: str, settings: Settings) -> str:
    saves = COMMANDS[command].saves
    return saves.stem_for(settings) if saves.stem_for else saves.stems[0]
