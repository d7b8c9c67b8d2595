"""Covariances between the columns of the refit's regression, from sums that add over chunks and processes.

The rows are the used tokens t. Column (j, l) is z_{t-l}[j] less its mean where t - l is a used token of the
same sequence, and zero elsewhere. Target i is the column (i, 0).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tempsae.base import devices, progress
from tempsae.base.chunks import chunked
from tempsae.base.ranks import ALONE, Ranks
from tempsae.fit.refit.lag_table import COMMON_RATE, LagTable, block_bytes, table_bytes
from tempsae.kernels import lag_grams
from tempsae.kernels.lag_sums import add_lag_sums
from tempsae.kernels.row_products import Columns, add_row_products, every_row_product
from tempsae.kernels.scratch import Scratch
from tempsae.model.relations import Entries
from tempsae.model.usage import Usage
from tempsae.sequences.codes import Codes

COMMON_COLUMNS = 3072  # the most whose products on the border rows are kept
DIRECT_WORK = 1e8  # operations
GRAM_BYTES = 2 << 30
SLAB_BYTES = 24 << 20  # small enough to stay in the cache


def memory_needed(n: int, tau: int, device: torch.device) -> int:
    """Roughly, for a refit: the lag sums, the Gram matrices, the means at the borders, and a GPU's work on them."""
    sums = table_bytes(n, tau, device) or 3 * min(block_bytes(device), 4 * (tau + 1) * n * n)
    kept = sums + min(GRAM_BYTES, 4 * n * 256**2) + 12 * n * (tau + 1) ** 2
    return kept + devices.working_bytes(device)


