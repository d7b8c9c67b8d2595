"""Covariances between the columns of the refit's regression, from sums that add over chunks and processes.

The rows are the used tokens t. Column (j, l) is z_{t-l}[j] less its mean where t - l is a used token of the
same sequence, and zero elsewhere. Target i is the column (i, 0).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tempsae import devices, progress
from tempsae.activations.sequences import groups as runs_of
from tempsae.artifacts import room
from tempsae.fit import gathering
from tempsae.fit.borders import Borders
from tempsae.fit.lag_sums import add_lag_sums
from tempsae.model.codes import Codes
from tempsae.model.relations import Usage
from tempsae.ranks import ALONE, Ranks

TABLE_BYTES = 4 << 30  # larger lag sums are not kept, but computed again from the codes, a block at a time
GRAM_BYTES = 2 << 30
BLOCK_BYTES = 1 << 29
SLAB_BYTES = 24 << 20  # small enough to stay in the cache


@dataclass(frozen=True)
class Columns:
    """For each of some targets, W columns of the regression. Both tensors are [targets, W]."""

    source: Tensor
    lag: Tensor


def _table_bytes(n: int, tau: int, device: torch.device) -> int:
    """The size of the lag sums if they are to be kept, or else 0."""
    size = 4 * (tau + 1) * n * n
    gpu = devices.memory(device)
    return size if size <= (gpu // 3 if gpu else min(TABLE_BYTES, room.memory() // 4)) else 0


def memory_needed(n: int, tau: int, device: torch.device) -> int:
    """Roughly, for a refit: the lag sums, the Gram matrices, and the means at the borders."""
    return _table_bytes(n, tau, device) + min(GRAM_BYTES, 4 * n * 256**2) + 12 * n * (tau + 1) ** 2


class Moments:
    def __init__(self, chunks: Iterable[Codes], n: int, tau: int, device: torch.device, ranks: Ranks = ALONE) -> None:
        """`chunks` are this rank's codes, and are gone through many times."""
        self.n, self.tau, self.device = n, tau, device
        self._chunks, self._ranks = chunks, ranks
        self.usage = Usage.of(chunks, n, ranks, device)
        # rows[l, l'] counts the rows at which both lags are used; sums[j, l, l'] adds z_{t-l}[j] over them.
        rows, sums = np.zeros((tau + 1, tau + 1)), np.zeros((n, tau + 1, tau + 1))
        for codes in chunks:
            _add_border_means(codes, rows, sums)
        self.rows, self._sums = (ranks.sum(torch.from_numpy(total).to(device)).float() for total in (rows, sums))
        self.pairs = self.rows.diagonal().clamp(min=1)
        self.lag_means = (self._sums.diagonal(dim1=1, dim2=2) / self.pairs).T.contiguous()  # [tau + 1, n]
        self._later_means = (self._sums[:, 0] / self.pairs).T.contiguous()
        self._table = self._lag_sums(0, n, 1) if _table_bytes(n, tau, device) else None
        self._block = n if self._table is not None else max(1, BLOCK_BYTES // (4 * (tau + 1) * n))

    def _lag_sums(self, first: int, count: int, direction: int) -> Tensor:
        sums = torch.zeros(min(count, self.n - first), self.tau + 1, self.n, device=self.device)
        done = 0
        for codes in self._chunks:
            add_lag_sums(sums, codes, first, direction)
            if count == self.n:
                done += int(codes.mask.sum()) * self._ranks.size
                progress.step("Lag statistics", min(done, self.usage.tokens), self.usage.tokens)
        return self._ranks.sum(sums)

    def slabs(self, features: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For each block J of features, centred sums [s, tau + delta, j] of z_t[j] z_{t+delta}[features[s]]."""
        early, late = self.lag_means, self._later_means * self.pairs[:, None]
        of_features = torch.cat([early[1:].flip(0), late])[:, features].T[:, :, None]
        of_sources = torch.cat([late[1:].flip(0), early])
        step = max(1, SLAB_BYTES // (4 * (2 * self.tau + 1) * self.n))
        for first in range(0, self.n, self._block):
            if self._table is None:
                ahead = self._lag_sums(first, self._block, 1)
                behind = self._lag_sums(first, self._block, -1).permute(2, 1, 0)
                progress.step("Refit: checking a block at a time", first + len(ahead), self.n)
            else:
                ahead = behind = self._table
            for start in range(0, len(ahead), step):
                slab = gathering.slab(ahead[start : start + step], behind[:, :, start : start + step], features)
                block = slice(first + start, first + start + slab.shape[2])
                yield block, slab.addcmul_(of_features, of_sources[:, block], value=-1)

    def grams(self, groups: Sequence[Columns]) -> Iterator[Tensor]:
        """The exact [targets, W, W] Gram matrices of each group's columns, from as few passes as memory allows."""
        for some in runs_of(groups, lambda group: 4 * group.source.numel() * group.source.shape[1], GRAM_BYTES):
            yield from self._grams(some)

    def _grams(self, groups: Sequence[Columns]) -> list[Tensor]:
        grams = [torch.zeros(*group.source.shape, group.source.shape[1], device=self.device) for group in groups]
        for codes in self._chunks:
            borders = Borders(codes, self.tau)
            for group, gram in zip(groups, grams, strict=True):
                borders.subtract(gram, group.source, group.lag)
        for gram in grams:
            self._ranks.sum(gram)
        for first in range(0, self.n, self._block):
            sums = self._lag_sums(first, self._block, 1) if self._table is None else self._table
            for group, gram in zip(groups, grams, strict=True):
                gathering.gather(gram, sums, first, group.source, group.lag)
            if self._table is None:
                progress.step("Refit: gathering a block at a time", first + len(sums), self.n)
        for group, gram in zip(groups, grams, strict=True):
            mean, sums = self.lag_means[group.lag, group.source], self._sums[group.source, group.lag]
            gathering.centre(gram, mean, sums, self.rows, group.lag)
        return grams


def _add_border_means(codes: Codes, rows: np.ndarray, sums: np.ndarray) -> None:
    # Tokens fall into few patterns of used neighbours, so add up the codes by pattern first.
    tau = len(rows) - 1
    window = np.stack([codes.used_at(shift) for shift in range(-tau, tau + 1)], axis=1)
    packed = np.packbits(window, axis=1)
    _, first, pattern, count = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), True, True, True)
    window = window[first].astype(np.float32)
    behind = window[:, tau::-1]
    rows += (behind * (window[:, tau] * count.astype(np.float64))[:, None]).T @ behind
    members = sparse.csr_array((np.ones(len(codes), np.float32), (pattern, np.arange(len(codes)))))
    totals = (members @ codes.z).T.tocsr()
    for lag in range(tau + 1):
        sums[:, lag] += totals @ (window[:, tau + lag, None] * window[:, lag : tau + lag + 1][:, ::-1])
