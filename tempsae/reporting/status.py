"""What `info` says of a store, a run or an attribution."""

from pathlib import Path
from typing import Any

import msgspec

from tempsae.artifacts import files, folders
from tempsae.base.errors import InputError
from tempsae.runs.folder import Run, read_log
from tempsae.runs.graph import Graph, State
from tempsae.runs.migrations import attributions
from tempsae.settings.registry import analyses
from tempsae.store import masked
from tempsae.store.manifest import group_sizes, read_manifest, read_parts

_SHOWN = "site activation k features tau tokens groups relations doubts quality settings plan"


def describe_store(folder: Path, verify: bool) -> tuple[bool, dict[str, Any]]:
    """Whether it is finished, and the details."""
    from tempsae.store.reader import Store

    manifest = read_manifest(folder)
    parts, missing = read_parts(folder, manifest)
    details = {**manifest.settings, "width": manifest.width, "outlier_cutoff": manifest.outlier_cutoff}
    details |= {key: sum(getattr(part, key) for part in parts) for key in ("documents", "sequences", "tokens")}
    details["bytes"] = sum(shard.bytes for part in parts for shard in part.shards)
    if counts := masked.total(folder, manifest, parts):
        details["masked"] = counts
    if sizes := group_sizes(parts):
        details["documents_by_group"] = sizes
    if missing:
        return False, details | {"unfinished_shares": [f"{index}/{manifest.parts}" for index in missing]}
    store = Store(folder)
    if verify:
        _ = store.index  # which checks every shard
    return True, details


def describe_run(folder: Path, verify: bool) -> tuple[bool, dict[str, Any]]:
    """Whether it is finished, and the details."""
    if not (header := folders.read_header(folder, folders.RUN)).finished:
        log = read_log(folder)
        return False, {"settings": header.settings, "last_logged_step": log[-1]["step"] if log else 0}
    graph = Graph(run := Run(folder))
    for name, checksum in run.manifest.checksums.items():
        (files.check_content if verify else files.check_size)(files.inside(folder, name), checksum)
    named = {name: states(graph, name) for name in graph.selections() if name}
    if verify:
        _require_whole(graph)
    manifest = msgspec.to_builtins(run.manifest)
    details = {key: manifest[key] for key in _SHOWN.split() if manifest.get(key)}
    if blocks := {str(block["site"]["layer"]): block for block in manifest["blocks"]}:  # each has its own shape
        held_out = {name: manifest["quality"][name] for name in ("documents", "tokens")}
        details = {
            "relations": details["relations"],
            "blocks": blocks,
            "held_out": held_out,
            "context": manifest["context"],
            "settings": details["settings"],
        }
    return True, {
        **details,
        **({"doubts": graph.doubts} if graph.doubts else {}),
        **run.weights.counts(),
        "results": states(graph, None),
        **({"selections": named} if named else {}),
    }


def describe_attribution(folder: Path, verify: bool) -> tuple[bool, dict[str, Any]]:
    """Whether it is finished, and the details. It has no checksums to verify."""
    if not (header := folders.read_header(folder, folders.ATTRIBUTION)).finished:
        return False, {"settings": header.settings}
    saved = folders.read_manifest(folder, folders.ATTRIBUTION, dict)
    details = {key: saved.get(key) for key in ("settings", "pairs", "behaviour", "gap", "accuracy")}
    if doubts := attributions.doubts(header):
        return True, details | {"results": {"attribute": "outdated"}, "doubts": doubts}
    return True, details | {"results": {"attribute": "current"}}


def states(graph: Graph, name: str | None) -> dict[str, State]:
    """For each analysis, how far its results cover a selection."""
    if (selection := graph.selection(name)) is None:
        return dict.fromkeys(["aggregate", *analyses()], "missing")
    links = graph.links(selection.keys)
    found: dict[str, State] = {"aggregate": "current"}
    for command, adds in analyses().items():
        found[command] = graph.state(
            adds.tables, list(filter(graph.run.weights.is_testable, links)) if adds.causal else links
        )
    return found


def gaps(graph: Graph, name: str | None) -> list[dict[str, str]]:
    """The analyses that suit the run, and have not covered a selection."""
    found = states(graph, name)
    return [
        {"step": command, "state": found[command], "what": adds.what}
        for command, adds in analyses().items()
        if adds.suits(graph.run) and found[command] != "current"
    ]


def _require_whole(graph: Graph) -> None:
    for folder in ("evidence", "features", "work"):
        for table in graph.tables(folder).values():
            table.latest()
    if damaged := graph.files.damaged:
        raise InputError(f"{damaged[0]} is damaged. Run the command that made it again: every other result is kept.")
