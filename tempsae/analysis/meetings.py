"""Where edges' sources and targets meet in some codes, and the support and lift that follow from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tempsae.model.codes import Codes
from tempsae.results import Edge

RESAMPLES = 1000
_POISSON_BOUND = 3.69  # the mean that gives no event 2.5% of the time


class ByFeature:
    """One chunk of codes, read a feature at a time."""

    def __init__(self, codes: Codes) -> None:
        self.codes = codes
        self._z = codes.z.tocsc()
        self._pairs: dict[int, np.ndarray] = {}

    def firings(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Its rows and values."""
        entries = slice(*self._z.indptr[feature : feature + 2])
        return self._z.indices[entries], self._z.data[entries]

    def pairs(self, lag: int) -> np.ndarray:
        """For each row, whether it and the token `lag` later in its sequence are both used."""
        if lag not in self._pairs:
            self._pairs[lag] = self.codes.mask & self.codes.used_at(lag)
        return self._pairs[lag]

    def dense(self, feature: int) -> np.ndarray:
        rows, values = self.firings(feature)
        column = np.zeros(len(self.codes), np.float32)
        column[rows] = values
        return column

    def meet(self, edge: Edge) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows where the source fires and the target could follow, with both features' values."""
        rows, values = self.firings(edge.source)
        possible = self.pairs(edge.lag)[rows]
        return rows[possible], values[possible], self.dense(edge.target)[rows[possible] + edge.lag]


@dataclass(frozen=True)
class Tallies:
    """Counts as [groups, edges], where a group is a document, or all of them."""

    support: np.ndarray  # the source fired, and the target followed
    chances: np.ndarray  # the source fired, and a used token followed
    target: np.ndarray  # the target fired
    tokens: np.ndarray  # [groups, 1] used tokens

    def lift(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The target's rate after the source over its base rate, or NaN. `weights` is [resamples, groups]."""
        weights = np.ones(len(self.tokens)) if weights is None else weights
        with np.errstate(divide="ignore", invalid="ignore"):
            return (
                (weights @ self.support) * (weights @ self.tokens) / (weights @ self.chances) / (weights @ self.target)
            )

    def interval(self, seed: int) -> np.ndarray:
        """[2, edges] a 95% interval from resampling the groups. For the lower end, no evidence counts as 0."""
        generator, count = np.random.default_rng(seed), len(self.tokens)
        draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        lifts = np.array([self.lift(draw.astype(float)) for draw in draws])
        low = np.quantile(np.nan_to_num(lifts), 0.025, axis=0)
        # Resampling cannot bound an edge that was never seen, so that takes the Poisson bound on a count of 0.
        unseen = replace(self, support=np.full_like(self.support, _POISSON_BOUND / count)).lift()
        high = np.quantile(np.where(np.isnan(lifts), self.lift(), lifts), 0.975, axis=0)
        return np.stack([low, np.where(self.support.any(0), high, unseen)])


def tally(chunks: Iterable[Codes], edges: Sequence[Edge], documents: np.ndarray | None = None) -> Tallies:
    """By document if `documents` lists them all in order, and otherwise in one group."""
    groups = 1 if documents is None else len(documents)
    counts, tokens = np.zeros((3, groups, len(edges))), np.zeros((groups, 1))
    for codes in chunks:
        columns = ByFeature(codes)
        group = np.zeros(len(codes), int) if documents is None else np.searchsorted(documents, codes.document)
        tokens[:, 0] += np.bincount(group[codes.mask], minlength=groups)
        for number, edge in enumerate(edges):
            rows, _, followed = columns.meet(edge)
            for kind, where in enumerate((rows[followed != 0], rows, columns.firings(edge.target)[0])):
                counts[kind, :, number] += np.bincount(group[where], minlength=groups)
    return Tallies(counts[0], counts[1], counts[2], tokens)
