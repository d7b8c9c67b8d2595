"""Max-pooling the lags into aggB, and the paper's ranking: by the size of one entry."""

import numpy as np

from tempsae.edges import Link
from tempsae.model.relations import Edges, Relations
from tempsae.settings.selection import SelectionOptions


def largest(edges: Edges, n: int) -> Edges:
    """For each source and target, the entry of largest magnitude, with its sign and its lag."""
    edges = edges.take(np.lexsort((edges.lag, -np.abs(edges.weight))))
    return edges.take(np.unique(edges.target * n + edges.source, return_index=True)[1])


def pooled(relations: Relations, min_lag: int) -> Edges:
    """aggB, over lags of `min_lag` and more."""
    return largest(relations.edges.take(relations.edges.lag >= min_lag), relations.n)


def instantaneous(relations: Relations) -> Edges:
    return relations.edges.take(relations.edges.lag == 0)


def eligible(relations: Relations, edges: Edges, options: SelectionOptions) -> Edges:
    common = relations.count >= options.min_count
    allowed = common[edges.source] & common[edges.target] & (options.self_edges | (edges.source != edges.target))
    for ends, wanted in ((edges.source, options.source), (edges.target, options.target)):
        allowed &= np.isin(ends, wanted) if wanted else True
    return edges.take(allowed)


def top_edges(relations: Relations, options: SelectionOptions) -> tuple[Edges, Edges]:
    """The top edges of aggB and of M, each strongest first."""

    def top(edges: Edges) -> Edges:
        edges = eligible(relations, edges, options)
        size = np.abs(edges.weight if options.rank == "raw" else relations.strength(edges))
        return edges.take(np.argsort(-size, kind="stable")[: options.top])

    return top(pooled(relations, options.min_lag)), top(instantaneous(relations))


def links(
    relations: Relations, edges: Edges, low: np.ndarray | None = None, high: np.ndarray | None = None
) -> list[Link]:
    """One for each entry, covering the lags `low` to `high`, or just its own."""
    lags = (edges.lag if bound is None else bound for bound in (low, high))
    rows = zip(*(column.tolist() for column in (*edges, relations.strength(edges), *lags)), strict=True)
    return [Link("delayed" if row[2] else "instantaneous", *row[:5], lag_low=row[5], lag_high=row[6]) for row in rows]
