"""A feature's edges in the whole run."""

import numpy as np

from tempsae.edges import Link
from tempsae.graph import ranking
from tempsae.model.relations import Relations


def neighbours(relations: Relations, feature: int, count: int) -> list[Link]:
    """Up to `count` each of its delayed edges out, its delayed edges in, and its edges of M.

    A pair stands at the lag of its largest weight, and is ranked by its strength summed over the lags, so that a
    relation spread over many is not lost.
    """
    source, target, lag, _ = relations.edges
    out, into = source == feature, target == feature
    links = []
    for chosen in (out & ~into & (lag > 0), into & ~out & (lag > 0), (out | into) & (lag == 0)):
        edges = relations.edges.take(chosen)
        pair = np.unique(edges.target * relations.n + edges.source, return_inverse=True)[1]
        order = np.argsort(-np.abs(np.bincount(pair, relations.strength(edges))), kind="stable")
        links += ranking.links(relations, ranking.largest(edges, relations.n).take(order[:count]))
    return links
