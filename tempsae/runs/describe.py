"""What `info` says of a run."""

from pathlib import Path
from typing import Any

import msgspec

from tempsae.artifacts import files, folders
from tempsae.registry import analyses
from tempsae.runs.folder import Run, read_log
from tempsae.runs.saved import Saved, selection_names

_SHOWN = "site activation k features tau tokens groups relations doubts quality settings plan"


def describe_run(folder: Path, verify: bool) -> tuple[bool, dict[str, Any]]:
    """Whether it is finished, and the details."""
    if not (header := folders.read_header(folder, folders.RUN)).finished:
        log = read_log(folder)
        return False, {"settings": header.settings, "last_logged_step": log[-1]["step"] if log else 0}
    run = Run(folder)
    for name, seal in run.manifest.files.items():
        (files.check_content if verify else files.check_size)(files.inside(folder, name), seal)
    manifest, lag = msgspec.to_builtins(run.manifest), run.relations.edges.lag
    named = {name: _states(Saved(run, name)) for name in selection_names(run)}
    return True, {
        **{key: manifest[key] for key in _SHOWN.split() if manifest[key]},
        "entries": {"B": int((lag > 0).sum()), "M": int((lag == 0).sum())},
        "results": _states(Saved(run)),
        **({"selections": named} if named else {}),
    }


def _states(saved: Saved) -> dict[str, str]:
    return {command: saved.state(command) for command in analyses()}
