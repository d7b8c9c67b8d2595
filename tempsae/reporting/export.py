"""The `export` command: a dictionary for SAELens, or the selected edges for other tools."""

from pathlib import Path

from tempsae import progress
from tempsae.analysis.aggregate import selected
from tempsae.artifacts import files, folders
from tempsae.errors import InputError
from tempsae.reporting.edge_files import FORMATS
from tempsae.reporting.naming import Names
from tempsae.results import Written
from tempsae.runs import saved
from tempsae.runs.folder import RELATIONS, Run
from tempsae.saes import pretrained
from tempsae.settings.reading import ExportSettings


def export(settings: ExportSettings) -> Written:
    run, out = Run(settings.run), Path(settings.out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and `export` writes into a folder. Choose another --out.")
    return Written((_saelens if settings.format == "saelens" else _edges)(run, out, settings))


def _edges(run: Run, out: Path, settings: ExportSettings) -> Path:
    path, form = out / f"edges.{settings.format}", FORMATS[settings.format]
    if path.is_file() and not settings.overwrite and form.signature not in path.read_bytes():
        raise InputError(f"{path} was not written by tempsae. Choose another --out, or replace it with --overwrite.")
    names = Names(run, settings.labels)
    edges = names.on(saved.with_evidence(run, selected(run)[1].edges))
    files.write_bytes(path, form.content(edges, names))
    for command in filter(run.supports, saved.COMMANDS):
        if (state := saved.state(run, command)) != "current":
            progress.note(f"The result of `tempsae {command} {run.path}` is {state}, so it is left out.")
    return path


def _saelens(run: Run, out: Path, settings: ExportSettings) -> Path:
    if run.dictionary.dense:
        raise InputError(
            f"{run.path} has a linear dictionary with dense, signed codes, which no SAELens architecture "
            "computes. Export its edges with --format csv or graphml, or read it with `tempsae.load`."
        )
    identity = {"run": run.identity}
    with folders.claimed(out, folders.EXPORT, identity, settings.overwrite) as earlier:
        if earlier["finished"]:
            for name, seal in earlier["files"].items():
                files.check_content(files.inside(out, name), seal)
            progress.note(f"{out} is already finished.")
            return out
        pretrained.save(out, run.dictionary, run.site)
        seals = {name: files.seal_of(out / name) for name in ("cfg.json", "sae_weights.safetensors")}
        seals[RELATIONS] = files.write_arrays(out / RELATIONS, run.relations.arrays())
        folders.write_manifest(out, folders.EXPORT, {"finished": True, "settings": identity, "files": seals})
    return out
