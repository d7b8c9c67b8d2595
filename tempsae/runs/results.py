"""The JSON files that analyses keep in a run: its selections and its tables.

Each is replaced whole and under a lock, so a kill or a second command loses nothing. A damaged file is named and
passed over. The next command that would write it sets it aside, and makes it again. Once another run has taken the
folder, nothing is read or written, since a result belongs to the run that it was measured on.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tempsae.artifacts import files, folders
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.runs import migrations
from tempsae.runs.compared import ComparedRuns
from tempsae.runs.folder import Run

T = TypeVar("T")


class ResultFiles:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._read: dict[str, Any] = {}
        self.damaged: list[Path] = []
        self.compared = ComparedRuns(run)

    @cached_property
    def _migrated(self) -> dict[str, Any]:
        """An older run's results, which stand in for its files until something is written."""
        return migrations.results(self._run, self._pass_over)

    def _pass_over(self, path: Path) -> None:
        if path not in self.damaged:
            self.damaged.append(path)
            progress.warn(f"{path} is damaged, so what it held is left out. Run its command again to make it anew.")

    def names(self, pattern: str) -> list[str]:
        stored = {path.relative_to(self._run.path).as_posix() for path in self._run.path.glob(pattern)}
        return sorted(stored | {name for name in self._migrated if Path("/", name).match(f"/{pattern}")})

    def read(self, name: str, kind: type[T], check: Callable[[T], None]) -> T | None:
        """`check` raises an InputError if the content is damaged."""
        if name not in self._read:
            path, content = files.inside(self._run.path, name), None
            try:
                if name in self._migrated:
                    check(content := files.as_record(self._migrated[name], kind, path))
                elif path.exists():
                    check(content := files.read_record(path, kind))
            except InputError:
                self._run.require_unchanged()  # which is the likelier cause
                self._pass_over(path)
                content = None
            self._run.require_unchanged()
            self._read[name] = content
        return self._read[name]

    def require_writable(self) -> None:
        """Refuse an analysis now if it could not save."""
        if not os.access(self._run.path, os.W_OK):
            raise InputError(
                f"{self._run.path} is read-only, and this command saves its result there. Run it on a copy. "
                "`show`, `trace`, `export` and `report --out` work on the run as it is."
            )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Be the run's only writer, and get the file's path."""
        self._run.require_unchanged()  # taking the lock would make a folder that has gone
        with folders.locked(self._run.path, "results", wait=True):
            self._run.require_unchanged()
            migrations.upgrade(self._run, self._migrated)
            self._migrated = {}
            path = files.inside(self._run.path, name)
            folders.sweep_partials(path.parent, f"{path.name}*")
            self._read.pop(name, None)  # another process may have written it since
            yield path
            self._read.pop(name, None)

    def update(self, name: str, kind: type[T], check: Callable[[T], None], change: Callable[[T | None], T]) -> None:
        with self.writing(name) as path:
            if (stored := self.read(name, kind, check)) is None and path.exists():
                path.replace(path.with_suffix(".damaged"))
            files.write_bytes(path, files.to_json(change(stored)).encode())
