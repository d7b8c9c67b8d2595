"""Ranking a circuit's edges, from its weights alone."""

from collections.abc import Hashable

import numpy as np

from tempsae.graph.keys import Nodes
from tempsae.graph.options import SelectionOptions


def best_rows(
    nodes: Nodes, keys: np.ndarray, score: np.ndarray, allowed: np.ndarray, options: SelectionOptions
) -> list[int]:
    """Of the top delayed edges, and then with a least lag of 0, of the top edges at one token.

    So that a few valuable targets do not fill the list, the general ranking gives each only its best edge from each
    block, unless sources or targets are named.
    """
    only_the_best = options.rank == "general" and not (options.source or options.target)
    chosen: list[int] = []
    for of_kind in (keys[:, 2] > 0, keys[:, 2] == 0):
        rows = np.flatnonzero(allowed & of_kind)
        best: dict[Hashable, int] = {}
        for row in rows[np.argsort(-score[rows], kind="stable")].tolist():
            source, target = keys[row, :2]
            best.setdefault((nodes.place(source)[0], target) if only_the_best else row, row)
        chosen += list(best.values())[: options.top]
    return chosen
