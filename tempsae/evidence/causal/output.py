"""What an edge does to the model's prediction of the next token, at the tokens within its lags."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tempsae.evidence.causal.cases import Case, Edit, packed, places
from tempsae.lm.branches import Branches, Pack
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.scoring import logits_only_at

MOST_TOKENS = 5
_LEAST_GAIN = 1e-3  # of probability
_CANDIDATES = 200  # tokens that each case raises most, and as many that it lowers most


class Prediction(NamedTuple):
    kl: float | None  # in nats, from the clean prediction to the one without the source, at a token on average
    tokens: list[int]  # the ids whose probability the source raises most


def predictions(
    model: LanguageModel, branches: Branches, cases: Sequence[Case], edit: Edit, edges: int
) -> list[Prediction]:
    divergences: list[list[float]] = [[] for _ in range(edges)]
    gains: dict[int, Counter[int]] = defaultdict(Counter)
    for pack, own in packed(branches, cases, 1, "Reading the predictions"):
        logits = _logits(model, branches, pack, own, edit)
        for case, both in zip(own, logits.split([len(case.reach) for case in own], dim=1), strict=True):
            clean, edited = both.float().log_softmax(-1)
            divergences[case.edge].append(float((clean.exp() * (clean - edited)).sum(-1).mean()))
            gain = (clean.exp() - edited.exp()).mean(0)
            ids = gain.abs().topk(min(2 * _CANDIDATES, len(gain))).indices
            gains[case.edge].update(dict(zip(ids.tolist(), gain[ids].tolist(), strict=True)))
    return [_summary(own, gains[edge]) for edge, own in enumerate(divergences)]


def _summary(divergences: list[float], gains: Counter[int]) -> Prediction:
    if not divergences:
        return Prediction(None, [])
    raised = [token for token, gain in gains.most_common(MOST_TOKENS) if gain >= _LEAST_GAIN * len(divergences)]
    return Prediction(max(0.0, float(np.mean(divergences))), raised)


def _logits(model: LanguageModel, branches: Branches, pack: Pack, cases: list[Case], edit: Edit) -> Tensor:
    """[clean or edited, the cases' tokens, vocabulary]. No other token reaches the output matrix."""
    wanted = np.stack([places(pack, arm, [case.reach for case in cases])[0] for arm in (0, 1)])
    edits = edit([case.trial for case in cases], pack.origins[:, 1])
    with logits_only_at(model, wanted):
        return branches.run(pack, [], edits, logits="all", wanted=wanted).logits
