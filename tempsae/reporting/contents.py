"""All that a report says about its first run, as plain data. Nothing in it names a local path."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tempsae.edges import Edge
from tempsae.evidence.recurrence import SAME_FEATURE
from tempsae.evidence.selection import FURTHER_LAGS, Selection
from tempsae.features.naming import Names
from tempsae.lm.site import HOOKS
from tempsae.registry import COMMANDS
from tempsae.reporting import passages, suggestions, weights
from tempsae.reporting.columns import causal_tests
from tempsae.runs import tested_pairs
from tempsae.runs.folder import Run
from tempsae.runs.saved import Saved, selection_names
from tempsae.settings.base import Location

NEIGHBOURS = 6  # of a feature, in each direction and of each kind
FULL = 5000  # with more live features than this, those of no listed edge get fewer passages and neighbours


def unfinished(name: str) -> dict[str, Any]:
    gap = {"step": "train", "state": "unfinished", "what": "edges"}
    selection = {"name": "", "edges": [], "missing": [gap]}
    return {"name": name, "finished": False, "selections": [selection], "features": {}, "doubts": []}


def contents(run: Run, name: str, labels: Location | None, chosen: str | None) -> dict[str, Any]:
    """The page opens on the first of `selections`: the `chosen` one, or else one of general edges."""
    names, manifest = Names(run, labels), run.manifest
    selections = [_selection(Saved(run, one)) for one in (None, *selection_names(run))]
    general = next((one for one in selections if _is_general(one["options"])), None)
    first = next((one for one in selections if one["name"] == chosen), general or selections[0])
    if pairs := tested_pairs.read(run):
        selections.append(_tested_by_hand(run, pairs, first["direction"]))
    listed = {edge[end] for one in selections for edge in one["edges"] for end in ("source", "target")}
    return {
        "name": name,
        "finished": True,
        "site": f"{_shortened(run.site.model)}, block {run.site.layer} {HOOKS[run.site.hook]}" if run.site else None,
        "shape": {key: getattr(manifest, key) for key in ("features", "width", "tau", "activation", "k", "relations")},
        "dense": run.dense,
        "tokens": manifest.tokens,
        "entries": len(run.relations.edges.weight),
        "quality": manifest.quality,
        "doubts": manifest.doubts,
        "same_feature": SAME_FEATURE,
        "selections": sorted(selections, key=lambda one: one is not first),
        "general": None if general or run.dense or run.planted else suggestions.general(run),
        "labelled": bool(names.cards),
        "features": _features(run, names, listed, first["options"]["min_count"]),
    }


def _is_general(options: dict[str, Any]) -> bool:
    """And of the whole run, not narrowed by hand."""
    return options["rank"] == "general" and not options.keys() & {"source", "target", "edge", "group"}


def _shortened(model: str) -> str:
    return Path(model).name if Path(model).is_absolute() else model


def _selection(saved: Saved) -> dict[str, Any]:
    run, chosen = saved.run, Selection.read(saved)
    commands = {step: suggestions.step(step, saved.name) for step in suggestions.steps(run)}
    probe, scores = saved.result("probe"), saved.result("eval")
    return {
        "name": saved.name or "",
        "options": chosen.options.essential(),
        "direction": chosen.direction,
        "edges": _edges(saved, chosen, probe),
        "commands": commands,
        "missing": [
            {"step": step, "state": state, "what": COMMANDS[step].saves.what}
            for step in commands
            if (state := saved.state(step)) != "current"
        ],
        "probe": probe and _figures(probe),
        "eval": scores and _figures(scores),
        "error_rates": {result.mode: result.error_rate for result in saved.results("intervene")},
    }


def _tested_by_hand(run: Run, pairs: list[Edge], direction: str) -> dict[str, Any]:
    """What `intervene --edge` tested, in the shape of a selection. A pair may appear with several ranges of lags."""
    extras = [{"rank": rank, "key": f"{one.source}-{one.target}-{one.lags}"} for rank, one in enumerate(pairs, 1)]
    return {
        "name": "-pairs",  # which no selection can have
        "title": "pairs tested by hand",
        "direction": direction,
        "edges": list(map(_edge, pairs, extras, weights.by_lag(run.relations, pairs))),
        "commands": {},
        "missing": [],
        "error_rates": {},
    }


def _figures(result: Any) -> dict[str, Any]:
    lists = ("path", "edges", "further", "features")
    figures = {field.name: getattr(result, field.name) for field in fields(result) if field.name not in lists}
    if "against" in figures:
        figures["against"] = [replace(other, run=Path(other.run).name) for other in result.against]
    if figures.get("text", "").startswith("the store "):
        figures["text"] = f"the store {Path(result.text.removeprefix('the store ')).name}"
    return figures


def _edges(saved: Saved, chosen: Selection, probe: Any) -> list[dict[str, Any]]:
    """The selection, each with its rank in its kind, and then the further edges, which have none."""
    run = saved.run
    beyond = {edge.key: edge for edge in (probe.further if probe else chosen.further(run))}
    ranks = {"delayed": 0, "instantaneous": 0}
    edges: list[Edge] = []
    extras: list[dict[str, Any]] = []
    for edge in saved.joined(chosen.edges):
        if same := beyond.pop(edge.key, None):  # `probe --top` read less than the whole selection
            edge = replace(edge, examples=same.examples)
        ranks[edge.kind] += 1
        edges.append(edge)
        extras.append({"rank": ranks[edge.kind]})
    commands = {least: suggestions.longer(run, chosen.options, least) for least in FURTHER_LAGS}
    for edge in beyond.values():
        least = max((least for least in FURTHER_LAGS if least <= edge.lag), default=None)
        edges.append(edge)
        extras.append({"rank": None, "command": commands[least] if least else None})
    return [_edge(*parts) for parts in zip(edges, extras, weights.by_lag(run.relations, edges), strict=True)]


def _edge(edge: Edge, extra: dict[str, Any], by_lag: np.ndarray) -> dict[str, Any]:
    """Without what was not measured, and with the causal tests under `tests` alone."""
    shown = replace(edge, examples=passages.examples(edge), tests=causal_tests(edge), edited=None)
    known = {name: value for name, value in vars(shown).items() if value is not None}
    key = "-".join(map(str, edge.key))
    return known | {"key": key, "stored": len(edge.examples), "by_lag": [*map(_rounded, by_lag)]} | extra


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _features(run: Run, names: Names, listed: set[int], min_count: int) -> dict[int, dict[str, Any]]:
    """Every live feature, and any other that the page could name."""
    relations = run.relations
    live = {*np.flatnonzero(relations.count).tolist(), *names.cards, *names.given, *listed}
    share = min(1.0, FULL / max(1, len(live)))
    near = fewer = weights.neighbours(relations, NEIGHBOURS, min_count)
    if share < 1:
        fewer = weights.neighbours(relations, max(1, round(NEIGHBOURS * share)), min_count)
    features = {}
    for feature in sorted(live | near.keys() | {end for links in near.values() for link in links for end in link[:2]}):
        card, probed = names.cards.get(feature), names.probed.get(feature)
        contexts = passages.distinct((card and card.contexts) or (probed and probed.contexts) or [])
        shown = contexts if feature in listed else contexts[: max(1, round(len(contexts) * share))]
        known = {
            "label": names.label(feature),
            "automatic": names.automatic(feature) if feature in names.given else None,
            "given": feature in names.given or None,
            "score": card and card.label_score and _rounded(card.label_score),
            "link": names.link(feature),
            "count": int(relations.count[feature]),
            "top_tokens": (card and card.top_tokens) or (probed and probed.top_tokens) or [],
            "promotes": card.promotes if card else [],
            "contexts": [(one.text, one.span, _rounded(one.activation), one.below_threshold) for one in shown],
            "neighbours": (near if feature in listed else fewer).get(feature, []),
        }
        features[feature] = {name: value for name, value in known.items() if value is not None}
    return features
