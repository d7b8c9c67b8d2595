"""Total effects: the fitted system's response to one impulse of a source, by every path through other features.

    h_0 = (I - M)^-1 e_source        h_l = (I - M)^-1 sum_m B_m h_(l-m)

An edge's total effect is its target's entry of h_l, summed over the edge's lags. Here every feature is measured in its
own sd, so a total effect has the units of a strength. B and M stay sparse, and so does the factorisation of I - M,
which is triangular.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from tempsae.model.relations import Relations

_CELLS = 1 << 22  # of [lags, n, sources] at a time
_FADED, _GROWN = 1e-5, 1e9  # the sizes at which a disturbance of size 1 has shown what the system does
_MOST_STEPS = 4000

_Range = tuple[int, int, int]


class Response:
    def __init__(self, relations: Relations) -> None:
        self.n, self._tau, self._sd = relations.n, relations.tau, relations.sd
        self._entries = relations.edges._replace(weight=relations.strength(relations.edges))
        self._place = np.argsort(np.argsort(relations.order))  # the matrices hold the features in M's order
        source, target, lag, strength = self._entries
        source, target, n = self._place[source], self._place[target], self.n
        now, past = lag == 0, lag > 0
        m = sparse.csc_array((strength[now], (target[now], source[now])), (n, n))
        self._settle = splu(sparse.eye_array(n, format="csc") - m, "NATURAL", diag_pivot_thresh=0).solve
        column = (self._tau - lag[past]) * n + source[past]
        self._b = sparse.csr_array((strength[past], (target[past], column)), (n, self._tau * n))  # B_tau to B_1

    @cached_property
    def is_bounded(self) -> bool:
        """Whether a random disturbance of every feature fades. It has a part along any direction that grows."""
        state = np.random.default_rng(0).standard_normal(self._tau * self.n)
        state /= np.linalg.norm(state)
        sizes: list[float] = []
        while len(sizes) < _MOST_STEPS:
            state = np.concatenate([state[self.n :], self._settle(self._b @ state)])
            sizes.append(float(np.linalg.norm(state)))
            if not _FADED < sizes[-1] < _GROWN:
                return sizes[-1] <= _FADED
        _, _, earlier, later = np.array_split(sizes, 4)
        return bool(later.max() < earlier.max())

    def _of_sources(self, sources: Sequence[int], last_lag: int) -> Iterator[np.ndarray]:
        """For each source, h as [last_lag + 1, n]."""
        tau, n = self._tau, self.n
        size = max(1, _CELLS // ((tau + last_lag + 1) * n))
        for first in range(0, len(sources), size):
            some = self._place[sources[first : first + size]]
            h = np.zeros((tau + last_lag + 1, n, len(some)))  # after tau lags of silence
            h[tau, some, np.arange(len(some))] = 1
            h[tau] = self._settle(h[tau])
            for lag in range(1, last_lag + 1):
                h[tau + lag] = self._settle(self._b @ h[lag : tau + lag].reshape(tau * n, -1))
            yield from h[tau:, self._place].transpose(2, 0, 1)

    def summed(self, wanted: Iterable[_Range]) -> Iterator[tuple[_Range, np.ndarray]]:
        """For each source, first lag and last lag, its total effect on every feature. They come in any order."""
        ranges = defaultdict(set)
        for source, low, high in wanted:
            ranges[source].add((low, high))
        last_lag = max((high for own in ranges.values() for _, high in own), default=0)
        for source, h in zip(ranges, self._of_sources(list(ranges), last_lag), strict=True):
            yield from (((source, low, high), h[low : high + 1].sum(0)) for low, high in ranges[source])

    def totals(self, keys: Sequence[tuple[int, int, int, int]]) -> list[float]:
        """Of each source, target, first lag and last lag."""
        places, found = defaultdict(list), np.zeros(len(keys))
        for place, (source, _, low, high) in enumerate(keys):
            places[source, low, high].append(place)
        for key, sums in self.summed(places):
            found[places[key]] = sums[[keys[place][1] for place in places[key]]]
        return found.tolist()

    def by_lag(self, source: int, target: int) -> list[float]:
        """At lags 0 to tau, in the units of a weight."""
        (h,) = self._of_sources([source], self._tau)
        return (h[:, target] * self._sd[target] / (self._sd[source] or np.inf)).tolist()

    def parts(self, source: int, target: int, low: int, high: int) -> np.ndarray:
        """[n] a total effect, split by the last feature on each path before the target."""
        (h,) = self._of_sources([source], high)
        into = self._entries.take((self._entries.target == target) & (self._entries.lag <= high))
        before = np.pad(h.cumsum(0), ((1, 0), (0, 0)))  # row l is the sum over the lags under l
        arriving = before[high + 1 - into.lag, into.source] - before[(low - into.lag).clip(min=0), into.source]
        return np.bincount(into.source, into.weight * arriving, self.n)
