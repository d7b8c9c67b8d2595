"""`info`: what a store, a run or an attribution holds, and which of its results are current."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from tempsae.base.errors import InputError
from tempsae.settings.base import About, Location, Settings
from tempsae.settings.registry import command


@dataclass
class InfoSettings(Settings):
    path: Annotated[Location, About("A store, a run or an attribution, or - to read its path from standard input.")]
    _: KW_ONLY
    verify: Annotated[bool, About("Read every file and compare it with its checksum.")] = False


@dataclass
class InfoResult:
    path: Path
    kind: str
    format_version: int
    finished: bool
    details: dict[str, Any]


@command("info", InfoSettings, "runs/gpt2", "stores/gpt2 --verify", in_recipes=False, uses_torch=False)
def info(settings: InfoSettings) -> InfoResult:
    """Describe a store, a run or an attribution."""
    from tempsae.artifacts import folders
    from tempsae.reporting.status import describe_attribution, describe_run, describe_store

    folder = Path(settings.path)
    kind = folders.kind_of(folder)
    describers = {folders.STORE: describe_store, folders.RUN: describe_run, folders.ATTRIBUTION: describe_attribution}
    if kind not in describers:
        cause = "it has no store.json or run.json" if folder.exists() else "it does not exist"
        raise InputError(f"{folder} is neither a store nor a run: {cause}. Give a folder from `extract` or `train`.")
    header = folders.read_header(folder, kind)
    finished, details = (False, {}) if header.cleared else describers[kind](folder, settings.verify)
    return InfoResult(folder, kind.name, header.format_version, finished, details)
