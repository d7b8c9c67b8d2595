"""Which edges recur in other runs, and what those runs' own evidence says of their counterparts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tempsae.base import progress
from tempsae.evidence.held_out import count_rows, held_out_rows
from tempsae.evidence.shared_text import FEWEST_PIECES, Shared, shared_codes
from tempsae.graph import matching
from tempsae.graph.edge import Counterpart, Recurrence
from tempsae.graph.features import Pairing
from tempsae.graph.keys import Key, Link
from tempsae.graph.matching import SAME_EDGE, SAME_FEATURE, Matches, Strengths, TotalEffects
from tempsae.runs import compared
from tempsae.runs.folder import Run, warn_of_equal_weights
from tempsae.runs.graph import Graph
from tempsae.runs.tables import Values

_DECOYS = 100  # other edges' targets, that each source is tried with
_EVIDENCE = ("key", "lift", "supported", "context_share", "verdict")


def add_recurrence(graph: Graph, links: Sequence[Link], others: Sequence[Run], selection: str) -> list[Recurrence]:
    """Save each edge's counterparts, each feature's partner and the `selection`'s totals. The others are only read."""
    warn_of_equal_weights([graph.run, *others])
    columns: list[list[Counterpart]] = []
    totals, pairings = [], []
    for other, name in zip(others, short_names([other.path for other in others]), strict=True):
        progress.step("Comparing", len(columns), len(others))
        found, whole = counterparts(graph.run, links, other, name)
        if links and not (whole.figures["matched_share"] or other.site):  # only lengths show arrays to be of one text
            progress.warn(f"No feature has a counterpart in {other.path}. Are both arrays of the same sequences?")
        columns.append(found)
        pairings.append(whole.pairing)
        totals.append(Recurrence(str(other.path), **whole.figures, **_counts(links, found)))
    progress.step("Comparing", len(others), len(others))

    for other in others:
        other.require_unchanged()
    rows = dict(zip(graph.keys(links), map(_row, zip(*columns, strict=True)), strict=True))
    made_with = compared.places(graph.run, others)
    graph.table("recurrence").add(made_with, rows, overwrite=True)
    graph.table("pairings", "work").add(made_with, {"features": {"counterparts": pairings}}, overwrite=True)
    graph.table("figures", "work").add(made_with, {f"{selection} against": {"against": totals}}, overwrite=True)
    return totals


