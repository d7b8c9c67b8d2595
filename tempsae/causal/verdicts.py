"""From the target's activation in each arm to a verdict, in the same way for every mode. The unit is the document.

Each comparison of two arms is a paired t test, turned so that positive means "the source adds to the target".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import stdtr, stdtrit
from scipy.stats import false_discovery_control

from tempsae.graph.edge import CausalTest, Edited, Head, Mode, Verdict
from tempsae.graph.keys import Link

CLEAN, EDITED, CONTROL, OTHER = range(4)  # the arms
LEAST_DOCUMENTS = 5
RULED_OUT = 0.25  # of the target's activation. A fail rules out at least an effect of this size.

_NOT_SHOWN = {
    "patch": "This does not show that the model ignores the source: the target is read once its own token is given, "
    "so the source may still help to predict that token",
    "ablate": "This does not show that the model ignores the source: it may carry it without changing what it writes",
    "circuit": "This does not show that the model ignores the source: other features may stand in for it",
    "steer": "This does not show that the model ignores the source in text where it belongs",
}


@dataclass(frozen=True)
class Contrast:
    mean: float
    error: float
    documents: int

    @classmethod
    def between(cls, one: np.ndarray, other: np.ndarray, sampled: bool = True) -> "Contrast":
        """A few equal differences prove little, so the error is at least what one more would add. Where the text
        is `sampled`, that could be a whole firing."""
        differences = one - other
        sizes, count = np.maximum(abs(one), abs(other)) if sampled else abs(differences), len(differences)
        one_more = sizes.sum() / max(1, np.count_nonzero(sizes)) / count
        return cls(float(differences.mean()), float(max(differences.std(ddof=1) / count**0.5, one_more)), count)

    def p_value(self, sign: int, beyond: float = 0.0) -> float:
        """Of the claim that it lies `beyond` zero on that side. Twice the one tail, so it agrees with the interval."""
        if not self.error:
            return 1.0
        return min(1.0, 2 * float(stdtr(self.documents - 1, (beyond - sign * self.mean) / self.error)))

    def interval(self, error_rate: float) -> tuple[float, float]:
        margin = -float(stdtrit(self.documents - 1, error_rate / 2)) * self.error
        return self.mean - margin, self.mean + margin


@dataclass(frozen=True)
class Estimate:
    """All that is measured of one edge. It depends on no other edge."""

    documents: int  # in the test
    fired: int = 0  # documents in which the target fired, with the edit or without
    level: float = 0.0  # the target's mean activation with no edit
    scale: float = 0.0  # the same with the edit or without, whichever is larger. The least effect is a share of it.
    effect: Contrast | None = None
    check: Contrast | None = None  # the edited arm against the remaining one of clean and control
    other: Contrast | None = None
    source_left: float = 0.0  # the share of the source's activation that a patch left
    edited: Edited | None = None
    heads: list[Head] | None = None
    why_no_heads: str | None = None
    prediction_kl: float | None = None
    predicts: list[str] | None = None
    precision: str = "float32"  # of the model's products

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
    contrast = partial(Contrast.between, sampled=mode != "patch")
    has_other = ~np.isnan(other)
    return Estimate(
        documents=len(clean),
        fired=int(((clean != 0) | (edited != 0)).sum()),
        level=float(abs(clean).mean()),
        scale=float(max(abs(clean).mean(), abs(edited).mean())),
        effect=contrast(edited, control) if mode == "steer" else contrast(clean, edited),
        check=contrast(edited, clean) if mode == "steer" else contrast(control, edited),
        other=contrast(other[has_other], edited[has_other]) if has_other.sum() >= LEAST_DOCUMENTS else None,
    )


def judge(
    mode: Mode, links: Sequence[Link], estimates: Sequence[Estimate], error_rate: float, least_effect: float
) -> list[CausalTest]:
    """Steering is corrected by Bonferroni's rule, and the other modes by Benjamini and Hochberg's."""
    if not links:
        return []
    correct = bonferroni if mode == "steer" else false_discovery_control
    signs = list(map(_sign, links, estimates))
    raw = [_p_values(one, sign, least_effect) for one, sign in zip(estimates, signs, strict=True)]
    p_values, against_other = (correct(column).tolist() for column in np.array(raw).T)
    tests = []
    for link, one, sign, p_value, p_other in zip(links, estimates, signs, p_values, against_other, strict=True):
        test = CausalTest(mode=mode, error_rate=error_rate, least_effect=least_effect)
        test.p_value, test.tested_documents, test.edited = p_value, one.documents, one.edited
        if one.effect:
            test.effect = one.effect.mean
            test.effect_low, test.effect_high = one.effect.interval(error_rate / (len(links) if mode == "steer" else 1))
            test.effect_share = one.effect.mean / one.level if one.level and mode != "steer" else None
        test.beats_other_feature = p_other < error_rate if one.other and one.enough else None
        test.verdict, test.reason = _verdict(sign, one, test, error_rate)
        if test.verdict == "fail":
            test.reason = f"{test.reason}. {_NOT_SHOWN[mode if link.share is None else 'circuit']}"
        test.heads, test.why_no_heads = one.heads, one.why_no_heads
        test.prediction_kl, test.predicts = one.prediction_kl, one.predicts
        tests.append(test)
    return tests


def _sign(link: Link, one: Estimate) -> int:
    """A pair with no weight is tested both ways, which the two-sided p value already allows for."""
    return -1 if (link.weight or (one.effect.mean if one.effect else 0)) < 0 else 1


def _p_values(one: Estimate, sign: int, least_effect: float) -> tuple[float, float]:
    """That the effect lies beyond the least and beats the remaining arm; and that it beats the other feature too."""
    if not (one.enough and one.effect and one.check):
        return 1.0, 1.0
    p_value = max(one.effect.p_value(sign, least_effect * one.scale), one.check.p_value(sign))
    return p_value, max(p_value, one.other.p_value(sign) if one.other else 1.0)


def _verdict(sign: int, one: Estimate, test: CausalTest, error_rate: float) -> tuple[Verdict, str | None]:
    if not one.enough:
        return "inconclusive", f"not enough evidence: {_shortfall(one)}"
    assert one.effect and one.check and test.mode and test.least_effect is not None
    assert test.p_value is not None and test.effect_low is not None and test.effect_high is not None
    if test.p_value < error_rate:
        return "pass", None
    low, high = sorted(sign * end / one.scale for end in (test.effect_low, test.effect_high))
    if high < 0 and sign * one.effect.mean / one.scale < -test.least_effect:
        return "fail", "the effect is against the weight's sign"
    with_one_firing_lost = replace(one.effect, error=one.scale / one.fired).interval(error_rate)
    most = max(high, *(sign * end / one.scale for end in with_one_firing_lost))
    if sign * one.effect.mean / one.scale <= test.least_effect and most < max(RULED_OUT, test.least_effect):
        if one.source_left > 0.5:
            return "inconclusive", f"the patch left {one.source_left:.0%} of the source"
        bound = math.ceil(100 * most)
        return "fail", f"any effect is under {bound}% of the target's activation"
    if low > test.least_effect and test.mode != "steer" and one.check.p_value(sign) >= error_rate:
        return "inconclusive", "the effect is not clearly above that of a control edit"
    if low > 0:
        return "inconclusive", f"the effect is not clearly above the least that counts, {100 * test.least_effect:g}%"
    return "inconclusive", "the interval is too wide"


def _shortfall(one: Estimate) -> str:
    if one.documents < LEAST_DOCUMENTS:
        return f"too few contexts: {one.documents}, where {LEAST_DOCUMENTS} documents are needed"
    if not one.fired:
        return "the target never fired"
    return f"the target fired in only {one.fired} of {one.documents} documents"


def bonferroni(p_values: np.ndarray) -> np.ndarray:
    return np.minimum(1, p_values * len(p_values))
