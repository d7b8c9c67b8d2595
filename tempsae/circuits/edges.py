"""From the contributions to one target to its edges.

A source is taken against its usual level u_j, so one that is nearly always on contributes only what it has above that:

    weight = mean over firings of the sum over the edge's lags of (z_j(s) - u_j) (decoder_j . g(s))

A source may have three edges to a target: at the same token, at lag 1, and over one range of lags from 2.

1. Sum each source's contributions over all the lags of a band. Keep it if its t over the firings is LEAST_T or more.
   No lags have been chosen yet, so the choice cannot raise t.
2. Narrow the last band to the range in which the source contributes.
3. Keep the edge if it still has that t, and carries LEAST_SHARE of the target's activation.
"""

import numpy as np
import torch

from tempsae.circuits.contributions import Contributions
from tempsae.graph.circuit_tables import BY_LAG, EDGE, table
from tempsae.model.block import Block

LEAST_T = 3.0
LEAST_SHARE = 0.01
_FAINT = 0.02  # of the best lag's weight, which each lag of a range must pay
_BANDS = 3


def edges_of(
    found: Contributions, source: Block, target: tuple[int, int], count: int, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of EDGE and BY_LAG for `target`, a layer and an id, whose `count` firings have the mean `level`."""
    n, lags = len(source.usual), len(found.gradient)
    values, feature = found.values.ravel(), found.sources.ravel()
    lag, firing = (column.repeat(found.values.shape[1]) for column in (found.lag, found.firing))
    gradient = torch.nn.functional.pad(found.gradient / count, (0, 0, 0, _BANDS))

    band = np.minimum(lag, _BANDS - 1)
    by_band = np.bincount((band * n + feature) * count + firing, values, _BANDS * n * count).reshape(_BANDS, n, count)
    band_gradient = torch.stack([gradient[0], gradient[1], gradient[2:].sum(0)])
    usual = source.usual * (band_gradient @ source.decoder.T).cpu().numpy()
    bands, candidates = _holds(by_band, usual, level).nonzero()

    # From here on, only the candidates: [candidates, lags, firings], and [candidates, lags].
    distinct, index = np.unique(candidates, return_inverse=True)
    place = np.full(n, -1)
    place[distinct] = np.arange(len(distinct))
    own = place[feature] >= 0
    cells = (place[feature[own]] * lags + lag[own]) * count + firing[own]
    by_lag = np.bincount(cells, values[own], len(distinct) * lags * count).reshape(-1, lags, count)[index]
    decoder = source.decoder[torch.from_numpy(candidates).to(gradient.device)]
    usual = source.usual[candidates, None] * (decoder @ gradient[:lags].T).cpu().numpy()

    profiles = by_lag.mean(2) - usual
    low, high = bands.copy(), bands.copy()
    if (far := bands == _BANDS - 1).any():
        first, last = _ranges(profiles[far, _BANDS - 1 :])
        low[far], high[far] = low[far] + first, high[far] + last
    inside = (np.arange(lags) >= low[:, None]) & (np.arange(lags) <= high[:, None])
    sums, usual = (by_lag * inside[:, :, None]).sum(1), (usual * inside).sum(1)
    weight, t = _weight_and_t(sums, usual)
    kept = _holds(sums, usual, level)
    edge, lag = (inside & kept[:, None]).nonzero()
    edges = table(EDGE, source.layer, candidates, *target, low, high, weight, weight / level, t)
    return edges[kept], table(BY_LAG, source.layer, candidates[edge], *target, lag, profiles[edge, lag])


def _weight_and_t(sums: np.ndarray, usual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the [..., firings] contributions, and the mean of what the usual level would contribute.

    An edge is what a source does by firing. So t is of the part of the weight that is also there against a level of 0.
    """
    count, mean = sums.shape[-1], sums.mean(-1)
    sure = np.clip(mean - usual, np.minimum(mean, 0), np.maximum(mean, 0))
    error = np.maximum(sums.std(-1, ddof=1) / count**0.5, np.abs(sure) / count)  # at least one firing's worth
    return mean - usual, np.divide(sure, error, out=np.zeros_like(sure), where=error > 0)


def _holds(sums: np.ndarray, usual: np.ndarray, level: float) -> np.ndarray:
    weight, t = _weight_and_t(sums, usual)
    return (np.abs(t) >= LEAST_T) & (np.abs(weight) >= LEAST_SHARE * level)


def _ranges(profiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each [lags] profile, the first and last lag of the range with the largest sum in its own direction."""
    gain = profiles * np.sign(profiles.sum(1, keepdims=True))
    gain -= _FAINT * gain.max(1, keepdims=True)
    total = np.pad(gain.cumsum(1), ((0, 0), (1, 0)))
    last = (total[:, 1:] - np.minimum.accumulate(total[:, :-1], axis=1)).argmax(1)
    first = np.where(np.arange(total.shape[1]) <= last[:, None], total, np.inf).argmin(1)
    return first, last
