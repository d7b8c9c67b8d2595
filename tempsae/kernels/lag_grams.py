"""Rearranging lag sums into what the refit reads. Each compiled form has a plain twin, which a GPU runs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempsae.kernels.scratch import Scratch
from tempsae.kernels.threads import kernel, spread


class LagSums(NamedTuple):
    """Lag sums [j, delta, i] of source j with partner i. `behind` is None where `ahead` has a row for every feature."""

    ahead: Tensor
    behind: Tensor | None


def slab(table: LagSums, rows: slice, features: Tensor, by_feature: Tensor, by_row: Tensor, scratch: Scratch) -> Tensor:
    """[s, d, j]: row j's sum with features[s] at d - tau tokens later, less by_feature[s, d] by_row[d, j]."""
    if not features.is_cpu:
        return slab_plain(table, rows, features, by_feature, by_row)
    out, lags = scratch.take(len(features), *by_row.shape), table.ahead.shape[1]
    rest = (features, by_feature, by_row.contiguous(), out)
    if table.behind is None:
        spread(_mirror, len(features), table.ahead, rows.start, *rest)
    else:
        spread(_transpose, lags, table.behind[rows], -1, *rest, pieces=16)
    spread(_transpose, lags, table.ahead[rows], 1, *rest, pieces=16)
    return out


def slab_plain(table: LagSums, rows: slice, features: Tensor, by_feature: Tensor, by_row: Tensor) -> Tensor:
    later = table.ahead[rows, :, features].permute(2, 1, 0)
    earlier = (table.ahead if table.behind is None else table.behind.permute(2, 1, 0))[features, 1:, rows]
    return torch.cat([earlier.flip(1), later], dim=1).contiguous().addcmul_(by_feature[:, :, None], by_row, value=-1)


@kernel
def _mirror(
    start: int,
    stop: int,
    sums: np.ndarray,
    first: int,
    features: np.ndarray,
    by_feature: np.ndarray,
    by_row: np.ndarray,
    out: np.ndarray,
) -> None:
    # A sum with an earlier partner is that partner's own sum with a later one.
    tau = sums.shape[1] - 1
    for s in range(start, stop):
        for d in range(tau):
            line, found, mean, means = out[s, d], sums[features[s], tau - d, first:], by_feature[s, d], by_row[d]
            for j in range(len(line)):
                line[j] = found[j] - mean * means[j]


@kernel
def _transpose(
    start: int,
    stop: int,
    sums: np.ndarray,
    direction: int,
    features: np.ndarray,
    by_feature: np.ndarray,
    by_row: np.ndarray,
    out: np.ndarray,
) -> None:
    # The rows of `sums` may be a power of two apart, and evict each other from the cache. Those of `tile` do not.
    tile = np.empty((len(sums), 16 * (len(features) // 16 + 1 | 1)), np.float32)
    for delta in range(start if direction > 0 else max(start, 1), stop):  # lag 0 goes with the later ones
        d = sums.shape[1] - 1 + direction * delta
        for j in range(len(sums)):
            line, found = tile[j], sums[j, delta]
            for s in range(len(features)):
                line[s] = found[np.uint64(features[s])]
        for s in range(len(features)):
            line, mean, means = out[s, d], by_feature[s, d], by_row[d]
            for j in range(len(line)):
                line[j] = tile[j, s] - mean * means[j]


def gather(gram: Tensor, sums: Tensor, place: Tensor, source: Tensor, lag: Tensor) -> None:
    """Add lag sums to the entries [a, b] whose column a has the longer lag. A source's row is at its `place`, or -1."""
    if gram.is_cpu:
        spread(_gather, len(gram), gram, sums, place, source, lag)
    else:
        gather_plain(gram, sums, place, source, lag)


def gather_plain(gram: Tensor, sums: Tensor, place: Tensor, source: Tensor, lag: Tensor) -> None:
    delta, row = lag[:, :, None] - lag[:, None, :], place[source][:, :, None]
    gram += sums[row, delta.clamp(min=0), source[:, None, :]] * ((delta >= 0) & (row >= 0))


@kernel
def _gather(
    start: int, stop: int, gram: np.ndarray, sums: np.ndarray, place: np.ndarray, source: np.ndarray, lag: np.ndarray
) -> None:
    for target in range(start, stop):
        sources, lags = source[target], lag[target]
        for a in range(len(sources)):
            own, row = sums[place[sources[a]]], gram[target, a]
            for b in range(len(sources) if place[sources[a]] >= 0 else 0):
                if lags[a] >= lags[b]:
                    row[b] += own[np.uint64(lags[a] - lags[b]), np.uint64(sources[b])]


def centre(gram: Tensor, mean: Tensor, sums: Tensor, rows: Tensor, lag: Tensor) -> None:
    """Mirror what `gather` added, and remove the columns' means [targets, W].

    `sums[:, a, l]` is column a's sum over the rows where lag l is used, and `rows[l, l']` counts the rows where
    both lags are.
    """
    if gram.is_cpu:
        spread(_centre, len(gram), gram, mean, sums, rows, lag)
    else:
        centre_plain(gram, mean, sums, rows, lag)


def centre_plain(gram: Tensor, mean: Tensor, sums: Tensor, rows: Tensor, lag: Tensor) -> None:
    one, other = lag[:, :, None], lag[:, None, :]
    cross = sums.gather(2, other.expand_as(gram)) * mean[:, None, :]
    both = rows[one, other] * mean[:, :, None] * mean[:, None, :]
    gram.copy_(torch.where(one >= other, gram, gram.mT) - cross - cross.mT + both)


@kernel
def _centre(
    start: int,
    stop: int,
    gram: np.ndarray,
    mean: np.ndarray,
    sums: np.ndarray,
    rows: np.ndarray,
    lag: np.ndarray,
) -> None:
    for target in range(start, stop):
        g, m, s, lags = gram[target], mean[target], sums[target], lag[target]
        for a in range(len(lags)):
            for b in range(a + 1):
                raw = g[a, b] if lags[a] >= lags[b] else g[b, a]
                cross = s[a, lags[b]] * m[b] + s[b, lags[a]] * m[a]
                g[a, b] = g[b, a] = raw - cross + rows[lags[a], lags[b]] * m[a] * m[b]
