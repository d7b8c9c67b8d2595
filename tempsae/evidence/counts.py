"""Support and lift: how often an edge occurs in held-out text, against its target's base rate."""

import numpy as np
from scipy.special import betaincinv

from tempsae.edges import Counts, LiftInterval
from tempsae.graph.occurrences import FEWEST_DOCUMENTS, Tallies, ratio

RESAMPLES = 1000
_TAIL = 0.025


def known(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]


def counts(found: Tallies, has_tokens: bool) -> list[Counts]:
    support = found.support.sum(0)
    repeated = ratio(found.repeats, (support + found.repeats) * has_tokens)
    rows = zip(support.astype(int).tolist(), known(_lift(found)), known(repeated), strict=True)
    return [Counts(count, lift, repeated_share=share) for count, lift, share in rows]


def lift_intervals(found: Tallies, seed: int) -> list[LiftInterval]:
    bounds = np.where(np.isnan(_lift(found)) | (len(found.tokens) < FEWEST_DOCUMENTS), np.nan, interval(found, seed))
    return list(map(LiftInterval, known(bounds[0]), known(bounds[1]), found.documents.tolist()))


def _lift(found: Tallies, weights: np.ndarray | None = None) -> np.ndarray:
    """The target's rate after the source over its base rate, or NaN. `weights` is one for each unit."""
    w = np.ones(len(found.tokens)) if weights is None else weights
    return ratio((w @ found.support) * (w @ found.tokens), (w @ found.chances) * (w @ found.target))


def interval(found: Tallies, seed: int) -> np.ndarray:
    """[2, edges] a 95% interval from resampling the units, and from exact bounds where that cannot work."""
    generator, count = np.random.default_rng(seed), len(found.tokens)
    lifts, base_rates = np.empty((2, RESAMPLES, found.support.shape[1]))
    for number in range(RESAMPLES):
        weights = np.bincount(generator.integers(count, size=count), minlength=count).astype(float)
        lifts[number], base_rates[number] = (
            _lift(found, weights),
            weights @ found.target / max(weights @ found.tokens[:, 0], 1),
        )
    low, high = np.quantile(np.nan_to_num(lifts), [_TAIL, 1 - _TAIL], axis=0)
    # With a source in a handful of units, or no support, resamples miss it or all agree. Then each unit
    # counts as one trial, however often the source fired in it, and Clopper and Pearson bound the rate.
    trials = (found.chances > 0).sum(0)
    hits = trials * found.support.sum(0) / np.maximum(found.chances.sum(0), 1)
    least = np.where(hits > 0, betaincinv(hits, trials - hits + 1, _TAIL), 0)
    most = np.where(hits < trials, betaincinv(hits + 1, trials - hits, 1 - _TAIL), 1)
    rare, common = np.quantile(base_rates, [_TAIL, 1 - _TAIL], axis=0).clip(min=1 / max(found.tokens.sum(), 1))
    scarce = (np.isnan(lifts).mean(0) >= _TAIL) | (hits == 0)
    return np.where(scarce, [least / common, most / rare], [low, high])
