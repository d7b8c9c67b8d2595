"""Refits of altered training codes, which show how much of the ranking is noise."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tempsae.codes import CodeFiles, Codes
from tempsae.graph.ranking import top_edges
from tempsae.model.relations import Edges, Relations
from tempsae.settings.selection import SelectionOptions

Refit = Callable[[CodeFiles], Relations]


def split_half_overlap(
    training: CodeFiles, refit: Refit, selection: SelectionOptions, seed: int
) -> tuple[int | None, int | None]:
    """How many of the top edges of aggB, and of M, two disjoint halves of the documents agree on."""
    documents = np.random.default_rng(seed).permutation(training.documents())
    if len(documents) < 2:
        return None, None
    halved = replace(selection, min_count=selection.min_count // 2)
    one, other = (top_edges(refit(training.in_documents(half)), halved) for half in np.array_split(documents, 2))

    def pairs(edges: Edges) -> list[tuple[int, int]]:
        return list(zip(edges.source.tolist(), edges.target.tolist(), strict=True))

    # The direction in M is assumed from counts, so a pair agrees whichever way it runs.
    undirected = [{frozenset(pair) for pair in pairs(half[1])} for half in (one, other)]
    return len({*pairs(one[0])} & {*pairs(other[0])}), len(undirected[0] & undirected[1])


def shuffled_max_strength(training: CodeFiles, refit: Refit, selection: SelectionOptions, seed: int) -> float:
    """The strongest delayed edge once each sequence's used tokens are in random order."""

    def shuffle(codes: Codes) -> Codes:
        used = np.flatnonzero(codes.mask)
        draws = np.random.default_rng([seed, int(codes.document[0]), len(codes)]).random(len(used))
        rows = np.arange(len(codes))
        rows[used] = used[np.lexsort((draws, np.cumsum(codes.position == 0)[used]))]
        return replace(codes, z=codes.z[rows])

    relations = refit(training.changed(shuffle))
    return float(np.abs(relations.strength(top_edges(relations, selection)[0])).max(initial=0))
