"""How the model carries an edge, and to what end: its heads, its effect on the prediction, and a passage to show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tempsae.causal.method import Method
from tempsae.causal.trials import LEAD_IN
from tempsae.causal.verdicts import CLEAN, EDITED, Estimate
from tempsae.editing.engine import Arm, Effect, Engine
from tempsae.editing.heads import Case, Heads
from tempsae.editing.readings import NextToken
from tempsae.graph.edge import Edited, Example
from tempsae.lm.vocabulary import Vocabulary

CASES = 6  # trials of an edge, for its prediction
_FOR_HEADS = 4  # of those
LEAST_CHANGE = 0.05  # of the target, without which a trial has no effect to share out among heads
MOST_TOKENS = 5
LEAST_GAIN = 1e-3  # of probability, without which no token is said to be raised
_CANDIDATES = 400  # tokens whose probability a trial changes most

Shown = tuple[Case, np.ndarray]  # a trial, and the positions that lie within the edge's lags


class Prediction(NamedTuple):
    kl: float | None  # in nats, from the clean prediction to the one without the source, at a token on average
    tokens: list[int]  # the ids whose probability the source raises most


def with_mechanisms(
    method: Method, estimates: Sequence[Estimate], shown: Sequence[Sequence[Shown]], heads: Heads, slopes: Tensor
) -> list[Estimate]:
    """`shown` and `slopes` have an entry for each edge. There is no prediction unless the whole model is loaded."""
    carrying = heads.carrying([case for own in shown for case, _ in own[:_FOR_HEADS]], slopes)
    found = [Prediction(None, [])] * len(shown)
    if method.model.is_whole:
        found = predictions(method.engine, [own[:CASES] for own in shown])
    return [
        replace(
            estimate,
            heads=own,
            why_no_heads=heads.why_not,
            prediction_kl=prediction.kl,
            predicts=list(map(method.vocabulary.spelled, prediction.tokens)),
        )
        for estimate, own, prediction in zip(estimates, carrying, found, strict=True)
    ]


def predictions(engine: Engine, shown: Sequence[Sequence[Shown]]) -> list[Prediction]:
    """For each edge, along every path from its source."""
    arms = [Arm(case.sequence, case.edit, [NextToken(reach)]) for own in shown for case, reach in own]
    edges = [edge for edge, own in enumerate(shown) for _ in own]
    divergences: list[list[float]] = [[] for _ in shown]
    gains: list[Counter[int]] = [Counter() for _ in shown]
    for batch in engine.batches(arms, "Reading the predictions"):
        for index, (effect,) in batch.items():
            kl, raised = moved(effect)
            divergences[edges[index]].append(kl)
            gains[edges[index]].update(raised)
    return list(map(_summary, divergences, gains))


def moved(prediction: Effect) -> tuple[float, dict[int, float]]:
    """The KL from the clean prediction to the edited one, and the probability that the edit takes from each token.

    Both are means over the positions.
    """
    clean, edited = prediction
    gain = (clean.exp() - edited.exp()).mean(0)
    ids = gain.abs().topk(min(_CANDIDATES, len(gain))).indices
    return float((clean.exp() * (clean - edited)).sum(-1).mean()), dict(
        zip(ids.tolist(), gain[ids].tolist(), strict=True)
    )


def _summary(divergences: list[float], gains: Counter[int]) -> Prediction:
    if not divergences:
        return Prediction(None, [])
    raised = [token for token, gain in gains.most_common(MOST_TOKENS) if gain >= LEAST_GAIN * len(divergences)]
    return Prediction(max(0.0, float(np.mean(divergences))), raised)


def before_and_after(
    vocabulary: Vocabulary, tokens: np.ndarray, marked: list[int], source: np.ndarray, target: np.ndarray
) -> Edited:
    """One trial as text. `marked` are the two features' positions, and the other arrays have an entry for each arm."""

    def example(arm: int) -> Example:
        ids = tokens[arm].tolist()
        text, (source_span, target_span) = vocabulary.passage(ids, marked, LEAD_IN, len(ids))
        return Example(text, source_span, target_span, float(source[arm]), float(target[arm]), False)

    return Edited(example(CLEAN), example(EDITED))
