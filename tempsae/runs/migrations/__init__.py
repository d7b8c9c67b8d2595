"""Reading what older releases stored. No other module knows of an older format.

An old run is converted in memory when it is read, so a read-only one opens too. The first write saves the conversion.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tempsae.artifacts import files, folders
from tempsae.runs.folder import Run
from tempsae.runs.migrations import format_1, format_2


def results(run: Run, pass_over: Callable[[Path], None]) -> dict[str, Any]:
    """The content of each file that differs in today's format. Empty if the run has that format."""
    if (version := folders.read_header(run.path, folders.RUN).format_version) == folders.RUN.version:
        return {}
    return format_2.converted(run, format_1.converted(run, pass_over) if version == 1 else {})


def upgrade(run: Run, converted: dict[str, Any]) -> None:
    """Save the conversion, unless another process has. Call it holding the lock. A kill at any point loses nothing."""
    if folders.read_header(run.path, folders.RUN).format_version < folders.RUN.version:
        for name, content in converted.items():
            files.write_json(files.inside(run.path, name), content)
        manifest = json.loads((run.path / folders.RUN.manifest).read_bytes())
        files.write_json(run.path / folders.RUN.manifest, manifest | {"format_version": folders.RUN.version})
    format_1.set_aside(run)


def began_before_settling(folder: Path) -> bool:
    """Whether a release without --settle began the training in this folder. It then goes on as it began."""
    if folders.kind_of(folder) != folders.RUN:
        return False
    header = folders.read_header(folder, folders.RUN)
    return not header.cleared and "settle" not in header.settings
