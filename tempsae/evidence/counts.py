"""Where edges occur in some codes, and the support and lift that follow from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from tempsae.codes import Codes
from tempsae.edges import Counts, LiftInterval, Link

RESAMPLES = 1000
FEWEST_DOCUMENTS = 5  # resampling fewer gives an interval that only looks narrow
_TAIL = 0.025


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

    def chances(self, edge: Link) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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

    def counts(self) -> list[Counts]:
        pairs = zip(self.support.sum(0), self.lift(), strict=True)
        return [Counts(int(support), None if np.isnan(lift) else float(lift)) for support, lift in pairs]

    def lift_intervals(self, seed: int) -> list[LiftInterval]:
        known = ~np.isnan(self.lift()) & (len(self.tokens) >= FEWEST_DOCUMENTS)
        rows = zip(known, *self.interval(seed).tolist(), (self.support > 0).sum(0).tolist(), strict=True)
        return [LiftInterval(low if ok else None, high if ok else None, count) for ok, low, high, count in rows]

    def interval(self, seed: int) -> np.ndarray:
        """[2, edges] a 95% interval from resampling the groups, and from exact bounds where that cannot work."""
        generator, count = np.random.default_rng(seed), len(self.tokens)
        lifts, base_rates = np.empty((2, RESAMPLES, self.support.shape[1]))
        for number in range(RESAMPLES):
            weights = np.bincount(generator.integers(count, size=count), minlength=count).astype(float)
            lifts[number], base_rates[number] = (
                self.lift(weights),
                weights @ self.target / max(weights @ self.tokens[:, 0], 1),
            )
        low, high = np.quantile(np.nan_to_num(lifts), [_TAIL, 1 - _TAIL], axis=0)
        # With a source in a handful of groups, or no support, resamples miss it or all agree. Then each group
        # counts as one trial, however often the source fired in it, and Clopper and Pearson bound the rate.
        trials = (self.chances > 0).sum(0)
        hits = trials * self.support.sum(0) / np.maximum(self.chances.sum(0), 1)
        least = np.where(hits > 0, betaincinv(hits, trials - hits + 1, _TAIL), 0)
        most = np.where(hits < trials, betaincinv(hits + 1, trials - hits, 1 - _TAIL), 1)
        rare, common = np.quantile(base_rates, [_TAIL, 1 - _TAIL], axis=0).clip(min=1 / max(self.tokens.sum(), 1))
        scarce = (np.isnan(lifts).mean(0) >= _TAIL) | (hits == 0)
        return np.where(scarce, [least / common, most / rare], [low, high])


def tally(chunks: Iterable[Codes], edges: Sequence[Link], documents: np.ndarray | None = None) -> Tallies:
    """By document if `documents` lists them all in order, and otherwise in one group."""
    groups = 1 if documents is None else len(documents)
    counts, tokens = np.zeros((3, groups, len(edges))), np.zeros((groups, 1))
    for codes in chunks:
        columns = ByFeature(codes)
        group = np.zeros(len(codes), int) if documents is None else np.searchsorted(documents, codes.document)
        tokens[:, 0] += np.bincount(group[codes.mask], minlength=groups)
        for number, edge in enumerate(edges):
            rows, _, followed = columns.chances(edge)
            for kind, where in enumerate((rows[followed != 0], rows, columns.firings(edge.target)[0])):
                counts[kind, :, number] += np.bincount(group[where], minlength=groups)
    return Tallies(counts[0], counts[1], counts[2], tokens)
