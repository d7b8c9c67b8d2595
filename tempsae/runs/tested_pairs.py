"""The causal tests of pairs that a user named. They add up in one file of the run, apart from every selection."""

from collections.abc import Sequence

import msgspec

from tempsae.artifacts import files, folders
from tempsae.edges import Edge
from tempsae.runs.folder import Run

FILE = "intervene-pairs.json"


class _Record(msgspec.Struct):
    run: str  # its identity
    edges: list[Edge]


def read(run: Run) -> list[Edge]:
    """One edge for each pair and range of lags, with every mode's test in `tests` and the latest at its top level."""
    path = files.inside(run.path, FILE)
    record = files.read_record(path, _Record) if path.exists() else None
    return record.edges if record and record.run == run.identity else []


def add(run: Run, edges: Sequence[Edge]) -> list[Edge]:
    """Save these, and return them with their earlier tests in other modes."""
    with folders.locked(run.path, "pairs", wait=True):
        known = {_key(edge): edge for edge in read(run)}
        for edge in edges:
            known[_key(edge)] = known.get(_key(edge), edge).joined(edge)
        files.write_json(files.inside(run.path, FILE), _Record(run.identity, list(known.values())))
    return [known[_key(edge)] for edge in edges]


def _key(edge: Edge) -> tuple[int, int, int, int]:
    return edge.source, edge.target, edge.lag_low, edge.lag_high
