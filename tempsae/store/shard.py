"""Reading some rows of a store's shard, at the offsets in its safetensors header.

The safetensors package would map the file, and a shuffled batch would then spend most of its time in page faults.
"""

import json
import math
import os
from pathlib import Path

import numpy as np
import torch

from tempsae import devices
from tempsae.artifacts import files
from tempsae.errors import TempsaeError
from tempsae.store.manifest import ShardSeal

_TYPES = {"F16": torch.float16, "F32": torch.float32, "I32": torch.int32, "I64": torch.int64, "BOOL": torch.bool}
_SEEK_BYTES = 8192  # a read of its own costs about as much as reading this many more bytes
_FEW_RUNS = 12  # take less time to read one by one than to pick out of a span


class Shard:
    def __init__(self, path: Path, seal: ShardSeal) -> None:
        files.check_size(path, seal)
        self._path, self.seal, self._written = path, seal, path.stat().st_mtime_ns
        self._layout: dict[str, tuple[int, torch.dtype, list[int]]] = {}  # of each column: its offset, type and row

    def check(self) -> None:
        files.check_content(self._path, self.seal)

    def open(self) -> tuple[np.ndarray, np.ndarray]:
        """The row at which each sequence starts, then the last's end; and the documents. Safe before `check`."""
        offsets, documents = files.read_named(self._path, "offsets", "documents")
        rises = (np.diff(offsets, prepend=0) >= 0).all() and (np.diff(documents, prepend=0) >= 0).all()
        if not rises or len(offsets) != len(documents) + 1 or list(documents[-1:]) != [self.seal.last_document]:
            raise files.damaged(self._path, "its list of sequences is out of order")
        with self._path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        for name in header.keys() - {"offsets", "documents", "groups", "__metadata__"}:
            entry = header[name]
            if entry["dtype"] not in _TYPES or entry["shape"][:1] != [offsets[-1]]:
                raise files.damaged(self._path, f"its {name!r} has the wrong type or number of rows")
            self._layout[name] = 8 + size + entry["data_offsets"][0], _TYPES[entry["dtype"]], entry["shape"][1:]
        return offsets, documents

    def require_like(self, other: "Shard", width: int) -> None:
        """Rows are copied as bytes, so every shard of a store must have the same columns."""
        mine, theirs = ({name: entry[1:] for name, entry in shard._layout.items()} for shard in (self, other))
        if mine != theirs or ("activations" in mine and mine["activations"][1] != [width]):
            raise files.damaged(self._path, "its tensors differ in type or width from the rest of the store")

    def buffers(self, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
        layout = self._layout.items()
        return {name: devices.buffer((tokens, *shape), dtype, device) for name, (_, dtype, shape) in layout}

    def read(self, runs: list[list[int]], into: dict[str, np.ndarray]) -> None:
        """For each run (row, place, count) and each column, `into[name][place:][:count] = column[row:][:count]`."""
        least = min(row for row, _, _ in runs)
        span = max(row + count for row, _, count in runs) - least
        try:
            file = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            raise self._changed() from None
        try:
            for name, (offset, dtype, shape) in self._layout.items():
                column, each = into[name], dtype.itemsize * math.prod(shape)
                if len(runs) > _FEW_RUNS and span * each < len(runs) * _SEEK_BYTES:
                    whole = np.empty((span, *shape), column.dtype)
                    _fill(whole, file, offset + least * each)
                    rows, places, counts = np.transpose(runs)
                    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
                    column[places.repeat(counts) + within] = whole[rows.repeat(counts) + within - least]
                    continue
                for row, place, count in runs:
                    _fill(column[place : place + count], file, offset + row * each)
            if os.fstat(file).st_mtime_ns != self._written:
                raise self._changed()
        finally:
            os.close(file)

    def _changed(self) -> TempsaeError:
        return TempsaeError(f"{self._path} changed while it was being read. Wait for its writer, and start again.")


def _fill(array: np.ndarray, file: int, offset: int) -> None:
    left = array.data.cast("B")
    while left and (count := os.preadv(file, [left], offset)):  # one call may return less, as it does past 2 GB
        left, offset = left[count:], offset + count
