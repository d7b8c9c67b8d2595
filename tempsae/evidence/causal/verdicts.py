"""From the target's activation in each arm to a verdict, in the same way for every mode. The unit is the document.

Each comparison of two arms is a paired t test, turned so that positive means "the source adds to the target".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit

from tempsae.edges import CausalTest, Edited, Link

Mode = Literal["steer", "ablate", "patch"]

CLEAN, EDITED, CONTROL, OTHER = range(4)  # the arms
LEAST_DOCUMENTS = 5
USEFUL = 0.25  # of the target's activation with no edit


@dataclass(frozen=True)
class Contrast:
    mean: float
    error: float
    documents: int

    @classmethod
    def of(cls, one: np.ndarray, other: np.ndarray, sampled: bool = True) -> "Contrast":
        """A few equal differences prove little, so the error is at least what one more would add. Where the text
        is `sampled`, that could be a whole firing."""
        differences = one - other
        sizes, count = np.maximum(abs(one), abs(other)) if sampled else abs(differences), len(differences)
        one_more = sizes.sum() / max(1, np.count_nonzero(sizes)) / count
        return cls(float(differences.mean()), float(max(differences.std(ddof=1) / count**0.5, one_more)), count)

    def p_value(self, sign: int) -> float:
        """Twice the one tail, so that it agrees with a two-sided interval."""
        return min(1.0, 2 * float(stdtr(self.documents - 1, -sign * self.mean / self.error))) if self.error else 1.0

    def interval(self, error_rate: float) -> tuple[float, float]:
        margin = -float(stdtrit(self.documents - 1, error_rate / 2)) * self.error
        return self.mean - margin, self.mean + margin


@dataclass(frozen=True)
class Estimate:
    """All that is measured of one edge. It depends on no other edge."""

    documents: int
    fired: int = 0  # documents in which the target fired, with the edit or without
    level: float = 0.0  # the target's mean activation with no edit
    effect: Contrast | None = None
    check: Contrast | None = None  # the edited arm against the remaining one of clean and control
    other: Contrast | None = None
    source_left: float = 0.0  # the share of the source's activation that a patch left
    edited: Edited | None = None

    @property
    def enough(self) -> bool:
        return min(self.documents, self.fired) >= LEAST_DOCUMENTS


def estimate(mode: Mode, documents: np.ndarray, targets: np.ndarray) -> Estimate:
    """From [trials, arms] activations. The OTHER arm is NaN where a trial has none."""
    _, index, counts = np.unique(documents, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return Estimate(len(counts))
    arms = np.stack([np.bincount(index, arm) / counts for arm in targets.T])
    if mode == "patch" and (heard := arms[:OTHER].any(0)).sum() >= LEAST_DOCUMENTS:
        arms = arms[:, heard]  # with the text fixed, a document in which no arm fires says nothing
    clean, edited, control, other = arms
    contrast = partial(Contrast.of, sampled=mode != "patch")
    if mode == "steer":
        effect, check = contrast(edited, control), contrast(edited, clean)
    else:
        effect, check = contrast(clean, edited), contrast(control, edited)
    has = ~np.isnan(other)
    beside = contrast(other[has], edited[has]) if has.sum() >= LEAST_DOCUMENTS else None
    fired = int(((clean != 0) | (edited != 0)).sum())
    return Estimate(len(counts), fired, float(abs(clean).mean()), effect, check, beside)


def judge(mode: Mode, links: Sequence[Link], estimates: Sequence[Estimate], error_rate: float) -> list[CausalTest]:
    """Steering is corrected by Bonferroni's rule, and the other modes by Benjamini and Hochberg's."""
    correct = bonferroni if mode == "steer" else benjamini_hochberg
    pairs = list(zip(links, estimates, strict=True))
    p_values = correct(np.array([_p_value(link, one, one.effect, one.check) for link, one in pairs]))
    against_other = correct(np.array([_p_value(link, one, one.effect, one.check, one.other) for link, one in pairs]))
    tests = []
    for (link, one), p_value, p_other in zip(pairs, p_values.tolist(), against_other.tolist(), strict=True):
        test = CausalTest(p_value=p_value, mode=mode, tested_documents=one.documents, edited=one.edited)
        if one.effect:
            test.effect = one.effect.mean
            test.effect_low, test.effect_high = one.effect.interval(error_rate / (len(links) if mode == "steer" else 1))
            test.effect_share = one.effect.mean / one.level if one.level and mode != "steer" else None
        test.beats_other_feature = p_other < error_rate if one.other and one.enough else None
        test.verdict, test.reason = _verdict(link, one, test, error_rate)
        tests.append(test)
    return tests


def _p_value(link: Link, one: Estimate, *contrasts: Contrast | None) -> float:
    """Of the claim that every contrast lies on the weight's side of zero."""
    return max(contrast.p_value(link.sign) if contrast and one.enough else 1.0 for contrast in contrasts)


def _verdict(
    link: Link, one: Estimate, test: CausalTest, error_rate: float
) -> tuple[Literal["pass", "fail", "inconclusive"], str | None]:
    if one.documents < LEAST_DOCUMENTS:
        return "inconclusive", f"too few contexts: {one.documents}, where {LEAST_DOCUMENTS} documents are needed"
    if not one.fired:
        return "inconclusive", "the target never fired"
    if not one.enough:
        return "inconclusive", f"the target fired in only {one.fired} of {one.documents} documents"
    assert one.effect and one.check
    assert test.p_value is not None and test.effect_low is not None and test.effect_high is not None
    if test.p_value < error_rate:
        return "pass", None
    least, most = sorted((link.sign * test.effect_low, link.sign * test.effect_high))
    if most < 0:
        return "fail", "the effect is against the weight's sign"
    with_one_firing_lost = replace(one.effect, error=one.level / one.fired).interval(error_rate)
    if max(most, *(link.sign * end for end in with_one_firing_lost)) < USEFUL * one.level:
        if one.source_left > 0.5:
            return "inconclusive", f"the patch left {one.source_left:.0%} of the source"
        return "fail", f"any effect is under {USEFUL:.0%} of the target's activation"
    if least > 0 and test.mode != "steer" and one.check.p_value(link.sign) >= error_rate:
        return "inconclusive", "the effect is not clearly above that of a control edit"
    return "inconclusive", "the interval is too wide"


def bonferroni(p_values: np.ndarray) -> np.ndarray:
    return np.minimum(1, p_values * len(p_values))


def benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(-p_values)
    corrected = np.empty_like(p_values)
    corrected[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return corrected
