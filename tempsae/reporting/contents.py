"""All that a report says about its first run, as plain data. Nothing in it names a local path."""

import shlex
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tempsae.evidence.recurrence import SAME_FEATURE
from tempsae.evidence.selection import FURTHER_LAGS, Selection
from tempsae.graph import ranking
from tempsae.lm.site import HOOKS
from tempsae.model.relations import Relations
from tempsae.registry import analyses
from tempsae.reporting.naming import Names
from tempsae.runs.folder import Run
from tempsae.runs.saved import Saved
from tempsae.settings.base import Location
from tempsae.settings.selection import SelectionOptions

NEIGHBOURS = 6  # of a feature, in each direction and of each kind


def unfinished(name: str) -> dict[str, Any]:
    gap = {"step": "train", "state": "unfinished", "what": "edges", "command": "tempsae train ..."}
    return {"name": name, "finished": False, "edges": [], "features": {}, "doubts": [], "missing": [gap]}


def contents(run: Run, name: str, labels: Location | None) -> dict[str, Any]:
    names, manifest, saved = Names(run, labels), run.manifest, Saved(run)
    chosen = Selection.read(saved)
    selection = chosen.options.essential()
    steps = {step: command.saves for step, command in analyses().items() if command.saves.evidence}
    found = {step: saved.result(step) for step in steps}
    edges = _edges(saved, chosen, found["probe"])
    for edge in edges[len(chosen.edges) :]:
        edge["command"] = _selecting(name, selection, edge["lag"])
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
        "selection": selection,
        "direction": chosen.direction,
        "same_feature": SAME_FEATURE,
        "edges": edges,
        "features": _features(run.relations, edges, names, found["probe"], selection["min_count"]),
        "missing": [
            {
                "step": step,
                "state": saved.state(step),
                "what": saves.what,
                "command": shlex.join(["tempsae", step, name]),
            }
            for step, saves in steps.items()
            if saves.suits(run) and found[step] is None
        ],
        **{step: result and _figures(result) for step, result in found.items()},
    }


def _shortened(model: str) -> str:
    return Path(model).name if Path(model).is_absolute() else model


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
    beyond = {edge.key: edge for edge in (probe.further if probe else chosen.further(saved.run))}
    ranks = {"delayed": 0, "instantaneous": 0}
    edges = []
    for edge in saved.joined(chosen.edges):
        if same := beyond.pop(edge.key, None):  # `probe --top` read less than the whole selection
            edge = replace(edge, examples=same.examples)
        ranks[edge.kind] += 1
        edges.append(asdict(edge) | {"rank": ranks[edge.kind]})
    edges += [asdict(edge) | {"rank": None} for edge in beyond.values()]

    relations = saved.run.relations
    weights = {edge["source"] * relations.n + edge["target"]: [0.0] * (relations.tau + 1) for edge in edges}
    pair = relations.edges.source * relations.n + relations.edges.target
    shown = relations.edges.take(np.isin(pair, list(weights)))
    for source, target, lag, weight in zip(*(column.tolist() for column in shown), strict=True):
        weights[source * relations.n + target][lag] = float(f"{weight:.4g}")
    return [edge | {"by_lag": weights[edge["source"] * relations.n + edge["target"]]} for edge in edges]


def _selecting(name: str, selection: dict[str, Any], lag: int) -> str:
    """The command that brings a further edge into the selection, and keeps its other settings."""
    wanted = selection | {"min_lag": max((least for least in FURTHER_LAGS if least <= lag), default=lag)}
    defaults = SelectionOptions().essential()
    words = ["tempsae", "aggregate", name]
    for key, value in wanted.items():
        if value != defaults[key]:
            words += [f"--{key.replace('_', '-')}"] + ([] if value is True else [str(value)])
    return shlex.join(words)


def _features(
    relations: Relations, edges: list[dict[str, Any]], names: Names, probe: Any, min_count: int
) -> dict[int, dict[str, Any]]:
    """The edges' features in full, and their neighbours by name alone."""
    main = {edge[end] for edge in edges for end in ("source", "target")}
    neighbours = _neighbours(relations, main, min_count)
    probed = {feature.id: asdict(feature) for feature in probe.features} if probe else {}
    others = {feature for found in neighbours.values() for link in found for feature in link[:2]}
    return {
        feature: probed.get(feature, {})
        | {
            "label": names.label(feature),
            "automatic": names.automatic(feature) if feature in names.given else None,
            "link": names.link(feature),
            "count": int(relations.count[feature]),
            "neighbours": neighbours.get(feature),
        }
        for feature in sorted(main | others)
    }


def _neighbours(
    relations: Relations, features: set[int], min_count: int
) -> dict[int, list[tuple[int, int, int, float]]]:
    """Each feature's strongest edges in the whole run, as (source, target, lag, strength)."""
    found: dict[int, list[tuple[int, int, int, float]]] = {feature: [] for feature in features}
    common = relations.count >= min_count
    for edges in (ranking.pooled(relations, 1), ranking.instantaneous(relations)):
        edges = edges.take(common[edges.source] & common[edges.target] & (edges.source != edges.target))
        edges = edges.take(np.argsort(-np.abs(relations.strength(edges)), kind="stable"))
        for end in (edges.source, edges.target):
            order = np.argsort(end, kind="stable")
            bounds = np.searchsorted(end[order], np.arange(relations.n + 1))
            for feature in features:
                best = edges.take(order[bounds[feature] : bounds[feature + 1]][:NEIGHBOURS])
                columns = (*best[:3], relations.strength(best).round(4))
                found[feature] += zip(*(column.tolist() for column in columns), strict=True)
    return found
