"""All that a report says about its first run, as plain data. Nothing in it names a local path."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tempsae.evidence.recurrence import short_names
from tempsae.evidence.selection import shown, shown_edges
from tempsae.graph.edge import FINDINGS, Edge
from tempsae.graph.general import NEAR_DUPLICATE
from tempsae.graph.keys import Link
from tempsae.graph.weights import Weights
from tempsae.lm.site import HOOKS
from tempsae.reporting.status import gaps
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.settings.registry import analyses

NEIGHBOURS = 6  # of a feature, in each direction and of each kind
FULL = 5000  # with more live features than this, those of no listed edge get fewer passages and neighbours
_EXPLANATION = ("explanation", "explainer", "explanation_score", "rule_score", "scored_passages", "needs_retest")


def unfinished(name: str) -> dict[str, Any]:
    gap = {"step": "train", "state": "unfinished", "what": "edges"}
    selection = {"name": "", "edges": [], "missing": [gap]}
    nothing: dict[str, Any] = {"features": {}, "doubts": [], "findings": {}}
    return {"name": name, "title": f"The training of {name}", "finished": False, "selections": [selection], **nothing}


def contents(graph: Graph, name: str, chosen: str | None) -> dict[str, Any]:
    """The page opens on the first of `selections`: the `chosen` one, or else one of general edges."""
    run, manifest = graph.run, graph.run.manifest
    selections = [_selection(graph, one) for one in graph.selections() or [None]]
    selections.sort(key=lambda one: (one["name"] != chosen, not _is_general(one["options"])))
    selected = {key for selection in graph.selections().values() for key in selection.keys}
    if others := [key for key in graph.known_keys() if key not in selected]:
        title = {"name": "-pairs", "title": "other tested edges"}  # no selection can have that name
        selections.append(title | {"edges": _edges(graph, graph.edges(graph.links(others))), "missing": []})
    listed = {
        graph.nodes.number(edge[end]) for one in selections for edge in one["edges"] for end in ("source", "target")
    }
    return {
        "name": name,
        "title": _title(run, name),
        "finished": True,
        "site": _sites(run),
        "shape": {key: getattr(manifest, key) for key in ("features", "width", "tau", "activation", "k", "relations")},
        "dense": run.dense,
        "direction": run.direction,
        "tokens": manifest.tokens,
        "entries": len(run.weights.entries.weight),
        "quality": manifest.quality,
        "doubts": graph.doubts,
        "same_feature": NEAR_DUPLICATE,
        "findings": FINDINGS,
        "steps": [step for step, adds in analyses().items() if adds.suits(run)],
        "selections": selections,
        "labelled": bool(graph.cards),
        "features": _features(graph, listed),
        **(_of_circuit(run) if len(run.blocks) > 1 else {}),
    }


def _title(run: Run, name: str) -> str:
    if run.site is None:
        return f"How the features of {name} connect"
    *earlier, last = [str(block.site.layer) for block in run.blocks.values() if block.site]
    where = f"across blocks {', '.join(earlier)} and {last}" if earlier else f"at block {last}"
    return f"How the features of {Path(run.site.model).name} connect {where}"


def _sites(run: Run) -> str | None:
    if run.site is None:
        return None
    sites = [block.site for block in run.blocks.values() if block.site]
    return ", ".join([_shortened(run.site.model), *(f"block {site.layer} {HOOKS[site.hook]}" for site in sites)])


def _of_circuit(circuit: Run) -> dict[str, Any]:
    blocks = [
        {"layer": layer, "features": block.features, "quality": block.quality}
        for layer, block in circuit.blocks.items()
    ]
    return {
        "blocks": blocks,
        "targets": len(circuit.circuit.targets),
        "entries": len(circuit.circuit.tables.edges),
        "context": circuit.manifest.context,
    }


def _is_general(options: dict[str, Any]) -> bool:
    """And of the whole run, not narrowed by hand."""
    return options["rank"] == "general" and not options.keys() & {"source", "target", "edge", "group"}


def _shortened(model: str) -> str:
    return Path(model).name if Path(model).is_absolute() else model


def _selection(graph: Graph, name: str | None) -> dict[str, Any]:
    selection, figures = shown(graph, name), graph.table("figures", "work").latest()
    scores = None
    if "scores" in figures:
        scores = figures["scores"] | figures.get("splicing", {}) | figures.get("splicing sample", {})
        scores |= figures.get(selection.identity, {})
    against = figures.get(f"{selection.identity} against", {}).get("against", [])
    names = short_names([Path(other["run"]) for other in against])
    return {
        "name": name or "",
        "options": selection.options,
        "edges": _edges(graph, shown_edges(graph, name)),
        "missing": gaps(graph, name),
        "listed": figures.get(f"{selection.identity} listed"),
        "probe": figures.get("probe"),
        "eval": scores,
        "against": [other | {"run": name} for other, name in zip(against, names, strict=True)],
    }


def _edges(graph: Graph, edges: list[Edge]) -> list[dict[str, Any]]:
    """Each without what was not measured, and with its rank in its kind and its address in the page."""
    weights = graph.run.weights.by_lag([graph.nodes.key(edge.key) for edge in edges]).tolist()
    ranks, addresses, found = Counter[str](), set(), []
    for edge, row in zip(edges, weights, strict=True):
        ranks[edge.kind] += 1
        address = f"{edge.source_name}-{edge.target_name}-{edge.lag}"
        if address in addresses:  # the same pair over another range of lags
            address += f"-{edge.lags}"
        addresses.add(address)
        known = {name: value for name, value in vars(edge).items() if value is not None and name != "edited"}
        known |= {"source": edge.source_name, "target": edge.target_name, "key": address, "rank": ranks[edge.kind]}
        if edge.share is not None:  # a circuit's lags go on to the end of the context
            row = row[: 1 + max([12, edge.lag_high, *np.flatnonzero(row)])]
        found.append(known | {"by_lag": list(map(_rounded, row))})
    return found


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _degrees(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """For each node, how many others have an edge into it, and into how many others it has one."""
    entries, n = weights.entries, weights.n
    pairs = np.unique((entries.target.astype(np.int64) * n + entries.source)[entries.source != entries.target])
    return np.bincount(pairs // n, minlength=n), np.bincount(pairs % n, minlength=n)


def _features(graph: Graph, listed: set[int]) -> dict[str, dict[str, Any]]:
    """Every live feature, and any other that the page could name."""
    count, name = graph.run.count, graph.nodes.name
    live = {*np.flatnonzero(count).tolist(), *graph.cards, *graph.given_labels, *listed}
    share = min(1.0, FULL / max(1, len(live)))
    near = graph.run.weights.neighbours(sorted(live - listed), max(1, round(NEIGHBOURS * share)))
    near |= graph.run.weights.neighbours(sorted(listed), NEIGHBOURS)
    sources, targets = _degrees(graph.run.weights)

    def brief(link: Link) -> tuple[str | float, ...]:
        lags = () if link.share is None else (link.lag_low, link.lag_high)
        return name(link.source), name(link.target), link.lag, round(link.strength, 4), *lags

    features = {}
    for node in sorted(live):
        card, given = graph.card(node), node in graph.given_labels
        contexts = list({one.text: one for one in card.contexts}.values())
        contexts = contexts if node in listed else contexts[: max(1, round(len(contexts) * share))]
        known = {
            "label": card.label,
            "automatic": graph.cards[node].label if given and node in graph.cards else None,
            "given": given or None,
            "score": card.label_score and _rounded(card.label_score),
            "label_by": card.label_by,
            "explanation": card.explanation and {name: getattr(card, name) for name in _EXPLANATION},
            "link": graph.link_to_neuronpedia(node),
            "count": int(count[node]),
            "top_tokens": card.top_tokens,
            "promotes": card.promotes,
            "contexts": [(one.text, one.span, _rounded(one.activation), one.below_threshold) for one in contexts],
            "neighbours": list(map(brief, near.get(node, ()))),
            "weighed": card.weighed,
            "sources": int(sources[node]),
            "targets": int(targets[node]),
            "unexplained": {layer: _rounded(rest) for layer, rest in card.unexplained.items()} or None,
        }
        features[name(node)] = {column: value for column, value in known.items() if value is not None}
    return features
