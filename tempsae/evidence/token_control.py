"""Whether an edge says more than a table of tokens would."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import stdtrit

from tempsae.codes import CodeFiles, Codes
from tempsae.edges import Link, TokenControl
from tempsae.graph.occurrences import FEWEST_DOCUMENTS, ByFeature

ERROR_RATE = 0.05


def token_controls(edges: Sequence[Link], held_out: CodeFiles) -> Iterator[TokenControl]:
    """Does the source still predict the target among occurrences of one and the same token?

    The source, and the target's mean over the edge's lags outside repeated passages, are centred within
    each token id at the source's position. Their products are summed by document, and the
    documents' sums get a one-sided t test, with Bonferroni's correction.
    """
    if not edges:
        return
    features, local = np.unique([(edge.source, edge.target) for edge in edges], return_inverse=True)
    columns = ByFeature(codes := Codes.joined(list(held_out.only(features))))
    place = np.arange(len(codes))
    document = np.unique(codes.document, return_inverse=True)[1]
    count_of_documents = document.max() + 1
    for edge, (source, target) in zip(edges, local.reshape(-1, 2), strict=True):
        first, last = place + edge.lag_low, place + np.minimum(edge.lag_high, codes.remaining) + 1
        usable, total = (
            np.pad(np.cumsum(one * codes.fresh, dtype=float), (1, 0)) for one in (1, columns.dense(target))
        )
        rows = np.flatnonzero(codes.mask & (first < last))
        rows = rows[usable[last[rows]] > usable[first[rows]]]
        later = (total[last[rows]] - total[first[rows]]) / (usable[last[rows]] - usable[first[rows]])
        token = codes.tokens[rows]
        count = np.maximum(np.bincount(token), 1)
        x, y = (value - (np.bincount(token, value) / count)[token] for value in (columns.dense(source)[rows], later))
        by_document = np.bincount(document[rows], x * y, count_of_documents)
        scale = np.sqrt((x @ x) * (y @ y))
        beyond = None
        if count_of_documents >= FEWEST_DOCUMENTS:
            needed = -stdtrit(count_of_documents - 1, ERROR_RATE / len(edges))
            error = by_document.std(ddof=1) / count_of_documents**0.5
            beyond = bool(np.sign(edge.weight) * by_document.mean() > needed * error)
        yield TokenControl(float(by_document.sum() / scale) if scale > 0 else None, beyond)
