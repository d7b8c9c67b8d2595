"""The pieces of a circuit that format 2 left unfinished. They had no checksum, but their tables repeat one another."""

from pathlib import Path

import numpy as np

from tempsae.artifacts import files
from tempsae.graph.circuit_tables import CircuitTables


def seal_if_sound(path: Path) -> None:
    """Any other file is left as it is. Unsealed, it then counts as damaged."""
    arrays = files.read_arrays(path)
    if arrays.keys() != CircuitTables.joined([]).arrays().keys():
        return
    tables = CircuitTables.from_arrays(arrays)
    found = [_of_one_target(tables, target) for target in tables.targets]
    if None not in found and sum(filter(None, found)) == len(tables.edges):
        files.write_sealed(path, arrays)


def _of_one_target(tables: CircuitTables, target: np.void) -> int | None:
    """The number of its edges, if their weights, lags and shares all agree."""
    ends = ["target_layer", "target", "source_layer"]
    edges, by_lag = (table[table[ends] == target[ends]] for table in (tables.edges, tables.by_lag))
    is_within = (by_lag["lag"] >= edges["lag_low"][:, None]) & (by_lag["lag"] <= edges["lag_high"][:, None])
    is_own = is_within & (by_lag["source"] == edges["source"][:, None])
    agree = (
        np.array_equal(is_own.sum(1), edges["lag_high"] - edges["lag_low"] + 1)
        and np.allclose(is_own @ by_lag["weight"], edges["weight"], rtol=1e-3)
        and np.allclose(edges["share"] * target["level"], edges["weight"], rtol=1e-3)
        and np.isclose(1 - edges["share"].sum(), target["unexplained"], atol=1e-3)
    )
    return len(edges) if agree else None
