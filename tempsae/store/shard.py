"""Reading some rows of a store's shard, at the offsets in its safetensors header.

The safetensors package would map the file, and a shuffled batch would then spend most of its time in page faults.
"""

import json
import math
import os
from itertools import pairwise
from pathlib import Path

import numpy as np

from tempsae.artifacts import files
from tempsae.errors import TempsaeError

_TYPES = {"F16": "<f2", "F32": "<f4", "I32": "<i4", "I64": "<i8", "BOOL": "?"}
_SEEK_BYTES = 8192  # a read of its own costs about as much as reading this many more bytes


class Shard:
    def __init__(self, path: Path, seal: files.Seal) -> None:
        files.check_size(path, seal)
        self._path, self._seal, self._written = path, seal, path.stat().st_mtime_ns
        self._layout: dict[str, tuple[int, np.dtype, list[int]]] = {}  # of each column: its offset, type and row

    def open(self) -> tuple[np.ndarray, np.ndarray]:
        """Check the file. Returns the row at which each sequence starts, then the last's end; and the documents."""
        files.check_content(self._path, self._seal)
        offsets, documents = files.read_named(self._path, "offsets", "documents")
        with self._path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        for name in header.keys() - {"offsets", "documents", "groups", "__metadata__"}:
            entry = header[name]
            if entry["dtype"] not in _TYPES or entry["shape"][:1] != [offsets[-1]]:
                raise files.damaged(self._path, f"its {name!r} has the wrong type or number of rows")
            offset = 8 + size + entry["data_offsets"][0]
            self._layout[name] = offset, np.dtype(_TYPES[entry["dtype"]]), entry["shape"][1:]
        return offsets, documents

    def require_like(self, other: "Shard", width: int) -> None:
        """Rows are copied as bytes, so every shard of a store must have the same columns."""
        mine, theirs = ({name: entry[1:] for name, entry in shard._layout.items()} for shard in (self, other))
        if mine != theirs or ("activations" in mine and mine["activations"][1] != [width]):
            raise files.damaged(self._path, "its tensors differ in type or width from the rest of the store")

    def room_for(self, tokens: int) -> dict[str, np.ndarray]:
        return {name: np.empty((tokens, *shape), dtype) for name, (_, dtype, shape) in self._layout.items()}

    def read(self, rows: np.ndarray, into: dict[str, np.ndarray], places: np.ndarray) -> None:
        """For each column, `into[name][places] = column[rows]`."""
        ends = (np.flatnonzero((rows[1:] != rows[:-1] + 1) | (places[1:] != places[:-1] + 1)) + 1).tolist()
        least = int(rows.min())
        span = int(rows.max()) + 1 - least
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            raise self._changed() from None
        with file:
            for name, (offset, dtype, shape) in self._layout.items():
                column, each = into[name], dtype.itemsize * math.prod(shape)
                if span * each < len(ends) * _SEEK_BYTES:
                    file.seek(offset + least * each)
                    whole = np.empty((span, *shape), dtype)
                    file.readinto(whole.data)
                    column[places] = whole[rows - least]
                    continue
                for start, stop in pairwise([0, *ends, len(rows)]):
                    file.seek(offset + rows[start] * each)
                    file.readinto(column[places[start] : places[stop - 1] + 1].data)
            if os.fstat(file.fileno()).st_mtime_ns != self._written:
                raise self._changed()

    def _changed(self) -> TempsaeError:
        return TempsaeError(f"{self._path} changed while it was being read. Wait for its writer, and start again.")
