"""Evidence for single edges, from held-out documents and from other runs."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from tempsae.codes import CodeFiles, Codes
from tempsae.errors import InputError
from tempsae.evidence.counts import ByFeature, tally
from tempsae.graph import ranking
from tempsae.results import Edge, Recurrence
from tempsae.runs.folder import Run

ERROR_RATE = 0.05
FEWEST_DOCUMENTS = 5  # resampling fewer gives an interval that only looks narrow
SAME_FEATURE = 0.7  # the least cosine between decoder rows that match
SAME_EDGE = 0.5  # the least share of an edge's strength that counts as its recurring


def add_lift_intervals(edges: Sequence[Edge], held_out: CodeFiles, seed: int) -> None:
    counts = tally(held_out, edges, held_out.documents())
    for edge, low, high, documents in zip(edges, *counts.interval(seed), (counts.support > 0).sum(0), strict=True):
        edge.documents = int(documents)
        if edge.lift is not None and len(counts.tokens) >= FEWEST_DOCUMENTS:
            edge.lift_low, edge.lift_high = float(low), float(high)


def add_token_control(edges: Sequence[Edge], held_out: CodeFiles) -> None:
    """Does the source still predict the target among occurrences of one and the same token?

    Both features are centred within each token id at the source's position. Their products are summed by
    document, and the documents' sums get a one-sided t test, with Bonferroni's correction.
    """
    if not edges:
        return
    features, local = np.unique([(edge.source, edge.target) for edge in edges], return_inverse=True)
    columns = ByFeature(Codes.joined(list(held_out.only(features))))
    document = np.unique(columns.codes.document, return_inverse=True)[1]
    count_of_documents = document.max() + 1
    for edge, (source, target) in zip(edges, local.reshape(-1, 2), strict=True):
        rows = np.flatnonzero(columns.pairs(edge.lag))
        token = columns.codes.tokens[rows]
        count = np.maximum(np.bincount(token), 1)
        x, y = (
            value - (np.bincount(token, value) / count)[token]
            for value in (columns.dense(source)[rows], columns.dense(target)[rows + edge.lag])
        )
        by_document = np.bincount(document[rows], x * y, count_of_documents)
        scale = np.sqrt((x @ x) * (y @ y))
        edge.partial_correlation = float(by_document.sum() / scale) if scale > 0 else None
        if count_of_documents >= FEWEST_DOCUMENTS:
            needed = -stdtrit(count_of_documents - 1, ERROR_RATE / len(edges))
            error = by_document.std(ddof=1) / count_of_documents**0.5
            edge.beyond_token = bool(np.sign(edge.weight) * by_document.mean() > needed * error)


def require_comparable(run: Run, other: Run) -> None:
    alike = run.site.reads_as(other.site) if run.site else other.site is None
    if not alike or run.manifest["width"] != other.manifest["width"]:
        sides = (one.site or f"an array of width {one.manifest['width']}" for one in (run, other))
        raise InputError(
            f"{run.path} reads {next(sides)}, and {other.path} reads {next(sides)}, so their features cannot be "
            "matched. Compare runs on the same activations."
        )


def add_recurrence(edges: Sequence[Edge], run: Run, other: Run, min_lag: int) -> Recurrence:
    """An edge recurs if the other run joins its features' nearest matches, with the same sign and enough strength."""
    features = np.unique(np.array([(edge.source, edge.target) for edge in edges], dtype=int))
    cosine = (run.dictionary.directions()[features] @ other.dictionary.directions().T).numpy()
    nearest = (np.abs(cosine) if run.dictionary.dense else cosine).argmax(1)  # a dense feature's sign is arbitrary
    found = cosine[np.arange(len(features)), nearest]
    matched = (np.abs(found) if run.dictionary.dense else found) >= SAME_FEATURE
    theirs = {
        "delayed": ranking.pooled(other.relations, min_lag),
        "instantaneous": ranking.instantaneous(other.relations),
    }
    recurring = dict.fromkeys(theirs, 0)
    for edge in edges:
        ends = np.searchsorted(features, [edge.source, edge.target])
        (source, target), candidates = nearest[ends], theirs[edge.kind]
        same = (candidates.source == source) & (candidates.target == target)
        if edge.kind == "instantaneous":  # its direction is assumed, so either counts
            same |= (candidates.source == target) & (candidates.target == source)
        share = other.relations.strength(candidates.take(same)) * np.sign(found[ends].prod() * edge.strength)
        distinct = (source != target) == (edge.source != edge.target)
        recurs = bool(matched[ends].all() and distinct and (share >= SAME_EDGE * abs(edge.strength)).any())
        edge.recurs = (edge.recurs or 0) + recurs
        recurring[edge.kind] += recurs
    return Recurrence(str(other.path), float(matched.sum() / max(len(matched), 1)), **recurring)
