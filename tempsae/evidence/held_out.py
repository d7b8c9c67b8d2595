"""All that a run's held-out codes say about some edges, as rows of evidence. It needs no model."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse

from tempsae.base import progress
from tempsae.evidence import support
from tempsae.evidence.counts import counts, lift_intervals
from tempsae.evidence.token_control import token_controls
from tempsae.graph.keys import Link
from tempsae.graph.matching import correlations
from tempsae.graph.occurrences import tally
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.runs.tables import Values

_ENTRIES = 16_000_000  # of codes, from which correlations are enough


def count_rows(run: Run, links: Sequence[Link]) -> list[Values]:
    """The first evidence, which every selected edge has: its features' overlap, its support and its lift."""
    rows = [{"overlap": overlap} for overlap in run.overlaps(links)]
    if run.dense or not links:
        return rows
    return _merged(rows, counts(tally(run.held_out_codes, links), run.site is not None))


def add_counts(graph: Graph, links: Sequence[Link], by_weight: bool = False) -> None:
    """`by_weight` is whether they were just ranked by their weights, which takes no account of repeats."""
    rows = graph.fill("counts", links, {}, partial(count_rows, graph.run))
    delayed = [row.get("repeated_share") or 0 for link, row in zip(links, rows, strict=True) if link.lag]
    if 2 * (count := sum(share > 0.5 for share in delayed)) > len(delayed):
        remedy = "To judge them, train on text with fewer duplicates."
        if by_weight:
            remedy = "`aggregate --rank general` looks past those."
        progress.warn(
            f"This selection is mostly repeats: {count} of its {len(delayed)} delayed edges occur mainly in passages "
            f"that were seen before, such as boilerplate. {remedy}"
        )


def add_tests(graph: Graph, links: Sequence[Link]) -> None:
    def passes(row: Values) -> bool:
        return row["supported"]

    # Rows from before a run was given its groups lack the counts in each.
    settings = {"given_groups": True} if graph.run.groups and not graph.run.manifest.groups else {}
    graph.fill_together("held-out", links, settings, partial(held_out_rows, graph.run, links), passes)


def held_out_rows(run: Run, links: Sequence[Link]) -> list[Values]:
    """The tests, each corrected over all of these links."""
    held_out, has_tokens = run.held_out_codes, run.site is not None
    parts = [list(token_controls(links, held_out))] if has_tokens else []
    if run.dense:
        parts.append([support.DENSE] * len(links))
    elif links:
        found = tally(held_out, links, held_out.documents())
        parts += [lift_intervals(found), list(support.support(links, found, run.overlaps(links), has_tokens))]
        if run.groups:
            parts.append(support.by_group(links, held_out, run.groups))
    return _merged(*parts)


def correlation_rows(run: Run, links: Sequence[Link]) -> list[Values]:
    """For edges of M: the plain correlation of the two features, and the target's rank by that among all others."""
    chunks: list[sparse.csr_array] = []
    for codes in run.held_out_codes:
        if sum(chunk.nnz for chunk in chunks) < _ENTRIES:
            chunks.append(codes.z[np.flatnonzero(codes.mask)])
    z, rows = sparse.vstack(chunks, format="csr"), []
    of_sources = (row for block in correlations(z[:, [link.source for link in links]], z) for row in block)
    for link, row in zip(links, of_sources, strict=True):
        ahead = link.sign * np.delete(row, [link.source, link.target]) >= link.sign * row[link.target]
        rows.append({"correlation": float(row[link.target]), "correlation_rank": 1 + int(ahead.sum())})
    return rows


def _merged(*parts: Sequence[Values]) -> list[Values]:
    return [{name: value for part in row for name, value in part.items()} for row in zip(*parts, strict=True)]
