"""The `info` command."""

from pathlib import Path
from typing import Any

from tempsae.artifacts import files, folders
from tempsae.errors import InputError
from tempsae.results import InfoResult
from tempsae.runs import saved
from tempsae.runs.folder import Run, read_log
from tempsae.settings.reading import InfoSettings
from tempsae.store.reader import Store, read_parts


def info(settings: InfoSettings) -> InfoResult:
    folder = Path(settings.path)
    kind = folders.kind_of(folder)
    if kind not in (folders.STORE, folders.RUN):
        cause = "it has no store.json or run.json" if folder.exists() else "it does not exist"
        raise InputError(f"{folder} is neither a store nor a run: {cause}. Give a folder from `extract` or `train`.")
    manifest = folders.read_manifest(folder, kind)
    describe = _store if kind == folders.STORE else _run
    finished, details = (False, {}) if manifest.get("cleared") else describe(folder, manifest, settings.verify)
    return InfoResult(folder, kind.name, manifest["format_version"], finished, details)


def _store(folder: Path, manifest: dict[str, Any], verify: bool) -> tuple[bool, dict[str, Any]]:
    parts, missing = read_parts(folder, manifest)
    details = {
        **manifest["settings"],
        "width": manifest["width"],
        "outlier_cutoff": manifest["outlier_cutoff"],
    }
    details |= {key: sum(part[key] for part in parts) for key in ("documents", "sequences", "tokens")}
    details["bytes"] = sum(shard["bytes"] for part in parts for shard in part["shards"])
    if missing:
        return False, details | {"unfinished_shares": [f"{index}/{manifest['parts']}" for index in missing]}
    store = Store(folder)
    if verify:
        _ = store.index
    return True, details


def _run(folder: Path, manifest: dict[str, Any], verify: bool) -> tuple[bool, dict[str, Any]]:
    if not manifest["finished"]:
        log = read_log(folder)
        return False, {"settings": manifest["settings"], "last_logged_step": log[-1]["step"] if log else 0}
    run = Run(folder)
    for name, seal in manifest["files"].items():
        (files.check_content if verify else files.check_size)(files.inside(folder, name), seal)
    lag = run.relations.edges.lag
    shown = (
        "site",
        "activation",
        "k",
        "features",
        "tau",
        "tokens",
        "relations",
        "doubts",
        "quality",
        "settings",
        "plan",
    )
    return True, {
        **{key: manifest[key] for key in shown if manifest.get(key)},
        "entries": {"B": int((lag > 0).sum()), "M": int((lag == 0).sum())},
        "results": {command: saved.state(run, command) for command in saved.COMMANDS},
    }
