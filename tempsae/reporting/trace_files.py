"""The file that `trace --out` writes: a page, a PDF, or Neuronpedia's JSON."""

from pathlib import Path

from tempsae.artifacts import files
from tempsae.base.errors import InputError
from tempsae.prompt import neuronpedia
from tempsae.prompt.records import Trace
from tempsae.prompt.removals import Removals
from tempsae.reporting import page, trace_page
from tempsae.runs.folder import Run

_SIGNATURES = (b"/Creator (tempsae ", b'"name": "tempsae"')


def require_replaceable(out: Path) -> None:
    if out.suffix.lower() not in (".pdf", ".json"):
        page.require_replaceable(out)
    elif out.is_dir() or (
        out.is_file() and out.stat().st_size and not any(one in out.read_bytes() for one in _SIGNATURES)
    ):
        raise InputError(f"{out} was not written by tempsae, so it is not replaced. Choose another --out.")


def write(out: Path, run: Run, trace: Trace, removals: Removals) -> None:
    from tempsae.reporting import diagram_drawing, trace_diagram

    run.require_unchanged()
    match out.suffix.lower():
        case ".json":
            files.write_json(out, neuronpedia.graph(out.stem, run, trace, removals))
        case ".pdf":
            files.write_bytes(out, diagram_drawing.pdf(trace_diagram.diagram(trace)))
        case _:
            files.write_bytes(out, trace_page.page(trace))
