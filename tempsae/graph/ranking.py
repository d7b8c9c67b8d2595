"""Max-pooling the lags into aggB, and choosing the top edges."""

import numpy as np

from tempsae.edges import Link
from tempsae.model.relations import Edges, Relations
from tempsae.settings.selection import SelectionOptions


def pooled(relations: Relations, min_lag: int) -> Edges:
    """For each source and target, the entry of largest magnitude at lags of `min_lag` and more, with its sign."""
    edges = relations.edges.take(relations.edges.lag >= min_lag)
    edges = edges.take(np.lexsort((edges.lag, -np.abs(edges.weight))))
    return edges.take(np.unique(edges.target * relations.n + edges.source, return_index=True)[1])


def instantaneous(relations: Relations) -> Edges:
    return relations.edges.take(relations.edges.lag == 0)


def links(relations: Relations, edges: Edges) -> list[Link]:
    rows = zip(*(column.tolist() for column in (*edges, relations.strength(edges))), strict=True)
    return [Link("delayed" if row[2] else "instantaneous", *row) for row in rows]


def top_edges(relations: Relations, options: SelectionOptions) -> tuple[Edges, Edges]:
    """The top edges of aggB and of M, each strongest first."""

    def top(edges: Edges) -> Edges:
        common = relations.count >= options.min_count
        allowed = common[edges.source] & common[edges.target] & (options.self_edges | (edges.source != edges.target))
        edges = edges.take(allowed)
        size = np.abs(edges.weight if options.rank == "raw" else relations.strength(edges))
        return edges.take(np.argsort(-size, kind="stable")[: options.top])

    return top(pooled(relations, options.min_lag)), top(instantaneous(relations))
