"""The `aggregate` command, and the selection of edges that later commands take from it."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from tempsae import progress
from tempsae.artifacts import capacity, files, folders
from tempsae.errors import InputError
from tempsae.evidence.counts import tally
from tempsae.graph import ranking
from tempsae.model.relations import Edges
from tempsae.results import AggregateResult, Edge
from tempsae.runs import saved
from tempsae.runs.folder import Run
from tempsae.settings.reading import AggregateSettings

_AGGB = "aggB.safetensors"
FURTHER_LAGS = (2, 3, 5, 10)

_ASSUMED = "The direction of an instantaneous edge is assumed, not identified: it runs "
_FROM_RARER = _ASSUMED + "from the rarer feature to the more frequent one."
_FROM_PEAKED = _ASSUMED + "from the feature with the heavier tails to the one with the lighter."
_FROM_SPARSITY = "The direction of an instantaneous edge is identified by the sparsity of B, if the model holds."


def aggregate(settings: AggregateSettings) -> AggregateResult:
    run = Run(settings.run)
    relations = run.relations
    if settings.min_lag > relations.tau:
        raise InputError(f"--min-lag {settings.min_lag} is above this run's tau, {relations.tau}. Lower it.")
    for doubt in run.manifest.get("doubts", ()):
        progress.warn(doubt)
    delayed, instantaneous = ranking.top_edges(relations, settings)
    edges = _described(run, "delayed", delayed) + _described(run, "instantaneous", instantaneous)
    if not len(relations.edges.weight):
        progress.warn("This run has no edges. Train with more text, a lower --refit-penalty, or without --no-refit.")
    elif not edges:
        progress.warn(f"No edge joins two features that fired {settings.min_count} times. Lower --min-count.")

    pooled = ranking.pooled(relations, settings.min_lag)
    arrays = pooled._asdict()
    if settings.dense:
        capacity.need_memory(12 * relations.n**2, "Leave out --dense.")
        arrays["aggB"] = np.zeros((relations.n, relations.n), np.float32)
        arrays["aggB"][pooled.target, pooled.source] = pooled.weight
    direction = _FROM_PEAKED if run.dictionary.dense else _FROM_RARER
    result = AggregateResult(run.path, edges, _FROM_SPARSITY if run.manifest["relations"] == "square" else direction)
    with folders.locked(run.path, "aggregate", wait=True):
        files.write_arrays(run.path / _AGGB, arrays)
        return saved.save(run, "aggregate", settings, settings.essential(), result)


def _described(run: Run, kind: Literal["delayed", "instantaneous"], edges: Edges) -> list[Edge]:
    directions = run.dictionary.directions().numpy()
    described = [
        Edge(
            kind,
            source,
            target,
            lag,
            weight,
            strength,
            overlap=float(directions[source] @ directions[target]),
        )
        for source, target, lag, weight, strength in zip(
            *(column.tolist() for column in (*edges, run.relations.strength(edges))), strict=True
        )
    ]
    if not run.dictionary.dense:
        counts = tally(run.held_out_codes, described)
        for edge, support, lift in zip(described, counts.support[0], counts.lift(), strict=True):
            edge.support, edge.lift = int(support), None if np.isnan(lift) else float(lift)
    return described


def further(run: Run, selection: dict[str, Any], shown: list[Edge]) -> list[Edge]:
    """The top delayed edges at longer lags, less those `shown`. Lag 1 crowds them out of a plain ranking."""
    settings = AggregateSettings(run.path, **selection)
    found = {(edge.source, edge.target, edge.lag): edge for edge in shown}
    known = len(found)
    for lag in FURTHER_LAGS:
        if settings.min_lag < lag <= run.relations.tau:
            longer = ranking.top_edges(run.relations, replace(settings, min_lag=lag, top=min(settings.top, 50)))[0]
            for edge in _described(run, "delayed", longer):
                found.setdefault((edge.source, edge.target, edge.lag), edge)
    return sorted(list(found.values())[known:], key=lambda edge: -abs(edge.strength))


def _has_matrix(run: Run) -> bool:
    path = files.inside(run.path, _AGGB)
    return path.exists() and "aggB" in files.read_arrays(path)


def selected(run: Run, top: int | None = None) -> tuple[dict[str, Any], AggregateResult]:
    """The last selection and its first `top` edges of each kind, selecting anew if there is none or it is too short."""
    last = saved.selection_of(run)
    settings = AggregateSettings(run.path, **last or {})
    if last is None or (top or 0) > settings.top:
        settings.top = top or settings.top
        settings.dense = last is not None and _has_matrix(run)
        aggregate(settings)
    result = saved.current(run, "aggregate")
    kinds = ([edge for edge in result.edges if edge.kind == kind][:top] for kind in ("delayed", "instantaneous"))
    return settings.essential(), replace(result, edges=[edge for kind in kinds for edge in kind])
