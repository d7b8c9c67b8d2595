"""A table of results: one JSON file of rows, to which commands only ever add.

A row has a key, such as the edge `12:34:2-6`, what it was made with, and its values. One key can have several rows,
made with different settings or from different text. The rows are in the order in which they were last asked for, and
the last one is shown.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct

from tempsae.artifacts import files
from tempsae.runs.results import ResultFiles

Values = dict[str, Any]


class Row(Struct):
    key: str
    made_with: Values  # the settings and the text that decide the values
    values: Values


class Table:
    def __init__(self, results: ResultFiles, file: str, check: Callable[[Row], None]) -> None:
        """`check` raises an InputError for a stored row that tempsae cannot have written."""
        self._results, self._file, self._check_row = results, file, check

    def _check(self, rows: list[Row]) -> None:
        for row in rows:
            self._check_row(row)

    @property
    def rows(self) -> list[Row]:
        return self._results.read(self._file, list[Row], self._check) or []

    def latest(self) -> dict[str, Values]:
        return {row.key: self._results.compared.marked(row.made_with, row.values) for row in self.rows}

    def made_with(self, settings: Values) -> dict[str, Values]:
        settings = plain(settings)
        return {row.key: row.values for row in self.rows if row.made_with == settings}

    def add(self, settings: Values, new: Mapping[str, Any], overwrite: bool = False) -> None:
        self.put([Row(key, plain(settings), values) for key, values in plain(new).items()], overwrite)

    def put(self, new: list[Row], overwrite: bool = False) -> None:
        """Make these the latest rows. One that is there with the same key and settings keeps its values."""

        def merged(rows: list[Row] | None) -> list[Row]:
            added, kept = {row.key: row for row in new}, []
            for row in rows or []:
                if row.key not in added or row.made_with != added[row.key].made_with:
                    kept.append(row)
                elif not overwrite:
                    added[row.key] = row
            return kept + list(added.values())

        latest = {row.key: row for row in self.rows}
        if any(latest.get(row.key) != row for row in new):
            self._results.update(self._file, list[Row], self._check, merged)

    def fill(
        self, keys: Iterable[str], settings: Values, compute: Callable[[list[str]], Mapping[str, Any]]
    ) -> dict[str, Values]:
        """The rows of these keys and settings. Those that are missing are computed and saved."""
        keys, known = list(keys), self.made_with(settings)
        if missing := [key for key in keys if key not in known]:
            known = plain(compute(missing)) | known
        self.add(settings, wanted := {key: known[key] for key in keys})
        return wanted

    def promote(self, keys: Iterable[str], settings: Values) -> list[Values]:
        """These saved rows, which become the ones that are shown."""
        return list(self.fill(keys, settings, lambda missing: {}).values())

    def once(self, key: str, settings: Values, compute: Callable[[], Any]) -> Values:
        return self.fill([key], settings, lambda _: {key: compute()})[key]


def plain(value: Any) -> Any:
    """As it will be read back, so that a result is the same whether it is new or saved."""
    return json.loads(files.to_json(value))
