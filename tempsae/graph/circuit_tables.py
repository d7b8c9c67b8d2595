"""A circuit's weights, as three tables. A feature is given by its block and its id there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_ENDS = [(name, np.int32) for name in ("source_layer", "source", "target_layer", "target")]

EDGE = np.dtype(
    [
        *_ENDS,
        ("lag_low", np.int32),
        ("lag_high", np.int32),
        ("weight", np.float32),  # what the source adds to the target's activation at a firing, over those lags
        ("share", np.float32),  # that, over the target's `level`
        ("t", np.float32),
    ]
)

# An edge's weight, split over its lags.
BY_LAG = np.dtype([*_ENDS, ("lag", np.int32), ("weight", np.float32)])

# A row for each target and each earlier block, since each block could explain all of the target by itself.
TARGET = np.dtype(
    [
        *((name, np.int32) for name in ("target_layer", "target", "source_layer", "firings")),
        ("level", np.float32),  # the target's mean activation at those firings
        ("spread", np.float32),  # the share of documents that have such a firing
        ("unexplained", np.float32),  # 1, less the shares of its edges from that block
    ]
)

_KINDS = {"edges": EDGE, "by_lag": BY_LAG, "targets": TARGET}


@dataclass(frozen=True)
class CircuitTables:
    edges: np.ndarray
    by_lag: np.ndarray
    targets: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Sorted, so that it does not depend on how the work was divided."""
        tables = ([np.empty(0, kind), *(getattr(part, name) for part in parts)] for name, kind in _KINDS.items())
        return cls(*(np.sort(np.concatenate(own)) for own in tables))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        columns = ([arrays[f"{name}.{one}"] for one in kind.names or ()] for name, kind in _KINDS.items())
        return cls(*(table(kind, *own) for kind, own in zip(_KINDS.values(), columns, strict=True)))

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"{name}.{column}": rows[column] for name, rows in vars(self).items() for column in rows.dtype.names}


def table(kind: np.dtype, *columns: np.ndarray | float) -> np.ndarray:
    """From its columns in order. A number fills its column."""
    return np.asarray(np.rec.fromarrays(np.broadcast_arrays(*map(np.atleast_1d, columns)), dtype=kind))
