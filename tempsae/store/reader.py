"""Reading a finished store: any of its sequences, in any order."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tempsae import devices, progress
from tempsae.artifacts import files
from tempsae.batch import Batch
from tempsae.codes import Groups
from tempsae.errors import InputError
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.not_finite import located
from tempsae.lm.sequences import Tokens
from tempsae.settings.base import Location
from tempsae.store.manifest import group_sizes, read_manifest, read_parts
from tempsae.store.shard import Shard


@dataclass(frozen=True)
class StoredSequence:
    tokens: Tensor  # [T] int64
    activations: Tensor  # [T, d] float32
    mask: Tensor  # [T] bool, True where the token is used
    document: int


@dataclass(frozen=True)
class Index:
    """One entry a sequence, in the order of the text however many writers shared it."""

    shard: np.ndarray
    start: np.ndarray
    length: np.ndarray
    document: np.ndarray


class Store:
    """A finished store. Every shard is checked against its checksum before any is read."""

    def __init__(self, location: Location) -> None:
        self.path = Path(location)
        self.manifest = read_manifest(location)
        parts, missing = read_parts(self.path, self.manifest)
        if missing:
            count = self.manifest.parts
            which = f" with --shard {', '.join(f'{i}/{count}' for i in missing[:8])}" if count > 1 else ""
            raise InputError(f"The store {self.path} is unfinished. Run the same `tempsae extract` again{which}.")
        self.site = self.manifest.site
        self.width: int = self.manifest.width
        self.cutoff: float | None = self.manifest.outlier_cutoff
        self.tokens: int = sum(part.tokens for part in parts)
        self.identity = files.fingerprint([self.manifest.settings, [part.digest for part in parts]])
        self._parts = parts
        self._shards = [Shard(files.inside(self.path, seal.file), seal) for part in parts for seal in part.shards]

    @cached_property
    def index(self) -> Index:
        columns = []
        pool = ThreadPoolExecutor(torch.get_num_threads())
        try:
            for number, (offsets, document) in enumerate(pool.map(Shard.open, self._shards)):
                progress.step("Checking the store", number + 1, len(self._shards))
                self._shards[number].require_like(self._shards[0], self.width)
                columns.append(np.stack([np.full_like(document, number), offsets[:-1], np.diff(offsets), document]))
        finally:
            pool.shutdown(cancel_futures=True)
        table = np.concatenate(columns, axis=1)
        return Index(*table[:, np.argsort(table[3], kind="stable")])

    @cached_property
    def groups(self) -> Groups | None:
        """Each document's group, if the store was made with --group-field. The names are sorted."""
        if not (names := list(group_sizes(self._parts))):
            return None
        of_document = np.zeros(self.index.document[-1] + 1, np.int32)  # `index` has checked the shards
        for part in self._parts:
            renumbered = np.array([names.index(name) for name in part.groups])
            for seal in part.shards:
                documents, places = files.read_named(self.path / seal.file, "documents", "groups")
                of_document[documents] = renumbered[places]
        return Groups(names, of_document)

    def __len__(self) -> int:
        return len(self.index.length)

    def __iter__(self) -> Iterator[StoredSequence]:
        for ids in self.grouped(np.arange(len(self)), 8192):
            batch, lengths = self.read(ids), self.index.length[ids].tolist()
            columns = (column.split(lengths) for column in (batch.tokens, batch.activations, batch.mask))
            for document, tokens, activations, mask in zip(self.index.document[ids], *columns, strict=True):
                yield StoredSequence(tokens, activations, mask, int(document))

    def grouped(self, ids: np.ndarray, tokens: int) -> list[np.ndarray]:
        """The sequences `ids`, in runs of about `tokens` tokens."""
        length = self.index.length[ids]
        return np.split(ids, np.flatnonzero(np.diff((np.cumsum(length) - length) // tokens)) + 1)

    def read(self, ids: np.ndarray, device: torch.device = devices.CPU) -> Batch:
        """The sequences `ids`, in that order. They travel to the device as stored, and are widened there."""
        columns, position, document = self._columns(ids)
        stored = Batch(columns["activations"], columns["mask"], position, columns["tokens"].long(), document).to(device)
        activations = stored.activations.float()
        if "scale" in columns and (columns["scale"] != 1).any():
            activations *= devices.send(columns["scale"], device)[:, None]
        return replace(stored, activations=activations)

    def _columns(self, ids: np.ndarray) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The shards' per-token tensors for these sequences, and each token's position and document."""
        length = self.index.length[ids]
        sequence = np.repeat(ids, length)
        position = np.arange(len(sequence)) - np.repeat(np.cumsum(length) - length, length)
        row, home = self.index.start[sequence] + position, self.index.shard[sequence]
        columns = self._shards[0].room_for(len(row))
        for number in np.unique(self.index.shard[ids]):
            here = np.flatnonzero(home == number)
            self._shards[number].read(row[here], columns, here)
        tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
        return tensors, torch.from_numpy(position), torch.from_numpy(self.index.document[sequence])


class LiveStore(Store):
    """A store of token ids alone, whose activations the language model computes as they are read."""

    def __init__(self, location: Location, model: LanguageModel) -> None:
        super().__init__(location)
        self._model = model

    def read(self, ids: np.ndarray, device: torch.device = devices.CPU) -> Batch:
        tokens = self._columns(ids)[0]["tokens"].numpy()
        sequences = np.split(tokens, np.cumsum(self.index.length[ids])[:-1])
        assert self.cutoff is not None
        with located(self._model, map(self._placed, ids, sequences)):
            return self._model.batch(sequences, self.index.document[ids].tolist(), self.cutoff).to(device)

    def _placed(self, sequence: int, ids: np.ndarray) -> Tokens:
        document = int(self.index.document[sequence])
        earlier = self.index.length[np.searchsorted(self.index.document, document) : sequence]
        return Tokens(document, ids, start=int((earlier - self._model.site.bos).sum()))
