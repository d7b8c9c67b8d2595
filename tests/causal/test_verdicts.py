"""The statistics of the causal tests, on activations drawn at random."""

import numpy as np
import pytest
from scipy import stats

from tempsae.causal.verdicts import Contrast, estimate, judge
from tempsae.graph.keys import Link

LINK = Link("delayed", 0, 1, 1, 1.0, 1.0)


def verdict(targets, mode="patch", documents=None):
    found = estimate(mode, np.arange(len(targets)) if documents is None else documents, targets)
    return judge(mode, [LINK], [found], 0.05, 0.05)[0]


@pytest.mark.parametrize("mode", ["steer", "patch"])
@pytest.mark.parametrize(("rate", "documents"), [(1.0, 6), (0.1, 64), (0.5, 12)])
def test_with_no_effect_the_error_rate_holds(mode, rate, documents):
    """Activations are sparse and skewed, a document's five trials agree, and the control is the clean arm."""
    generator, families = np.random.default_rng(0), []
    for _ in range(150):
        shape = (5, documents, 2)
        drawn = (generator.lognormal(size=shape) * (generator.random(shape) < rate))[..., [0, 1, 0, 0]]
        found = [estimate(mode, np.arange(documents).repeat(5), one.repeat(5, axis=0)) for one in drawn]
        families.append(any(test.verdict == "pass" for test in judge(mode, [LINK] * 5, found, 0.05, 0)))
    assert np.mean(families) <= 0.05


def test_the_arithmetic_matches_scipy():
    generator = np.random.default_rng(0)
    one, other = generator.normal([[0.5], [0]], size=(2, 30))
    contrast, plain = Contrast.between(one, other), stats.ttest_rel(one, other)
    assert (contrast.p_value(1), contrast.p_value(-1)) == pytest.approx((plain.pvalue, 1))
    assert contrast.interval(0.05) == pytest.approx(tuple(plain.confidence_interval()))
    assert contrast.p_value(1, 0.1) == pytest.approx(stats.ttest_rel(one - 0.1, other).pvalue)


@pytest.mark.parametrize(
    ("arms", "firing", "expected", "reason"),
    [
        ((1, 0, 1, 1), 40, "pass", ""),
        ((1, 1, 1, 1), 40, "fail", "under 6% of the target's activation. This does not show"),
        ((1, 0.97, 1, 1), 40, "fail", "under 9%"),  # certain, and too small to matter
        ((1, 0.949, 1, 1), 40, "inconclusive", "the least that counts, 5%"),
        ((1, 0.9, 1, 1), 40, "pass", ""),
        ((1, 2, 1, 1), 40, "fail", "against the weight"),
        ((1, 0, 0, 1), 40, "inconclusive", "control"),
        ((1, 1, 1, 1), 6, "inconclusive", "too wide"),  # six equal values rule nothing out
        ((1, 0, 1, 1), 4, "inconclusive", "not enough evidence: the target fired in only 4 of 40"),
        ((1, 0, 1, 1), 0, "inconclusive", "never fired"),
    ],
)
def test_each_verdict_has_its_reason(arms, firing, expected, reason):
    test = verdict(np.outer(np.arange(40) < firing, arms).astype(float))
    assert test.verdict == expected and reason in (test.reason or "")


def test_a_pass_need_not_beat_the_other_feature():
    tests = [verdict(np.tile([2.0, 0.5, 2, other], (20, 1))) for other in (2, 0.5, np.nan)]
    assert [(test.verdict, test.effect, test.effect_share) for test in tests] == [("pass", 1.5, 0.75)] * 3
    assert [test.beats_other_feature for test in tests] == [True, False, None]


def test_tested_documents_are_those_in_the_test():
    assert verdict(np.outer(np.arange(40) < 8, (1, 0, 1, 1)).astype(float)).tested_documents == 8


def test_a_pair_with_no_weight_is_tested_both_ways():
    found = estimate("patch", np.arange(20), np.tile([1.0, 2, 1, 1], (20, 1)))
    (test,) = judge("patch", [Link("delayed", 0, 1, 1, 0.0, 0.0)], [found], 0.05, 0.05)
    assert (test.verdict, test.effect) == ("pass", -1) and test.p_value < 1e-6
