"""Features' counterparts in another run, and how much of an edge that run has between them.

docs/evidence.md gives the definition and its reasons.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from tempsae.graph.keys import Link
from tempsae.model.relations import Entries
from tempsae.model.response import Response

SAME_FEATURE = 0.5  # the least correlation of a feature with a counterpart
PARTS = 4  # counterparts at most: a feature that splits evenly in four has SAME_FEATURE with each part
SAME_EDGE = 0.5  # the least share of an edge's strength that counts as its recurring
_AS_NEAR = 0.05  # counterparts whose correlations lie this close are as good as each other
_CANDIDATES = 32  # a feature's nearest, among which its one partner is sought
_BLOCK = 256  # features at a time


class Matches(NamedTuple):
    """As [features, PARTS]: the other run's nearest features, the nearest first."""

    node: np.ndarray
    correlation: np.ndarray

    def take(self, rows: np.ndarray | int) -> "Matches":
        return Matches(self.node[rows], self.correlation[rows])

    @property
    def loading(self) -> np.ndarray:
        """The counterparts' correlations at unit length, and 0 for the other features."""
        close = self.correlation * (np.abs(self.correlation) >= SAME_FEATURE)
        return close / np.linalg.norm(close, axis=-1, keepdims=True).clip(min=1e-30)

    def best(self) -> list[int]:
        """Of one feature: its nearest counterpart, and any that are as near. A circuit may have one at each block."""
        size = np.abs(self.correlation)
        return self.node[size >= max(SAME_FEATURE, size[0] - _AS_NEAR)].tolist()


def correlations(own: sparse.csr_array, other: sparse.csr_array) -> Iterator[np.ndarray]:
    """From codes on the same rows, as [own features, other features], a few of the first at a time."""
    (own_mean, own_sd), (other_mean, other_sd) = _moments(own), _moments(other)
    by_feature = own.T.tocsr()
    for first in range(0, own.shape[1], _BLOCK):
        some = slice(first, first + _BLOCK)
        covariance = (by_feature[some] @ other).toarray() / own.shape[0] - np.outer(own_mean[some], other_mean)
        yield (covariance / np.outer(own_sd[some], other_sd)).clip(-1, 1)


def match(own: sparse.csr_array, other: sparse.csr_array, signed: bool, count: int = PARTS) -> Matches:
    """With `signed`, a feature's sign is arbitrary, as a dense one's is."""
    found, last = [], min(_CANDIDATES, other.shape[1]) - 1
    for correlation in correlations(own, other):
        correlation = correlation if signed else correlation.clip(min=0)
        near = np.sort(np.argpartition(-np.abs(correlation), last, axis=1)[:, : last + 1], axis=1)
        values = np.take_along_axis(correlation, near, 1)
        order = np.argsort(-np.abs(values), axis=1, kind="stable")[:, :count]
        found.append((np.take_along_axis(near, order, 1), np.take_along_axis(values, order, 1)))
    return Matches(*map(np.concatenate, zip(*found, strict=True)))


class OneToOne(NamedTuple):
    partner: np.ndarray  # for each feature, or -1
    correlation: np.ndarray  # its size. 0 with no partner, and NaN for a feature that never varies
    mean: float  # over as many pairs as the smaller dictionary has live features


def one_to_one(own: sparse.csr_array, other: sparse.csr_array, signed: bool) -> OneToOne:
    """The pairing with the greatest sum of correlations, where each feature may take one of its nearest or none."""
    (n, m), near = (own.shape[1], other.shape[1]), match(own, other, signed, _CANDIDATES)
    size = np.abs(near.correlation)
    row, place = np.nonzero(size)
    costs = sparse.csr_array((2 - size[row, place], (row, near.node[row, place])), (n, m))
    alone = 2 * sparse.eye_array(n)  # a further column for each feature, which costs what no correlation does
    _, partner = min_weight_full_bipartite_matching(sparse.csr_matrix(sparse.hstack([costs, alone])))
    correlation = (size * (near.node == partner[:, None])).sum(1)
    live, live_there = (np.isfinite(_moments(z)[1]) for z in (own, other))
    mean = float(correlation.sum() / max(1, min(live.sum(), live_there.sum())))
    return OneToOne(np.where(partner < m, partner, -1), np.where(live, correlation, np.nan), mean)


