"""Reading a finished store: any of its sequences, in any order."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from tempsae.artifacts import files
from tempsae.base import background, devices, progress
from tempsae.base.errors import InputError
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.not_finite import located
from tempsae.lm.sequences import Tokens
from tempsae.sequences.batch import Batch
from tempsae.sequences.codes import Groups
from tempsae.settings.base import Location
from tempsae.store.manifest import group_sizes, read_manifest, read_parts
from tempsae.store.shard import Shard, read_runs

_CHECKED_AT_ONCE = 1 << 30  # bytes of a store that take too little time to be worth checking in the background
_READERS = 3  # threads that feed a GPU

Columns = dict[str, Tensor]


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


@dataclass(frozen=True)
class Pieces:
    """Of each of the sequences `ids`, `length` tokens from its position `first`."""

    ids: np.ndarray
    first: np.ndarray
    length: np.ndarray


class Store:
    """A finished store. Every shard is checked against its checksum before any is read, except within `checking`."""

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
        self._shards = [
            Shard(files.inside(self.path, checksum.file), checksum) for part in parts for checksum in part.shards
        ]
        self._unchecked = list(self._shards)
        self._checks: list[Future[None]] = []  # under way in the background

    def check(self) -> None:
        """Return once every shard has matched its checksum."""
        with self._checking(self._unchecked):
            for number, check in enumerate(self._checks):
                check.result()
                progress.step("Checking the store", number + 1, len(self._checks))
            self._unchecked, self._checks = [], []

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Within it, a large store is read while it is being checked. Write no result before `checked` holds."""
        if sum(shard.checksum.bytes for shard in self._unchecked) <= _CHECKED_AT_ONCE:
            self.check()
        with self._checking(self._unchecked):
            try:
                yield
            except Exception:
                self.check()  # damage is the likelier cause
                raise

    @contextmanager
    def _checking(self, shards: list[Shard]) -> Iterator[None]:
        if self._checks or not shards:
            yield
            return
        pool = ThreadPoolExecutor(max(1, torch.get_num_threads() - 1))
        self._checks = [pool.submit(shard.check) for shard in shards]
        try:
            yield
        finally:
            pool.shutdown(cancel_futures=True)
            self._checks = []

    @property
    def checked(self) -> bool:
        """Whether `check` has nothing left to wait for, having passed. It raises as soon as damage is known."""
        for check in self._checks:
            if not check.done():
                return False
            check.result()
        return bool(self._checks) or not self._unchecked

    @cached_property
    def index(self) -> Index:
        if not self._checks:
            self.check()
        columns = []
        for number, shard in enumerate(self._shards):
            offsets, document = shard.open()
            shard.require_like(self._shards[0], self.width)
            columns.append(np.stack([np.full_like(document, number), offsets[:-1], np.diff(offsets), document]))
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
            for checksum in part.shards:
                documents, places = files.read_named(self.path / checksum.file, "documents", "groups")
                of_document[documents] = renumbered[places]
        return Groups(names, of_document)

    def document_hashes(self) -> np.ndarray:
        """Of each document's token ids, in the order of the documents."""
        index, of_sequence = self.index, np.zeros(len(self), np.uint64)
        for number, shard in enumerate(self._shards):
            (tokens,) = files.read_named(self.path / shard.checksum.file, "tokens")
            for one in np.flatnonzero(index.shard == number):
                of_sequence[one] = xxhash.xxh3_64_intdigest(tokens[index.start[one] :][: index.length[one]].data)
        documents = np.split(of_sequence, np.flatnonzero(np.diff(index.document)) + 1)
        return np.array([xxhash.xxh3_64_intdigest(sequences.data) for sequences in documents], np.uint64)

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
        """The sequences `ids`, in that order."""
        return next(self._batches([(ids, self._columns(self._whole(ids), device))], device))

    def batches(self, groups: Iterable[np.ndarray], device: torch.device) -> Iterator[Batch]:
        """`read` for each group of sequences. Other threads read the files, a few batches ahead."""
        return self.pieces(map(self._whole, groups), device)

    def pieces(self, groups: Iterable[Pieces], device: torch.device) -> Iterator[Batch]:
        """As `batches`, with each piece as a sequence of its own. A `LiveStore` can read only whole ones."""
        _ = self.index  # in this thread
        threads = 1 if device.type == "cpu" else _READERS
        read = background.mapped(lambda pieces: (pieces.ids, self._columns(pieces, device)), groups, threads)
        return self._batches(read, device)

    def _whole(self, ids: np.ndarray) -> Pieces:
        return Pieces(ids, np.zeros_like(ids), self.index.length[ids])

    def _batches(self, read: Iterable[tuple[np.ndarray, Columns]], device: torch.device) -> Iterator[Batch]:
        """Columns travel to the device as stored, and are widened there."""
        for _, columns in read:
            stored = Batch(*(columns[name] for name in ("activations", "mask", "position", "tokens", "document")))
            sent = stored.to(device)
            activations = sent.activations.float()
            if "scale" in columns and (columns["scale"] != 1).any():
                activations *= devices.send(columns["scale"], device)[:, None]
            yield replace(sent, activations=activations, tokens=sent.tokens.long())

    def _columns(self, pieces: Pieces, device: torch.device) -> Columns:
        """The shards' per-token tensors for these pieces, and each token's position and document."""
        ids, length = pieces.ids, pieces.length
        home, row = self.index.shard[ids], self.index.start[ids] + pieces.first
        place = np.cumsum(length) - length
        columns = self._shards[0].buffers(int(length.sum()), device)
        first = np.flatnonzero(np.diff(home, prepend=-1) | np.diff(row - place, prepend=0))  # of each unbroken run
        runs = np.stack([home[first], row[first], place[first], np.add.reduceat(length, first)], 1)
        read_runs(self._shards, runs, columns)
        columns["position"] = torch.from_numpy(np.arange(length.sum()) - place.repeat(length))
        return columns | {"document": torch.from_numpy(self.index.document[ids].repeat(length))}


class LiveStore(Store):
    """A store of token ids alone, whose activations the language model computes as they are read."""

    def __init__(self, location: Location, model: LanguageModel) -> None:
        super().__init__(location)
        self._model = model

    def _batches(self, read: Iterable[tuple[np.ndarray, Columns]], device: torch.device) -> Iterator[Batch]:
        """A batch is handed over once the next is under way, so that a GPU works while the host looks for NaNs."""
        started = (self._started(ids, columns["tokens"].numpy(), device) for ids, columns in read)
        for finish, _ in pairwise(chain(started, [None])):
            assert finish
            yield finish()

    def _started(self, ids: np.ndarray, tokens: np.ndarray, device: torch.device) -> Callable[[], Batch]:
        sequences = np.split(tokens, np.cumsum(self.index.length[ids])[:-1])
        assert self.cutoff is not None
        batch = self._model.unchecked_batch(sequences, self.index.document[ids].tolist(), self.cutoff).to(device)
        largest = devices.fetch_later({"value": batch.activations.abs().amax()})

        def finish() -> Batch:
            with located(self._model, map(self._placed, ids, sequences)):
                self._model.require_finite(largest()["value"])
            return batch

        return finish

    def _placed(self, sequence: int, ids: np.ndarray) -> Tokens:
        document = int(self.index.document[sequence])
        earlier = self.index.length[np.searchsorted(self.index.document, document) : sequence]
        return Tokens(document, ids, start=int((earlier - self._model.site.opening_length).sum()))
