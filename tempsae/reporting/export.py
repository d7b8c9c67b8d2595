"""Writing an export: a dictionary for SAELens, or the selected edges for other tools or a paper."""

from pathlib import Path

from msgspec import Struct

from tempsae.artifacts import files, folders
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.evidence.selection import shown_edges
from tempsae.reporting import edge_files, latex, shared_folder
from tempsae.reporting.status import gaps
from tempsae.runs.folder import RELATIONS, Run
from tempsae.runs.graph import Graph
from tempsae.saes import saelens

# For each format: its files' names, and what only a file from here holds.
_PDF = b"/Creator (tempsae "
_FILES = {
    "csv": {"edges.csv": edge_files.CSV_SIGNATURE},
    "graphml": {"edges.graphml": edge_files.GRAPHML_SIGNATURE},
    "latex": {"edges.tex": latex.SIGNATURE.encode()},
    "figures": dict.fromkeys(("graph.pdf", "weights.pdf", "training.pdf"), _PDF),
    "comparison": {"comparison.csv": b"edge_key,edge_kind,edge_source_label,", "comparison.pdf": _PDF},
}


def write_edges(graph: Graph, selection: str | None, out: Path, form: str, top: int | None, overwrite: bool) -> Path:
    """Returns the file, or the folder if the format has several."""
    own = [shared_folder.path_for_export(out, name) for name in _FILES[form]]
    for path, signature in zip(own, _FILES[form].values(), strict=True):
        if path.is_file() and not overwrite and signature not in path.read_bytes():
            raise InputError(
                f"{path} was not written by tempsae. Choose another --out, or replace it with --overwrite."
            )
    edges = shown_edges(graph, selection, top)
    if form == "figures":
        from tempsae.reporting import figures

        contents: list[bytes | None] = figures.draw(graph.run, edges, top)
    elif form == "comparison":
        from tempsae.reporting.comparison import table_and_figure

        contents = table_and_figure(edges, top)
    elif form == "latex":
        options = chosen.options if (chosen := graph.selection(selection)) else {}
        contents = [latex.tables(edges, graph.run.direction, options.get("group"), options.get("against_group"))]
    else:
        contents = [(edge_files.as_csv if form == "csv" else edge_files.as_graphml)(edges, graph)]
    for path, content in zip(own, contents, strict=True):
        if content:
            files.write_bytes(path, content)
        else:
            path.unlink(missing_ok=True)  # an earlier one would be taken for this run's
            progress.note(f"There is nothing to draw in {path.name}, so it is left out.")
    for gap in gaps(graph, selection):
        called = f"tempsae {gap['step']} {graph.run.path}" + (f" --name {selection}" if selection else "")
        progress.note(f"The {gap['what']} are {gap['state']}. Run `{called}`.")
    return own[0] if len(own) == 1 else out


class _Manifest(Struct):
    finished: bool
    settings: dict[str, str]
    files: dict[str, files.Checksum]


def write_saelens(run: Run, out: Path, overwrite: bool) -> Path:
    if run.dense:
        raise InputError(
            f"{run.path} has a linear dictionary with dense, signed codes, which no SAELens architecture "
            "computes. Export its edges with --format csv or graphml, or read it with `tempsae.load`."
        )
    run.dictionary.require_autoencoder("An export for SAELens")
    identity = {"run": run.identity}
    with folders.claimed(out, folders.EXPORT, identity, overwrite) as finished:
        if finished:
            for name, checksum in folders.read_manifest(out, folders.EXPORT, _Manifest).files.items():
                files.check_content(files.inside(out, name), checksum)
            progress.note(f"{out} is already finished.")
            return out
        saelens.save(out, run.dictionary, run.site)
        checksums = {name: files.checksum_of(out / name) for name in ("cfg.json", "sae_weights.safetensors")}
        checksums[RELATIONS] = files.write_arrays(out / RELATIONS, run.relations.arrays())
        folders.write_manifest(out, folders.EXPORT, _Manifest(True, identity, checksums))
    return out
