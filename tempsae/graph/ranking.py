"""Max-pooling the lags into aggB, and the paper's ranking: by the size of one entry."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tempsae.graph.keys import Key, Link
from tempsae.graph.options import SelectionOptions
from tempsae.model.relations import Entries, Relations
from tempsae.settings.common import TOP


def largest(edges: Entries, n: int) -> Entries:
    """For each source and target, the entry of largest magnitude, with its sign and its lag."""
    edges = edges.take(np.lexsort((edges.lag, -np.abs(edges.weight))))
    return edges.take(np.unique(edges.target * n + edges.source, return_index=True)[1])


def pooled(entries: Entries, n: int, min_lag: int) -> Entries:
    """aggB, over lags of `min_lag` and more."""
    return largest(entries.take(entries.lag >= min_lag), n)


def instantaneous(relations: Relations) -> Entries:
    return relations.edges.take(relations.edges.lag == 0)


def eligible(relations: Relations, edges: Entries, options: SelectionOptions) -> Entries:
    common = relations.count >= options.min_count
    allowed = common[edges.source] & common[edges.target] & (options.self_edges | (edges.source != edges.target))
    for ends, wanted in ((edges.source, options.source), (edges.target, options.target)):
        allowed &= np.isin(ends, wanted) if wanted else True
    return edges.take(allowed)


def top_edges(relations: Relations, options: SelectionOptions) -> tuple[Entries, Entries]:
    """The top edges of aggB and of M, each strongest first."""

    def top(edges: Entries) -> Entries:
        edges = eligible(relations, edges, options)
        size = np.abs(edges.weight if options.rank == "raw" else relations.strength(edges))
        return edges.take(np.argsort(-size, kind="stable")[: options.top])

    return top(pooled(relations.edges, relations.n, options.min_lag)), top(instantaneous(relations))


def weakest_of_top(relations: Relations, options: SelectionOptions) -> float | None:
    """The strength of the 100th delayed edge."""
    delayed, _ = top_edges(relations, replace(options, top=TOP, source=(), target=(), edge=()))
    return float(np.abs(relations.strength(delayed)).min()) if len(delayed.lag) else None


def links(
    relations: Relations, edges: Entries, low: np.ndarray | None = None, high: np.ndarray | None = None
) -> list[Link]:
    """One for each entry, covering the lags `low` to `high`, or just its own."""
    lags = (edges.lag if bound is None else bound for bound in (low, high))
    rows = zip(*(column.tolist() for column in (*edges, relations.strength(edges), *lags)), strict=True)
    return [Link("delayed" if row[2] else "instantaneous", *row[:5], lag_low=row[5], lag_high=row[6]) for row in rows]


def by_lag(relations: Relations, keys: Sequence[Key]) -> np.ndarray:
    """[keys, tau + 1] each pair's weights, with M first."""
    return relations.edges.by_lag(keys, relations.n, relations.tau)


def total_weights(relations: Relations, keys: Sequence[Key]) -> np.ndarray:
    """Each edge's weights, summed over its lags."""
    return _within_lags(relations, keys).sum(1)


def _within_lags(relations: Relations, keys: Sequence[Key]) -> np.ndarray:
    _, _, low, high = np.array(keys, np.int64).reshape(-1, 4).T
    lags = np.arange(relations.tau + 1)
    return by_lag(relations, keys) * ((lags >= low[:, None]) & (lags <= high[:, None]))


def links_of(relations: Relations, keys: Sequence[Key]) -> list[Link]:
    """An edge's weight is its largest within its lags, among those that have the sign of their sum."""
    source, target, low, high = np.array(keys, np.int64).reshape(-1, 4).T
    weights = _within_lags(relations, keys)
    sign = np.where(weights.sum(1) < 0, -1, 1)
    lag = np.maximum((weights * sign[:, None]).argmax(1), low)
    return links(relations, Entries(source, target, lag, weights[np.arange(len(lag)), lag]), low, high)
