"""The report as one HTML file that holds its own data, styles and scripts."""

import base64
import hashlib
import html
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from tempsae.artifacts import files
from tempsae.base.errors import InputError
from tempsae.version import __version__

# Joined in this order into one script, so each may use what the earlier ones declare.
_SCRIPTS = (
    *("elements", "address", "features", "mechanisms", "causal", "evidence", "terms", "search", "charts", "families"),
    *("table", "graph", "details", "evaluation", "circuit_evaluation", "summary", "training", "app"),
)
_STYLES = ("page", "views", "narrow")
_SIGNATURE = b'<meta name="generator" content="tempsae '


def require_replaceable(out: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder, and a report is one file. Try --out {out / 'report.html'}.")
    if out.is_file():
        with open(out, "rb") as file:
            start = file.read(1000)
        if start and _SIGNATURE not in start:
            raise InputError(f"{out} is not a tempsae report, so it is not replaced. Choose another --out.")


def write(out: Path, data: dict[str, Any]) -> None:
    def source(name: str) -> str:
        return (resources.files("tempsae.reporting") / name).read_text(encoding="utf-8")

    libraries = f"/*\n{source('vendor/LICENSE')}*/\n{source('vendor/libraries.min.js')}"
    script = "\n".join(['"use strict";', libraries, *(source(f"{name}.js") for name in _SCRIPTS)])
    page = Template(source("page.html")).substitute(
        version=__version__,
        title=html.escape(data["title"]),
        style="\n".join(source(f"{name}.css") for name in _STYLES),
        data=files.to_json(data).replace("<", "\\u003c"),  # so that no text can end the element
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    files.write_bytes(out, page.encode(errors="backslashreplace"))
