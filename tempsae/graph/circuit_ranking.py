"""Ranking a circuit's edges, from its weights and its training codes. Of held-out text it knows only the amount.

The general score is sqrt(|share|) x the chance that a test can confirm the edge x a factor against repetition.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from tempsae.graph.choosing import Training
from tempsae.graph.general import varied_order
from tempsae.graph.keys import Key
from tempsae.graph.options import SelectionOptions
from tempsae.graph.tokens import FeatureTokens
from tempsae.settings.common import LEAST_EFFECT

_SHORTLIST = 3000
_DOCUMENTS = 24  # held-out ones that a target must expect to fire in, for its edges to get their full score
_EVEN_CHANCE = 3.0  # the t, as predicted from training, at which about half of the edges pass
_REPETITION = 0.8  # of its score, which an edge loses if its target only awaits the source's own token again
_PURE = 0.3  # of a feature, which its top token must explain for it to count as a feature of that word


def ranked(circuit: Any, options: SelectionOptions, training: Callable[[], Training]) -> list[int]:
    """The top delayed edges, and then with a least lag of 0, the top edges at one token."""
    source, target, low, _ = circuit.keys.T
    allowed = (low >= options.min_lag) & (circuit.count[[source, target]] >= options.min_count).all(0)
    for ends, names in ((source, options.source), (target, options.target)):
        allowed &= np.isin(ends, list(map(circuit.nodes.number, names))) if names else True
    score = np.abs(circuit.tables.edges["weight" if options.rank == "raw" else "share"])
    if is_general := options.rank == "general":
        known, n = training(), len(circuit.nodes)
        next_tokens = (replace(codes, tokens=np.roll(codes.tokens, -1)) for codes in known.whole)
        own, awaited = (FeatureTokens.counted(text, n, known.piece) for text in (known.whole, next_tokens))
        repetition = own.profile[source].multiply(awaited.profile[target]).sum(1)
        score = np.sqrt(score) * _chance(circuit) * (1 - _REPETITION * repetition)
        words = [word if own.purity[node] > _PURE else node for node, word in enumerate(own.word)]
    varies = is_general and not (options.source or options.target)

    chosen = []
    for of_kind in (low > 0, low == 0):
        rows = np.flatnonzero(allowed & of_kind)
        rows = rows[np.argsort(-score[rows], kind="stable")[: max(_SHORTLIST, 3 * options.top)]]
        links = circuit.links([Key(*key) for key in circuit.keys[rows].tolist()])
        places = varied_order(links, score[rows], words, options.top, False) if varies else range(len(links))
        chosen += [rows[place] for place in places[: options.top]]
    return chosen


def _chance(circuit: Any) -> np.ndarray:
    """For each edge, roughly the chance that a test on so much held-out text shows it beyond the least effect."""
    edges, rows = circuit.tables.edges, [circuit.targets[node][0] for node in circuit.keys[:, 1].tolist()]
    firings, spread = (np.array([row[name] for row in rows]) for name in ("firings", "spread"))
    documents = spread * circuit.documents
    t = np.abs(edges["t"]) * np.sqrt(np.minimum(documents / firings, 1))
    beyond = 1 - LEAST_EFFECT / np.abs(edges["share"]).astype(np.float64)
    return ndtr(np.maximum(t * beyond, -10) - _EVEN_CHANCE) * np.minimum(documents / _DOCUMENTS, 1) ** 2
