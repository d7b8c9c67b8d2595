"""The `report` command: one HTML file that holds its own data, styles and scripts."""

import base64
import hashlib
import html
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from tempsae import progress
from tempsae.artifacts import files, folders
from tempsae.errors import InputError
from tempsae.reporting import curves
from tempsae.reporting.contents import contents, unfinished
from tempsae.results import Written
from tempsae.runs.folder import Run
from tempsae.settings.reading import ReportSettings
from tempsae.version import __version__

# Joined in this order into one script, so each may use what the earlier ones declare.
_SCRIPTS = ("elements", "evidence", "charts", "table", "graph", "details", "evaluation", "app")
_STYLES = ("page", "views")
_SIGNATURE = b'<meta name="generator" content="tempsae '


def report(settings: ReportSettings) -> Written:
    paths = [Path(location) for location in settings.runs]  # type: ignore[union-attr]
    manifests = [folders.read_manifest(path, folders.RUN) for path in paths]
    out = Path(settings.out or paths[0] / "report.html")
    _require_replaceable(out)
    name = paths[0].resolve().name
    data = contents(Run(paths[0]), name, settings.labels) if manifests[0].get("finished") else unfinished(name)
    data["runs"] = curves.of_runs(paths, manifests)
    files.write_bytes(out, _page(data).encode(errors="backslashreplace"))
    for gap in data["missing"]:
        progress.note(f"The report lacks {gap['what']}: the result of `tempsae {gap['step']}` is {gap['state']}.")
    return Written(out)


def _require_replaceable(out: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder, and a report is one file. Try --out {out / 'report.html'}.")
    if out.is_file():
        with open(out, "rb") as file:
            start = file.read(1000)
        if start and _SIGNATURE not in start:
            raise InputError(f"{out} is not a tempsae report, so it is not replaced. Choose another --out.")


def _page(data: dict[str, Any]) -> str:
    def source(name: str) -> str:
        return (resources.files("tempsae.reporting") / name).read_text(encoding="utf-8")

    script = '"use strict";\n' + "\n".join(source(f"{name}.js") for name in _SCRIPTS)
    return Template(source("page.html")).substitute(
        version=__version__,
        title=html.escape(data["name"]),
        style="\n".join(source(f"{name}.css") for name in _STYLES),
        data=files.to_json(data).replace("<", "\\u003c"),  # so that no text can end the element
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
