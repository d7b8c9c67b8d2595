"""Ranking a circuit's edges, from its weights and its training codes alone."""

from collections.abc import Callable, Hashable

import numpy as np

from tempsae.graph.choosing import Training
from tempsae.graph.keys import Nodes
from tempsae.graph.options import SelectionOptions
from tempsae.graph.tokens import FeatureTokens

_PURE = 0.3  # of a feature, which its top token must explain for it to count as a feature of that word


def best_rows(
    nodes: Nodes,
    keys: np.ndarray,
    score: np.ndarray,
    allowed: np.ndarray,
    options: SelectionOptions,
    training: Callable[[], Training],
) -> list[int]:
    """Of the top delayed edges, and then with a least lag of 0, of the top edges at one token.

    Under the general ranking one pair comes once: of a target's edges from one feature, or from the features of one
    word at one block, only the best is listed.
    """
    words = _words(training()) if options.rank == "general" and not (options.source or options.target) else None
    chosen: list[int] = []
    for of_kind in (keys[:, 2] > 0, keys[:, 2] == 0):
        rows = np.flatnonzero(allowed & of_kind)
        best: dict[Hashable, int] = {}
        for row in rows[np.argsort(-score[rows], kind="stable")].tolist():
            source, target = keys[row, :2]
            best.setdefault(row if words is None else (nodes.place(source)[0], words[source], target), row)
        chosen += list(best.values())[: options.top]
    return chosen


def _words(training: Training) -> list[Hashable]:
    """Each feature's word, or if it has none, its own number."""
    tokens = FeatureTokens.counted(training.codes, training.codes.n, training.piece)
    return [word if tokens.purity[node] > _PURE else node for node, word in enumerate(tokens.word)]
