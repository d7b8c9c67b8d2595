"""How a pair of features goes together at each lag, after and before, and the range of lags that stands out."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.ndimage import uniform_filter1d

from tempsae.base import devices
from tempsae.kernels.lag_profiles import lag_profiles
from tempsae.sequences.codes import Codes, whole_documents

_ENTRIES = 2_000_000  # of codes at a time, so that a feature's column stays in the cache
_PAIRS = 8192
_FAINT = 0.02  # of the best lag's gain, which each lag of a range must pay


@dataclass(frozen=True)
class Profiles:
    """Sums of the two activations' product outside repeated passages, as [pairs, lag] for lags 0 to tau."""

    after: np.ndarray  # the target comes that many tokens after the source
    before: np.ndarray
    chance: np.ndarray  # what the two features' means in each document would give
    tokens: float

    @classmethod
    def summed(
        cls,
        chunks: Iterable[Codes],
        source: np.ndarray,
        target: np.ndarray,
        tau: int,
        device: torch.device = devices.CPU,
    ) -> "Profiles":
        both, level, pairs = np.zeros((len(source), 2 * tau + 1)), np.zeros(len(source)), np.zeros(tau + 1)
        for codes in whole_documents(chunks, _ENTRIES):
            fresh, sequence = codes.fresh, np.cumsum(codes.position == 0)
            rows = np.flatnonzero(fresh)
            z = codes.z[rows]
            by_feature, place = z.tocsc(), (rows + tau * sequence[rows]).astype(np.int32)
            shape = (len(codes) + tau * (sequence[-1] + 1), z.shape[1])
            spaced = sparse.csc_array((by_feature.data, place[by_feature.indices], by_feature.indptr), shape)
            both += lag_profiles(spaced, source, target, tau, device)
            level += _within_documents(z, codes.document[rows], source, target)
            pairs += [np.count_nonzero(fresh & np.roll(fresh, lag) & (codes.position >= lag)) for lag in range(tau + 1)]
        return cls(both[:, tau:], both[:, tau::-1], level[:, None] * pairs / max(pairs[0], 1), max(pairs[0], 1))

    def ranges(self, sign: np.ndarray, min_lag: int) -> tuple[np.ndarray, np.ndarray]:
        """For each pair, the first and last lag of the range over which its sum is most above twice the usual.

        The usual is the larger of chance and the sums before the source. A negative pair gets the mirror image.
        """
        after, chance = self.after[:, min_lag:], self.chance[:, min_lag:]
        before = uniform_filter1d(self.before[:, min_lag:], 3, axis=1)  # or its noise would cut the range short
        above, below = after - 2 * np.maximum(before, chance), np.minimum(before, chance) / 2 - after
        gain = np.where(sign[:, None] > 0, above, below)
        gain -= _FAINT * gain.max(1, keepdims=True, initial=0)
        total = np.pad(gain.cumsum(1), ((0, 0), (1, 0)))
        high = (total[:, 1:] - np.minimum.accumulate(total[:, :-1], axis=1)).argmax(1)
        low = np.where(np.arange(total.shape[1]) <= high[:, None], total, np.inf).argmin(1)
        return low + min_lag, high + min_lag

    def within(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Over each pair's range: the three sums, and the largest single lag's part in the first."""
        lag = np.arange(self.after.shape[1])
        inside = (lag >= low[:, None]) & (lag <= high[:, None])
        after = self.after * inside
        return after.sum(1), (self.before * inside).sum(1), (self.chance * inside).sum(1), after.max(1)


def _within_documents(z: sparse.csr_array, document: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """For each pair, the sum over documents of (source's total) x (target's total) / tokens."""
    _, local, size = np.unique(document, return_inverse=True, return_counts=True)
    members = sparse.csr_array(
        (size[local].astype(np.float32) ** -0.5, (local, np.arange(len(local)))), (len(size), len(local))
    )
    totals = (members @ z).T.tocsr()
    parts = (slice(first, first + _PAIRS) for first in range(0, len(source), _PAIRS))
    return np.concatenate([[], *(totals[source[part]].multiply(totals[target[part]]).sum(1) for part in parts)])
