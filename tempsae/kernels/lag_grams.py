"""Rearranging lag sums into what the refit reads. Each compiled form has a plain twin, which a GPU runs."""

import numpy as np
import torch
from torch import Tensor

from tempsae.kernels.scratch import Scratch
from tempsae.kernels.threads import kernel, spread


def slab(ahead: Tensor, behind: Tensor, features: Tensor, scratch: Scratch) -> Tensor:
    """[s, tau + delta, j]: ahead[j, delta, features[s]] for delta >= 0, and behind[features[s], -delta, j] below."""
    if not ahead.is_cpu:
        return slab_plain(ahead, behind, features)
    out = scratch.take(len(features), 2 * ahead.shape[1] - 1, len(ahead))
    spread(_slab, ahead.shape[1], ahead, behind, features, out)
    return out


def slab_plain(ahead: Tensor, behind: Tensor, features: Tensor) -> Tensor:
    return torch.cat([behind[features, 1:].flip(1), ahead[:, :, features].permute(2, 1, 0)], dim=1).contiguous()


@kernel
def _slab(start: int, stop: int, ahead: np.ndarray, behind: np.ndarray, features: np.ndarray, out: np.ndarray) -> None:
    sources, tau = len(ahead), ahead.shape[1] - 1
    tile = max(1, sources) if behind.strides[2] == 4 else 8
    for delta in range(start, stop):
        for first in range(0, sources if delta else 0, tile):
            for s in range(len(features)):
                row, found = out[s, tau - delta, first : first + tile], behind[features[s], delta, first:]
                for j in range(len(row)):
                    row[j] = found[j]
        for first in range(0, sources, 8):  # a few rows at a time, so that each is read as a stream
            for s in range(len(features)):
                feature = np.uint64(features[s])
                for j in range(np.uint64(first), np.uint64(min(first + 8, sources))):
                    out[s, tau + delta, j] = ahead[j, delta, feature]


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
