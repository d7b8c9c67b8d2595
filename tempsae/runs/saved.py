"""Results derived from a run, each saved with the selection of edges that it is about.

`aggregate` makes the selection. A finding about another selection, or another training of the run, is
outdated: it stays on the disk, and is never returned from here.
"""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from tempsae import results
from tempsae.artifacts import files
from tempsae.results import AggregateResult, Context, Edge, Example, Feature, Recurrence
from tempsae.runs.folder import Run
from tempsae.settings.base import Settings

R = TypeVar("R", bound=AggregateResult)

# For each command: its file, its result, and the fields of an Edge that it supplies.
_FINDINGS: dict[str, tuple[str, Any, str]] = {
    "aggregate": ("edges.json", results.AggregateResult, ""),
    "probe": ("probe.json", results.ProbeResult, "source_label target_label examples"),
    "eval": (
        "eval.json",
        results.EvalResult,
        "lift_low lift_high documents partial_correlation beyond_token recurs",
    ),
    "intervene": ("intervene.json", results.InterveneResult, "effect effect_low effect_high p_value verdict"),
}
COMMANDS = tuple(_FINDINGS)


def _path(run: Run, command: str) -> Path:
    return files.inside(run.path, _FINDINGS[command][0])


def _record(run: Run, command: str) -> dict[str, Any] | None:
    if not (path := _path(run, command)).exists():
        return None
    record = files.read_json(path)
    selection = record["selection"] if command == "aggregate" else selection_of(run)
    return record if record["run"] == run.identity and record["selection"] == selection else None


def selection_of(run: Run) -> dict[str, Any] | None:
    """The settings with which `aggregate` last selected the edges."""
    record = _record(run, "aggregate")
    return record["selection"] if record else None


def state(run: Run, command: str) -> str:
    if not _path(run, command).exists():
        return "missing"
    return "current" if _record(run, command) else "outdated"


def save(run: Run, command: str, settings: Settings, selection: dict[str, Any], result: R) -> R:
    """Save a result, and return it with the other commands' current evidence added to its edges."""
    body = {field.name: getattr(result, field.name) for field in fields(result) if field.name != "path"}
    record = {"run": run.identity, "selection": selection, "settings": settings.essential(), "result": body}
    files.write_json(_path(run, command), record)
    return result if command == "aggregate" else replace(result, edges=with_evidence(run, result.edges))


def current(run: Run, command: str) -> Any:
    """The command's result with its own evidence alone, or None if it is missing or outdated."""
    if not (record := _record(run, command)):
        return None
    body: dict[str, Any] = dict(record["result"], path=run.path)
    body["edges"] = [_edge(edge) for edge in body["edges"]]
    if command == "probe":
        body["further"] = [_edge(edge) for edge in body["further"]]
        body["features"] = [_feature(feature) for feature in body["features"]]
    if command == "eval":
        body["against"] = [Recurrence(**other) for other in body["against"]]
    return _FINDINGS[command][1](**body)


def saved(command: str, settings: Any) -> Any:
    """The result of a command that has already been run with these settings, if it is still current."""
    run = Run(settings.run)
    record = _record(run, command)
    if not record or files.fingerprint(record["settings"]) != files.fingerprint(settings.essential()):
        return None
    result = current(run, command)
    return result if command == "aggregate" else replace(result, edges=with_evidence(run, result.edges))


def with_evidence(run: Run, edges: list[Edge]) -> list[Edge]:
    """The same edges, with all that the current findings say about them."""
    evidence: dict[tuple[int, int, int], dict[str, Any]] = {}
    for command, (_, _, names) in _FINDINGS.items():
        for edge in result.edges if names and (result := current(run, command)) else ():
            known = evidence.setdefault((edge.source, edge.target, edge.lag), {})
            known.update({name: getattr(edge, name) for name in names.split()})
    return [replace(edge, **evidence.get((edge.source, edge.target, edge.lag), {})) for edge in edges]


def _edge(plain: dict[str, Any]) -> Edge:
    examples = [
        Example(**one | {name: tuple(one[name]) for name in ("source_span", "target_span")})
        for one in plain["examples"]
    ]
    return replace(Edge(**plain), examples=examples)


def _feature(plain: dict[str, Any]) -> Feature:
    contexts = [Context(**one | {"span": tuple(one["span"])}) for one in plain["contexts"]]
    return replace(Feature(**plain), contexts=contexts, top_tokens=[tuple(pair) for pair in plain["top_tokens"]])
