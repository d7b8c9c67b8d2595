"""Stage 1's batches: whole sequences, shuffled across the store anew in each epoch.

The tokens of one sequence are alike, and their bursts knock rare features about. So a lead-in, which needs no
context, draws short pieces from all over the store.

A step's batch depends on its number alone, so a checkpoint's step is also its place in the data.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
import torch

from tempsae.base.ranks import Ranks
from tempsae.fit.joint.plan import Plan
from tempsae.sequences.batch import Batch
from tempsae.store.reader import LiveStore, Pieces, Store
from tempsae.store.split import first_tokens

_PIECES = 256  # in a step of the lead-in
_CACHED_BYTES = 8 << 30  # a larger store may not stay in memory, and scattered reads of a disk are slow


class Loader:
    def __init__(self, store: Store, ids: np.ndarray, plan: Plan, device: torch.device, ranks: Ranks) -> None:
        self._store, self._ids, self._plan, self._device, self._ranks = store, ids, plan, device, ranks
        self._epoch_tokens = int(store.index.length[ids].sum())
        self._piece_length = max(1, plan.batch_size // _PIECES)
        self._epoch = lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's sequences, and the number of tokens seen before each."""
        ids = np.random.default_rng([self._plan.seed, 0, epoch]).permutation(self._ids)
        length = self._store.index.length[ids]
        return ids, epoch * self._epoch_tokens + np.cumsum(length) - length

    def sequences(self, step: int) -> np.ndarray:
        """The sequences that start within the step's stretch of tokens, or else the one that spans it."""
        start, stop = step * self._plan.batch_size, (step + 1) * self._plan.batch_size
        chosen = []
        for epoch in range(start // self._epoch_tokens, (stop - 1) // self._epoch_tokens + 1):
            ids, before = self._epoch(epoch)
            first, last = np.searchsorted(before, [start, stop])
            chosen.append(ids[first:last])
        return found if len(found := np.concatenate(chosen)) else ids[last - 1 : last]

    def _share(self, step: int) -> np.ndarray:
        """A rank with no sequence of its own must still take part in the step, so it reads one and masks it."""
        everyone = self.sequences(step)
        return mine if len(mine := everyone[self._ranks.rank :: self._ranks.size]) else everyone[:1]

    @cached_property
    def _pieces_before(self) -> np.ndarray:
        """For each sequence, and then in all."""
        return np.append(0, np.cumsum(-(-self._store.index.length[self._ids] // self._piece_length)))

    def pieces(self, step: int) -> Pieces:
        """This rank's share of a step of the lead-in."""
        before, size, ranks = self._pieces_before, self._piece_length, self._ranks
        count = max(ranks.size, round(self._plan.batch_size * before[-1] / self._epoch_tokens))
        drawn = np.sort(np.random.default_rng([self._plan.seed, 3, step]).integers(before[-1], size=count))
        mine = drawn[ranks.rank :: ranks.size]
        place = np.searchsorted(before, mine, side="right") - 1
        ids, first = self._ids[place], (mine - before[place]) * size
        return Pieces(ids, first, np.minimum(size, self._store.index.length[ids] - first))

    def batches(self, first_step: int) -> Iterator[Batch]:
        """This rank's share of each step."""
        store = self._store
        if not isinstance(store, LiveStore) and 2 * store.tokens * store.width <= _CACHED_BYTES:
            steps = range(first_step, self._plan.lead_in)
            yield from store.pieces(map(self.pieces, steps), self._device) if steps else ()
            first_step += len(steps)
        steps = range(first_step, self._plan.steps)
        for step, batch in zip(steps, self._store.batches(map(self._share, steps), self._device), strict=True):
            idle = self._ranks.rank and len(self.sequences(step)) <= self._ranks.rank
            yield replace(batch, mask=torch.zeros_like(batch.mask)) if idle else batch

    def sample(self, step: int, tokens: int) -> Iterator[Batch]:
        """Random training sequences, the same on every rank."""
        ids = np.random.default_rng([self._plan.seed, 1, step]).permutation(self._ids)
        return self._store.batches(self._store.grouped(first_tokens(self._store, ids, tokens), 2048), self._device)
