"""Which edges recur in other runs, and what those runs' own evidence says of their counterparts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tempsae.base import progress
from tempsae.evidence.held_out import count_rows, held_out_rows
from tempsae.evidence.shared_text import shared_codes
from tempsae.graph import matching
from tempsae.graph.edge import Counterpart, Recurrence
from tempsae.graph.keys import Key, Link
from tempsae.graph.matching import SAME_EDGE, SAME_FEATURE, Matches, Strengths
from tempsae.runs import compared
from tempsae.runs.folder import Run, warn_of_equal_weights
from tempsae.runs.graph import Graph
from tempsae.runs.tables import Values

_DECOYS = 100  # other edges' targets, that each source is tried with
_EVIDENCE = ("key", "lift", "supported", "context_share", "verdict")


def add_recurrence(graph: Graph, links: Sequence[Link], others: Sequence[Run], selection: str) -> list[Recurrence]:
    """Save each edge's counterparts and the totals of the `selection`, and return those. The others are only read."""
    warn_of_equal_weights([graph.run, *others])
    columns: list[list[Counterpart]] = []
    totals = []
    for other, name in zip(others, short_names([other.path for other in others]), strict=True):
        progress.step("Comparing", len(columns), len(others))
        found, matched = counterparts(graph.run, links, other, name) if links else ([], 0.0)
        if links and not (matched or other.site):  # only their lengths show that two arrays are of one text
            progress.warn(f"No feature has a counterpart in {other.path}. Are both arrays of the same sequences?")
        columns.append(found)
        totals.append(_totals(str(other.path), matched, links, found))
    progress.step("Comparing", len(others), len(others))

    for other in others:
        other.require_unchanged()
    rows = [
        {"recurs": sum(one.recurs for one in row), "compared_runs": len(others), "counterparts": row}
        for row in zip(*columns, strict=True)
    ]
    made_with = compared.places(graph.run, others)
    graph.table("recurrence").add(made_with, dict(zip(graph.keys(links), rows, strict=True)), overwrite=True)
    graph.table("figures", "work").add(made_with, {f"{selection} against": {"against": totals}}, overwrite=True)
    return totals


def short_names(paths: Sequence[Path]) -> list[str]:
    """As little of the end of each path as tells them apart, since reports and exports are shared."""
    parts = [path.resolve().parts for path in paths]
    depth = 1
    while len({one[-depth:] for one in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(one[-depth:]) for one in parts]


def counterparts(run: Run, links: Sequence[Link], other: Run, name: str) -> tuple[list[Counterpart], float]:
    """Each link's, and the share of their features that have one."""
    nodes, ends = np.unique([(link.source, link.target) for link in links], return_inverse=True)
    sources, targets = ends.reshape(-1, 2).T
    shared = shared_codes(run, other, nodes)
    matches = matching.match(shared.own, shared.other, signed=run.dense or other.dense)
    own = Strengths(run.weights.strengths(), len(run.nodes), nodes)
    theirs = Strengths(other.weights.strengths(), len(other.nodes), matches.node)
    graph, kinds = Graph(other), np.array([link.kind for link in links])

    found, keys = [], []
    for link, source, target in zip(links, sources, targets, strict=True):
        strength = own.out_of(link.source, link.lag_low, link.lag_high)[link.target]
        moved = matching.stretched(link, shared.stretch)
        decoys = np.setdiff1d(targets[kinds == link.kind][:_DECOYS], [source, target])
        pair = matches.take(source), matches.take(target)
        kept = matching.kept(moved, strength, pair[0], matches.take(np.append(target, decoys)), theirs)

        absent = _why_absent(moved, *pair, other.weights.tau)
        share = float(kept.share[0]) if strength and not absent else None
        reason = absent or _why_too_weak(share)
        chance = float(np.mean(kept.share[1:] >= SAME_EDGE)) if len(decoys) else 0.0
        places = (0, 0) if absent else (kept.source[0], kept.target[0])
        described = _end(graph, "source", pair[0], places[0]) | _end(graph, "target", pair[1], places[1])
        found.append(Counterpart(name, reason is None, reason, share, chance, **described))
        keys.append(None if absent else _key(other, pair[0].node[places[0]], pair[1].node[places[1]], moved))

    evidence = _evidence(graph, [key for key in dict.fromkeys(keys) if key])
    found = [replace(one, **evidence[key]) if key else one for one, key in zip(found, keys, strict=True)]
    return found, float(np.mean(np.abs(matches.correlation[:, 0]) >= SAME_FEATURE))


def _why_absent(link: Link, source: Matches, target: Matches, tau: int) -> str | None:
    sources, targets = (set(end.node[end.loading != 0].tolist()) for end in (source, target))
    if not (sources and targets):
        return f"its {'target' if sources else 'source'} has no counterpart"
    if link.source != link.target and len(sources | targets) == 1:
        return "its two features are one there"
    return "that run has no such lags" if link.lag_low > tau else None


def _why_too_weak(share: float | None) -> str | None:
    if share is None:
        return "it has no weight to compare"
    if share > 0:
        return None if share >= SAME_EDGE else "it is under half as strong there"
    return "its sign is reversed there" if share else "it has no weight there"


def _end(graph: Graph, end: str, matches: Matches, place: int) -> Values:
    """The fields of a `Counterpart` for its source or its target."""
    node, fields = int(matches.node[place]), {f"{end}_correlation": float(matches.correlation[place])}
    if not matches.loading[place]:
        return fields
    layer, feature = graph.nodes.place(node)
    return fields | {end: feature, f"{end}_layer": layer, f"{end}_label": graph.label(node)}


def _key(other: Run, source: int, target: int, link: Link) -> Key | None:
    """The pair as the other run would have it. A circuit has no edge within a block, or back to an earlier one."""
    if not link.lag_high and not other.weights.comes_first(source, target):
        source, target = target, source
    (first, _), (second, _) = other.nodes.place(source), other.nodes.place(target)
    if first is not None and second is not None and first >= second:
        return None
    return Key(int(source), int(target), link.lag_low, min(link.lag_high, other.weights.tau))


def _evidence(graph: Graph, keys: list[Key]) -> dict[Key, Values]:
    """From that run's own held-out text, and whatever causal tests it has saved."""
    if not keys:
        return {}
    links = graph.run.weights.links(keys)
    rows = zip(count_rows(graph.run, links), held_out_rows(graph.run, links), strict=True)
    edges = graph.edges(links, [counts | tests for counts, tests in rows])
    return {key: {name: getattr(edge, name) for name in _EVIDENCE} for key, edge in zip(keys, edges, strict=True)}


def _totals(run: str, matched: float, links: Sequence[Link], found: list[Counterpart]) -> Recurrence:
    totals: Values = {}
    for kind in ("delayed", "instantaneous"):
        own = [one for link, one in zip(links, found, strict=True) if link.kind == kind]
        totals[kind] = sum(one.recurs for one in own)
        totals[f"{kind}_by_chance"] = sum(one.chance for one in own)
        totals[f"{kind}_supported"] = sum(bool(one.supported) for one in own)
    return Recurrence(run, matched, **totals)
