"""Edges that are one mechanism: the same head, over like lags, to a like effect on the prediction.

Two effects are alike if they raise the same tokens, or if each raises the very tokens that its own source fires on.
That joins the edges of a head that copies, whichever word it copies, and needs no list of words.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tempsae.graph.edge import Edge
from tempsae.sequences.codes import CodeFiles

_ALIKE = 0.5  # the overlap of two ranges of lags, and a head's share over the top head's
_SAME_WORDS = 0.7  # the cosine of two effects
_ECHO = 0.5  # of what an edge raises, that must go to its source's own tokens


@dataclass
class Mechanism:
    edge: Edge
    raised: dict[int, float]  # the gain of each token's probability, through the target
    echo: float = 0.0  # the share of that gain which goes to tokens that its source fires on

    @property
    def heads(self) -> list[tuple[int, int]]:
        """Those that carry much of it, the top one first."""
        heads = self.edge.heads or []
        return [(head.layer, head.head) for head in heads if head.share >= _ALIKE * heads[0].share]

    def is_like(self, other: "Mechanism") -> bool:
        one, two = self.edge, other.edge
        if "fail" in (one.verdict, two.verdict) or (one.weight < 0) != (two.weight < 0):
            return False
        if (one.lag or two.lag) and not (
            set(self.heads[:1]) & set(other.heads) or set(other.heads[:1]) & set(self.heads)
        ):
            return False
        shared_lags = 1 + min(one.lag_high, two.lag_high) - max(one.lag_low, two.lag_low)
        if shared_lags < _ALIKE * (1 + min(one.lag_high - one.lag_low, two.lag_high - two.lag_low)):
            return False
        return min(self.echo, other.echo) >= _ECHO or _cosine(self.raised, other.raised) >= _SAME_WORDS


def numbered(mechanisms: Sequence[Mechanism]) -> list[int]:
    """Each one's family, from 1 for the family of most worth. An edge joins the first whose best edge it is like."""
    worths = [one.edge.worth or 0.0 for one in mechanisms]
    families: list[list[int]] = []
    for index in np.argsort(np.negative(worths), kind="stable").tolist():
        alike = (family for family in families if mechanisms[index].is_like(mechanisms[family[0]]))
        if (family := next(alike, None)) is None:
            families.append(family := [])
        family.append(index)
    families.sort(key=lambda family: -sum(worths[index] for index in family))
    numbers = {index: number for number, family in enumerate(families, 1) for index in family}
    return [numbers[index] for index in range(len(mechanisms))]


def echoes(text: CodeFiles, sources: Sequence[int], raised: Sequence[dict[int, float]]) -> list[float]:
    """For each source and what its edge raises: the chance that it fires on a raised token, beyond that on any token.

    Only the tokens that are in the text count.
    """
    tokens, nodes = np.unique([-1, *(token for own in raised for token in own)]), np.unique(sources)
    seen, fired = np.zeros(len(tokens)), np.zeros((len(tokens), len(nodes)))
    used, firings = 0, np.zeros(len(nodes))
    for codes in text.only(nodes):
        used, firings = used + codes.mask.sum(), firings + (codes.z > 0).sum(0)
        rows = np.flatnonzero(codes.mask & np.isin(codes.tokens, tokens))
        places = np.searchsorted(tokens, codes.tokens[rows])
        np.add.at(seen, places, 1)
        np.add.at(fired, places, codes.z[rows].toarray() > 0)
    found = []
    for source, own in zip(np.searchsorted(nodes, sources), raised, strict=True):
        places = np.searchsorted(tokens, list(own)).astype(int)
        gains = np.array(list(own.values())) * (seen[places] > 0)
        chance, usual = (
            gains @ (fired[places, source] / seen[places].clip(1)) / (gains.sum() or 1),
            firings[source] / used,
        )
        found.append(float((chance - usual) / (1 - usual)) if chance > usual else 0.0)
    return found


def _cosine(one: dict[int, float], other: dict[int, float]) -> float:
    lengths = np.linalg.norm(list(one.values())) * np.linalg.norm(list(other.values()))
    return float(sum(gain * other.get(token, 0) for token, gain in one.items()) / (lengths or 1))