def short_names(paths: Sequence[Path]) -> list[str]:
    """As little of the end of each path as tells them apart, since reports and exports are shared."""
    parts = [path.resolve().parts for path in paths]
    depth = 1
    while len({one[-depth:] for one in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(one[-depth:]) for one in parts]


class _Whole(NamedTuple):
    pairing: Pairing
    figures: Values  # of a `Recurrence`


def counterparts(run: Run, links: Sequence[Link], other: Run, name: str) -> tuple[list[Counterpart], _Whole]:
    """Each link's, and what is found of the two dictionaries."""
    shared = shared_codes(run, other)
    whole = _paired(shared, other, name, signed=run.dense or other.dense)
    if not links:
        return [], whole._replace(figures=whole.figures | {"matched_share": 0.0})
    comparison = _Comparison(run, links, other, shared)
    found = [comparison.counterpart(link, name) for link in links]
    evidence = _evidence(comparison.graph, list(dict.fromkeys(key for _, key in found if key)))
    figures = {
        "matched_share": float(
            np.mean([abs(own.correlation[0]) >= SAME_FEATURE for own in comparison.matches.values()])
        ),
        "judged_by": "total effect" if comparison.totals else "weight",
    }
    described = [replace(one, **evidence[key]) if key else one for one, key in found]
    return described, whole._replace(figures=whole.figures | figures)


def _paired(shared: Shared, other: Run, name: str, signed: bool) -> _Whole:
    """On the text that both runs held out. Runs that were split differently may have too little of that."""
    is_held_out = bool(shared.held_out.sum() >= FEWEST_PIECES)
    rows = np.flatnonzero(shared.held_out | (not is_held_out))
    pairs = matching.one_to_one(shared.own[rows], shared.other[rows], signed)
    partners = [other.nodes.name(node) if node >= 0 else None for node in pairs.partner.tolist()]
    correlations = [None if np.isnan(one) else round(one, 4) for one in pairs.correlation.tolist()]
    figures = {"matched_correlation": pairs.mean, "matched_on": "held-out text" if is_held_out else "shared text"}
    return _Whole(Pairing(name, partners, correlations), figures)


class _Comparison:
    """Some links of one run, in one other run."""

    def __init__(self, run: Run, links: Sequence[Link], other: Run, shared: Shared) -> None:
        self._run, self._other, self._stretch, self.graph = run, other, shared.stretch, Graph(other)
        self._nodes = np.unique([(link.source, link.target) for link in links])
        self._all = matching.match(shared.own[:, self._nodes], shared.other, signed=run.dense or other.dense)
        self.matches = {node: self._all.take(row) for row, node in enumerate(self._nodes.tolist())}
        self._decoys = {
            kind: [link.target for link in links if link.kind == kind][:_DECOYS] for kind in {one.kind for one in links}
        }
        self._weights = (
            Strengths(run.weights.strengths(), len(run.nodes), self._nodes),
            Strengths(other.weights.strengths(), len(other.nodes), self._all.node),
        )
        self.totals: tuple[TotalEffects, TotalEffects] | None = None
        if (own := run.weights.response) and (theirs := other.weights.response):
            delayed = [self._in_both(link) for link in links if link.lag_high]
            here = [(link.source, link.lag_low, link.lag_high) for link, _ in delayed]
            there = [
                (source, moved.lag_low, moved.lag_high)
                for _, moved in delayed
                for source in self.matches[moved.source].node.tolist()
            ]
            self.totals = TotalEffects(own, here, self._nodes), TotalEffects(theirs, there, self._all.node)

    def _in_both(self, link: Link) -> tuple[Link, Link]:
        """The link in each run's tokens, without the lags that the other run lacks. That may leave none."""
        tau, moved = self._other.weights.tau, matching.stretched(link, self._stretch)
        if moved.lag_high <= tau:
            return link, moved
        return replace(link, lag_high=min(link.lag_high, round(tau / self._stretch))), replace(moved, lag_high=tau)

    def counterpart(self, link: Link, name: str) -> tuple[Counterpart, Key | None]:
        """Without its evidence, and its key in the other run if it has one."""
        source, target = self.matches[link.source], self.matches[link.target]
        absent = _why_absent(link, source, target)
        if absent or (unweighed := self._why_not_weighed(link)):
            ends = _end(self.graph, "source", source, 0) | _end(self.graph, "target", target, 0)
            recurs = False if absent else None
            found = Counterpart(name, recurs, absent or unweighed, None, 0.0, recurs_by_weight=recurs, **ends)
            return found, None if absent else self._key(link, source.node[0], target.node[0])

        decoys = np.setdiff1d(self._decoys[link.kind], [link.source, link.target]).tolist()
        targets = [link.target, *(one for one in decoys if self._was_weighed(link.source, one))]
        by_weight, weight_ratio = self._kept(link, targets, *self._weights)
        by_total = self._kept(link, targets, *self.totals) if self.totals and link.lag_high else None
        kept, ratio = by_total or (by_weight, weight_ratio)
        reason = _why_too_weak(ratio, "total effect" if by_total else "weight")
        found = Counterpart(
            run=name,
            recurs=reason is None,
            reason=reason,
            strength_ratio=weight_ratio,
            chance=float(np.mean(kept.share[1:] >= SAME_EDGE)) if targets[1:] else 0.0,
            recurs_by_weight=_why_too_weak(weight_ratio, "weight") is None,
            total_effect_ratio=ratio if by_total else None,
            **_end(self.graph, "source", source, kept.source[0]),
            **_end(self.graph, "target", target, kept.target[0]),
        )
        return found, self._key(link, source.node[kept.source[0]], target.node[kept.target[0]])

    def _kept(
        self, link: Link, targets: list[int], own: Strengths | TotalEffects, theirs: Strengths | TotalEffects
    ) -> tuple[matching.Kept, float | None]:
        """With each of the targets, and the share with its own if there is anything here to take a share of."""
        link, moved = self._in_both(link)
        size = own.out_of(link.source, link.lag_low, link.lag_high)[link.target]
        matches = self._all.take(np.searchsorted(self._nodes, targets))
        kept = matching.kept(moved, size, self.matches[link.source], matches, theirs)
        return kept, float(kept.share[0]) if size else None

    def _why_not_weighed(self, link: Link) -> str | None:
        """It is decided before the other run's weights are read, so that leaving such edges out biases no count."""
        if not self._run.weights.was_weighed(link.source, link.target):
            return "not weighed here"
        cut, moved = self._in_both(link)
        whole, part = (self._weights[0].out_of(link.source, one.lag_low, one.lag_high) for one in (link, cut))
        if moved.lag_low > moved.lag_high or abs(part[link.target]) < SAME_EDGE * abs(whole[link.target]):
            return "not weighed there, at such lags"
        return None if self._was_weighed(link.source, link.target) else "not weighed there"

    def _was_weighed(self, source: int, target: int) -> bool:
        """Whether the other run weighed their best counterparts. A feature with none has nothing to weigh."""
        pairs = list(product(self.matches[source].best(), self.matches[target].best()))
        return not pairs or any(self._other.weights.was_weighed(*pair) for pair in pairs)

    def _key(self, link: Link, source: int, target: int) -> Key | None:
        """The pair as the other run would have it. A circuit has no edge within a block, or back to an earlier one."""
        other, (_, moved) = self._other, self._in_both(link)
        if not moved.lag_high and not other.weights.comes_first(source, target):
            source, target = target, source
        (first, _), (second, _) = other.nodes.place(source), other.nodes.place(target)
        if first is not None and second is not None and first >= second:
            return None
        return Key(int(source), int(target), moved.lag_low, moved.lag_high) if moved.lag_low <= moved.lag_high else None


def _why_absent(link: Link, source: Matches, target: Matches) -> str | None:
    sources, targets = (set(end.node[end.loading != 0].tolist()) for end in (source, target))
    if not (sources and targets):
        return f"its {'target' if sources else 'source'} has no counterpart"
    return "its two features are one there" if link.source != link.target and len(sources | targets) == 1 else None


def _why_too_weak(share: float | None, measure: str) -> str | None:
    if share is None:
        return f"it has no {measure} to compare"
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


def _evidence(graph: Graph, keys: list[Key]) -> dict[Key, Values]:
    """From that run's own held-out text, and whatever sound causal tests it has saved."""
    if not keys:
        return {}
    links, found = graph.run.weights.links(keys), {}
    rows = zip(count_rows(graph.run, links), held_out_rows(graph.run, links), strict=True)
    for key, edge in zip(keys, graph.edges(links, [counts | tests for counts, tests in rows]), strict=True):
        found[key] = {name: getattr(edge, name) for name in _EVIDENCE}
        if edge.mode in edge.needs_retest:
            found[key]["verdict"] = None
    return found


def _row(found: Sequence[Counterpart]) -> Values:
    judged = [one.recurs for one in found if one.recurs is not None]
    return {"recurs": sum(judged), "compared_runs": len(judged), "counterparts": found}


def _counts(links: Sequence[Link], found: list[Counterpart]) -> Values:
    counts: Values = {"not_weighed": sum(one.recurs is None for one in found)}
    for kind in ("delayed", "instantaneous"):
        own = [one for link, one in zip(links, found, strict=True) if link.kind == kind and one.recurs is not None]
        counts[kind] = sum(bool(one.recurs) for one in own)
        counts[f"{kind}_compared"] = len(own)
        counts[f"{kind}_by_chance"] = sum(one.chance for one in own)
        counts[f"{kind}_supported"] = sum(bool(one.supported) for one in own)
        if kind == "delayed":
            counts["delayed_by_weight"] = sum(bool(one.recurs_by_weight) for one in own)
    return counts
