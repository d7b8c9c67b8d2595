"""Reading the relations for display: a pair's weight at every lag, and each feature's strongest edges."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tempsae.edges import Link
from tempsae.graph import ranking
from tempsae.model.relations import Relations

Neighbour = tuple[int, int, int, float]  # source, target, lag, strength


def by_lag(relations: Relations, links: Sequence[Link]) -> np.ndarray:
    """[links, tau + 1], with M first."""
    wanted = np.array([link.source * relations.n + link.target for link in links], np.int64)
    pairs, rows = np.unique(wanted, return_inverse=True)
    stored = relations.edges.source * relations.n + relations.edges.target
    shown = np.isin(stored, pairs)
    weights = np.zeros((len(pairs), relations.tau + 1))
    weights[np.searchsorted(pairs, stored[shown]), relations.edges.lag[shown]] = relations.edges.weight[shown]
    return weights[rows]


def neighbours(relations: Relations, most: int, min_count: int) -> dict[int, list[Neighbour]]:
    """Each feature's `most` strongest edges of each kind and direction, with features that fired `min_count` times."""
    found: dict[int, list[Neighbour]] = defaultdict(list)
    for edges in (ranking.pooled(relations, 1), ranking.instantaneous(relations)):
        for own, other in ((0, 1), (1, 0)):
            near = edges.take((relations.count[edges[other]] >= min_count) & (edges.source != edges.target))
            near = near.take(np.lexsort((-np.abs(relations.strength(near)), near[own])))
            near = near.take(np.arange(len(near.lag)) - np.searchsorted(near[own], near[own]) < most)
            for link in zip(
                *(column.tolist() for column in (*near[:3], relations.strength(near).round(4))), strict=True
            ):
                found[link[own]].append(link)
    return found