class Moments:
    def __init__(
        self,
        chunks: Iterable[Codes],
        n: int,
        tau: int,
        device: torch.device,
        ranks: Ranks = ALONE,
        usage: Usage | None = None,
    ) -> None:
        """`chunks` are this rank's codes, and are gone through many times. `usage` is theirs, if already known."""
        self.n, self.tau, self.device = n, tau, device
        self._chunks, self.ranks = chunks, ranks
        self.usage = usage or Usage.counted(chunks, n, ranks, device)
        # rows[l, l'] counts the rows at which both lags are used; sums[j, l, l'] adds z_{t-l}[j] over them.
        rows, sums = np.zeros((tau + 1, tau + 1)), np.zeros((n, tau + 1, tau + 1))
        for codes in chunks:
            _add_border_means(codes, rows, sums)
        self.rows, self._sums = (ranks.sum(torch.from_numpy(total).to(device)).float() for total in (rows, sums))
        self.pairs = self.rows.diagonal().clamp(min=1)
        self.lag_means = (self._sums.diagonal(dim1=1, dim2=2) / self.pairs).T.contiguous()  # [tau + 1, n]
        self._later_means = (self._sums[:, 0] / self.pairs).T.contiguous()
        lags = torch.arange(tau + 1, device=device)
        # [l, l'] the share of a lag sum's terms that the regression has, if the borders are like the rest.
        self._apart = lags[:, None] - lags
        self.scale = self.rows / self.pairs[self._apart.abs()]
        self._table = LagTable(chunks, self.usage, tau, device, ranks)

    def slabs(self, features: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For each block J of features, centred sums [s, tau + delta, j] of z_t[j] z_{t+delta}[features[s]].

        Each slab is overwritten by the next.
        """
        early, late = self.lag_means, self._later_means * self.pairs[:, None]
        of_features = torch.cat([early[1:].flip(0), late])[:, features].T.contiguous()
        of_sources = torch.cat([late[1:].flip(0), early])
        size = max(SLAB_BYTES, devices.working_bytes(self.device) // 8)
        rows = min(max(len(features), 256), 3072)  # counting more would make slabs too narrow to vectorise
        step = 16 * max(1, size // (64 * (2 * self.tau + 1) * rows))  # whole cache lines
        kept, scratch = self._table.kept, Scratch()
        for first in range(0, self.n, self._table.block if kept is None else self.n):
            if kept is None:
                sources = np.arange(first, min(first + self._table.block, self.n))
                table = lag_grams.LagSums(self._table.rows(sources, 1), self._table.rows(sources, -1))
                progress.step("Refit: checking a block at a time", first + len(sources), self.n)
            else:
                table = lag_grams.LagSums(kept, None)
            for start in range(0, len(table.ahead), step):
                some = slice(start, min(start + step, len(table.ahead)))
                block = slice(first + some.start, first + some.stop)
                yield block, lag_grams.slab(table, some, features, of_features, of_sources[:, block], scratch)

    def prefers_direct(self, residuals: Entries) -> bool:
        """Whether `gradients` takes no time, or less than `slabs` would take to compute sums that are not kept."""
        entries = np.minimum(np.bincount(residuals.target, self.usage.count[residuals.source]), self.usage.tokens)
        firings = self.usage.count.sum()
        work = (self.tau + 1) * (entries.sum() * firings / max(self.usage.tokens, 1) + 10 * firings + 10 * self.n**2)
        return work < DIRECT_WORK or (self._table.kept is None and entries.sum() < firings)

    def gradients(self, residuals: Entries) -> Iterator[tuple[slice, Tensor]]:
        """For each block of residuals, their exact products [residual, lag, source] with every column.

        Residual r, counted from 0, is the sum of weight x column (source, lag) over the edges with target r.
        """
        count, means = residuals.target.max() + 1, self.lag_means.cpu().numpy()
        for first in range(0, count, self._table.block):
            block = slice(first, min(first + self._table.block, count))
            source, target, lag, weight = residuals.take((residuals.target >= first) & (residuals.target < block.stop))
            size, target = block.stop - first, target - first
            gradient = torch.zeros(size, self.tau + 1, self.n, device=self.device)
            totals, offsets = np.zeros((2, size, self.tau + 1), np.float32)
            np.add.at(offsets, (target, lag), weight * means[lag, source])
            for codes in self._chunks:
                series = sparse.csr_array((len(codes), size), dtype=np.float32)  # the residuals, before centring
                for at in np.unique(lag):
                    matrix = sparse.csr_array(
                        (weight[lag == at], (source[lag == at], target[lag == at])), (self.n, size)
                    )
                    series += replace(codes, z=codes.z @ matrix).earlier(at)
                series = sparse.diags_array(codes.mask.astype(np.float32), format="csr") @ series
                add_lag_sums(gradient, series, codes, -1)
                totals += series.T @ np.stack([codes.used_at(-at) for at in range(self.tau + 1)], 1, dtype=np.float32)
            total, offset = (torch.from_numpy(part).to(self.device) for part in (totals, offsets))
            self.ranks.sum(gradient).addcmul_(
                (self.ranks.sum(total) - offset @ self.rows)[:, :, None], self.lag_means, value=-1
            )
            for at in range(self.tau + 1):
                gradient[:, at] -= offset @ self._sums[:, at].T
            progress.step("Refit: checking a block at a time", block.stop, count)
            yield block, gradient

    def grams(self, groups: Sequence[Columns], rough: bool = False) -> Iterator[Tensor]:
        """The [targets, W, W] Gram matrices of each group's columns, from as few passes as memory allows.

        `rough` ones are many times quicker: they are those of a regression that keeps its border rows.
        """
        room = GRAM_BYTES if self.device.type == "cpu" else max(GRAM_BYTES, self._table.block_bytes)
        for some in chunked(groups, lambda group: 4 * group.source.numel() * group.source.shape[1], room):
            yield from self._grams(some, rough)

    def _grams(self, groups: Sequence[Columns], rough: bool) -> list[Tensor]:
        grams = [torch.zeros(*group.source.shape, group.source.shape[1], device=self.device) for group in groups]
        used = torch.cat([group.source.flatten() for group in groups]).unique()
        if not rough:
            self._subtract_border_rows(grams, groups)
        for sources, sums in self._table.blocks(used.cpu().numpy()):
            place = np.full(self.n, -1)
            place[sources] = np.arange(len(sources))
            for group, gram in zip(groups, grams, strict=True):
                lag_grams.gather(gram, sums, torch.from_numpy(place).to(self.device), group.source, group.lag)
        for group, gram in zip(groups, grams, strict=True):
            lag_grams.centre(gram, *self._centring(group, rough), group.lag)
        return grams

    def _subtract_border_rows(self, grams: Sequence[Tensor], groups: Sequence[Columns]) -> None:
        place, products = self._common_border_products
        for codes in self._chunks:
            add_row_products(grams, groups, codes, self.tau, place >= 0)
        for gram, group in zip(grams, groups, strict=True):
            column = group.lag * products.shape[1] + place[group.source] % products.shape[1]
            gram += products.flatten(2).flatten(0, 1)[column[:, :, None], column[:, None]]
            self.ranks.sum(gram).neg_()

    @cached_property
    def _common_border_products(self) -> tuple[Tensor, Tensor]:
        """Each feature's place among the common ones, or -1, and their columns' products, with zeros at place -1."""
        most = min(COMMON_COLUMNS // (self.tau + 1), (self.usage.count > COMMON_RATE * self.usage.tokens).sum())
        common = np.argsort(-self.usage.count, kind="stable")[: most * (self.device.type == "cpu")]
        place = torch.full((self.n,), -1)
        place[common] = torch.arange(len(common))
        products = torch.nn.functional.pad(every_row_product(self._chunks, common, self.tau), (0, 1, 0, 0, 0, 1))
        return place.to(self.device), products.to(self.device)

    def _centring(self, group: Columns, rough: bool) -> tuple[Tensor, Tensor, Tensor]:
        if not rough:
            return self.lag_means[group.lag, group.source], self._sums[group.source, group.lag], self.rows
        apart = self._apart[group.lag]  # with the border rows, only the distance between two lags matters
        sums = self._sums[group.source[:, :, None], apart.clamp(min=0), (-apart).clamp(min=0)]
        return self.lag_means[0, group.source], sums, self.pairs[self._apart.abs()]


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