def _moments(z: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and sd. The sd of a constant is infinite, so that it correlates with nothing."""
    mean, square = (np.bincount(z.indices, values, z.shape[1]) / z.shape[0] for values in (z.data, z.data**2))
    variance = square - mean**2
    return mean, np.sqrt(np.where(variance > 1e-6 * square, variance, np.inf))


class Strengths:
    """A run's entries among some nodes, with each one's strength in place of its weight."""

    def __init__(self, entries: Entries, n: int, nodes: Sequence[int] | np.ndarray) -> None:
        self._entries = entries.take(np.isin(entries.source, nodes) & np.isin(entries.target, nodes))
        self._n = n

    def out_of(self, source: int, low: int, high: int) -> np.ndarray:
        """[n] summed over the lags. The direction of an instantaneous edge is assumed, so either counts."""
        entries = self._entries
        within = (entries.lag >= low) & (entries.lag <= high)
        forward, back = within & (entries.source == source), (entries.lag == 0) & (entries.target == source)
        summed = np.bincount(entries.target[forward], entries.weight[forward], self._n)
        return summed if high else summed + np.bincount(entries.source[back], entries.weight[back], self._n)


class TotalEffects:
    """The same for total effects, of the sources and ranges of lags that are `wanted`, on some nodes."""

    def __init__(self, response: Response, wanted: Sequence[tuple[int, int, int]], nodes: np.ndarray) -> None:
        self._nodes, self._n = np.unique(nodes), response.n
        self._sums = {key: sums[self._nodes] for key, sums in response.summed(wanted)}

    def out_of(self, source: int, low: int, high: int) -> np.ndarray:
        return np.bincount(self._nodes, self._sums[source, low, high], self._n)


class Kept(NamedTuple):
    """For each target: the share of the edge's strength that the other run has, and the pair that stands for it."""

    share: np.ndarray
    source: np.ndarray  # places among the PARTS
    target: np.ndarray


def kept(link: Link, strength: float, source: Matches, targets: Matches, other: Strengths | TotalEffects) -> Kept:
    """`link` has the lags to look at in the other run. `targets` are its own target's and any others'."""
    rows = np.stack([other.out_of(node, link.lag_low, link.lag_high) for node in source.node.tolist()])
    loading = source.loading[None, :, None] * targets.loading[:, None, :]  # [targets, source's part, target's part]
    loading *= (source.node[None, :, None] == targets.node[:, None, :]) == (link.source == link.target)
    shares = rows[:, targets.node].transpose(1, 0, 2) * np.sign(loading) / (strength or np.inf)
    shares, loading = shares.reshape(len(loading), -1), np.abs(loading).reshape(len(loading), -1)

    # The nearest pair that is strong enough stands for the edge. Failing that, the strongest does.
    enough = shares >= SAME_EDGE
    strongest = np.where(loading > 0, shares, -np.inf).argmax(1)
    pair = np.where(enough.any(1), (loading * enough).argmax(1), strongest)
    alone, pooled = shares[np.arange(len(pair)), pair], (loading * shares).sum(1)
    return Kept(np.where(enough.any(1), alone, np.maximum(alone, pooled)), *np.divmod(pair, len(source.node)))


def stretched(link: Link, stretch: float) -> Link:
    """With its lags in the tokens of a run that has `stretch` times as many."""
    low = round((link.lag_low - 1) * stretch) + 1 if link.lag_low else 0
    return replace(link, lag_low=low, lag_high=max(low, round(link.lag_high * stretch)))
