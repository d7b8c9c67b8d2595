"""Writing an export: a dictionary for SAELens, or the selected edges for other tools."""

from pathlib import Path

from msgspec import Struct

from tempsae import progress
from tempsae.artifacts import files, folders
from tempsae.errors import InputError
from tempsae.evidence.selection import Selection
from tempsae.registry import analyses
from tempsae.reporting.edge_files import FORMATS
from tempsae.reporting.naming import Names
from tempsae.runs.folder import RELATIONS, Run
from tempsae.runs.saved import Saved
from tempsae.saes import pretrained
from tempsae.settings.base import Location


def write_edges(run: Run, out: Path, ending: str, labels: Location | None, overwrite: bool) -> Path:
    path, form = out / f"edges.{ending}", FORMATS[ending]
    if path.is_file() and not overwrite and form.signature not in path.read_bytes():
        raise InputError(f"{path} was not written by tempsae. Choose another --out, or replace it with --overwrite.")
    names, saved = Names(run, labels), Saved(run)
    edges = names.on(saved.joined(Selection.read(saved).edges))
    files.write_bytes(path, form.content(edges, names))
    for name, command in analyses().items():
        if command.saves.evidence and command.saves.suits(run) and (state := saved.state(name)) != "current":
            progress.note(f"The result of `tempsae {name} {run.path}` is {state}, so it is left out.")
    return path


class _Manifest(Struct):
    finished: bool
    settings: dict[str, str]
    files: dict[str, files.Seal]


def write_saelens(run: Run, out: Path, overwrite: bool) -> Path:
    if run.dense:
        raise InputError(
            f"{run.path} has a linear dictionary with dense, signed codes, which no SAELens architecture "
            "computes. Export its edges with --format csv or graphml, or read it with `tempsae.load`."
        )
    identity = {"run": run.identity}
    with folders.claimed(out, folders.EXPORT, identity, overwrite) as finished:
        if finished:
            for name, seal in folders.read_manifest(out, folders.EXPORT, _Manifest).files.items():
                files.check_content(files.inside(out, name), seal)
            progress.note(f"{out} is already finished.")
            return out
        pretrained.save(out, run.dictionary, run.site)
        seals = {name: files.seal_of(out / name) for name in ("cfg.json", "sae_weights.safetensors")}
        seals[RELATIONS] = files.write_arrays(out / RELATIONS, run.relations.arrays())
        folders.write_manifest(out, folders.EXPORT, _Manifest(True, identity, seals))
    return out
