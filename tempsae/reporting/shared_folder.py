"""One folder that holds both an attribution and an export. Each has an `edges.csv` and an `edges.tex`.

Whichever came first keeps the name. The other is written as `task-edges` or `selected-edges`, and stays so.
"""

from pathlib import Path

from tempsae.base import progress
from tempsae.reporting import edge_files, latex

TASK_LABEL = "tab:tempsae-task-"  # starts the label of each of an attribution's tables

_OF_EXPORT = {"edges.csv": edge_files.CSV_SIGNATURE, "edges.tex": latex.SIGNATURE.encode()}
_OF_ATTRIBUTE = {
    "edges.csv": b"source_layer,source,target_layer,target,lag,share,",
    "edges.tex": f"\\label{{{TASK_LABEL}edges}}".encode(),
}


def exported(folder: Path) -> list[str]:
    """The names that both commands use, and that `export` holds here."""
    ours = [name for name in _OF_EXPORT if _holds(folder / name, _OF_EXPORT)]
    return [name for name in ours if not _holds(folder / name, _OF_ATTRIBUTE)]


def path_for_attribute(folder: Path, name: str) -> Path:
    return _path(folder / name, "task", is_taken=name in exported(folder))


def path_for_export(folder: Path, name: str) -> Path:
    return _path(folder / name, "selected", is_taken=_holds(folder / name, _OF_ATTRIBUTE))


def _path(usual: Path, prefix: str, is_taken: bool) -> Path:
    other = usual.with_name(f"{prefix}-{usual.name}")
    if is_taken:
        progress.note(f"{usual} is another command's result, so this one is {other.name}.")
    return other if is_taken or (usual.name in _OF_EXPORT and other.exists()) else usual


def _holds(path: Path, signatures: dict[str, bytes]) -> bool:
    return path.name in signatures and path.is_file() and signatures[path.name] in path.read_bytes()
