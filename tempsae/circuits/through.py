"""What an edge alone does to the next token, on held-out text.

1. Draw firings of the target that have the source within the edge's lags.
2. At each, remove the source, and read the target.
3. Give the target that value in the clean model, change nothing else, and read the next token.

The figure is the KL at those firings, summed over all the unrepeated text and divided by its tokens. A firing is drawn
with a chance that follows the square of the change that is expected there, and counts for 1 over that chance. So every
draw adds about as much, and none is faint and heavily weighted. The draws are evenly spaced through the text.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import stdtrit

from tempsae.causal.mechanism import LEAST_GAIN, MOST_TOKENS, moved
from tempsae.causal.verdicts import LEAST_DOCUMENTS
from tempsae.circuits.ablation import Ablation, to_usual
from tempsae.circuits.drawing import evenly, inclusion_chances
from tempsae.editing.changes import SetFeature
from tempsae.editing.engine import Arm
from tempsae.editing.readings import Activation, NextToken
from tempsae.graph.keys import Link
from tempsae.sequences.codes import Codes

_KEPT = 30  # of the tokens that an edge raises, by which its family is found
_NAMED = 0.1  # of the top token's gain, which another needs to be named beside it
_FLOOR = 0.25  # of a strong firing, which a source is taken to have at least, wherever it fires


@dataclass
class Through:
    kl: float | None = None  # None if too few documents have the edge
    kl_low: float | None = None
    kl_high: float | None = None
    raised: list[tuple[int, float]] = field(default_factory=list)  # token ids, each with its gain of probability

    @property
    def predicts(self) -> list[int]:
        return [token for token, gain in self.raised[:MOST_TOKENS] if gain >= _NAMED * self.raised[0][1]]


class _Draw(NamedTuple):
    edge: int
    document: int
    weight: float  # 1 over its chance, and over the text's tokens
    removal: Arm  # of the source, which reads the target


def through_targets(test: Ablation, links: Sequence[Link]) -> list[Through]:
    text = Codes.joined(list(test.run.held_out_codes.only(np.unique([link.key[:2] for link in links]))))
    columns = dict(zip(np.unique([link.key[:2] for link in links]).tolist(), text.z.T.tocsr(), strict=True))
    draws = [draw for edge, link in enumerate(links) for draw in _draws(test, text, columns, edge, link)]

    arms = []
    for draw, (_, edited) in zip(
        draws, test.engine.values([one.removal for one in draws], "Removing the sources"), strict=True
    ):
        (block, target), at = test.end(links[draw.edge].target), draw.removal.readings[0].positions
        arms.append(Arm(draw.removal.sequence, [SetFeature(block, target, at, edited)], [NextToken(at)]))
    by_document: list[Counter[int]] = [Counter() for _ in links]
    gains: list[Counter[int]] = [Counter() for _ in links]
    for batch in test.engine.batches(arms, "Following the targets to the next token"):
        for index, (effect,) in batch.items():
            (kl, raised), draw = moved(effect), draws[index]
            by_document[draw.edge].update({draw.document: float(draw.weight * max(kl, 0.0))})
            if max(raised.values()) >= LEAST_GAIN:
                gains[draw.edge].update({token: draw.weight * gain for token, gain in raised.items()})
    return [
        _summary(list(own.values()), test.run.manifest.quality.documents, gain)
        for own, gain in zip(by_document, gains, strict=True)
    ]


def _draws(test: Ablation, text: Codes, columns: dict[int, sparse.csr_array], edge: int, link: Link) -> list[_Draw]:
    (block, source), (later, target) = test.end(link.source), test.end(link.target)
    z_source, z_target = (columns[node].toarray().ravel() for node in (link.source, link.target))
    rows = np.flatnonzero((z_target > 0) & text.fresh)
    lags = np.arange(link.lag_low, link.lag_high + 1)
    earlier = z_source.take(rows[:, None] - lags, mode="clip") * (lags <= text.position[rows, None])
    strongest = np.minimum(earlier.max(1) / test.run.circuit.strength[link.source], 1)
    sizes = (z_target[rows] * np.maximum(strongest, _FLOOR)) ** 2 * (strongest > 0)
    chances = inclusion_chances(sizes, test.samples)

    draws, tokens = [], int(text.fresh.sum())
    for one in evenly(chances, np.random.default_rng([test.seed, *link.key]).random()):
        row = rows[one]
        at = text.position[row : row + 1]
        edit = to_usual(block, source, at - lags[earlier[one] > 0])
        sequence = text.tokens[row - at[0] : row + 1 + text.remaining[row]]
        removal = Arm(sequence, edit, [Activation(later, target, at)])
        draws.append(_Draw(edge, int(text.document[row]), 1 / chances[one] / tokens, removal))
    return draws


def _summary(drawn: list[float], documents: int, gains: Counter[int]) -> Through:
    """From what each document with a draw adds. A few often hold much of it, so the 95% interval is on a log scale."""
    if len(drawn) < LEAST_DOCUMENTS:
        return Through()
    if not (total := sum(drawn)):
        return Through(0.0, 0.0, 0.0)
    error = np.pad(drawn, (0, documents - len(drawn))).std(ddof=1) * documents**0.5
    factor = float(np.exp(-stdtrit(len(drawn) - 1, 0.025) * error / total))
    raised = [(token, float(gain)) for token, gain in gains.most_common(_KEPT) if gain > 0]
    return Through(total, total / factor, total * factor, raised)
