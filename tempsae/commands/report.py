"""`report`: one HTML file that holds its own data, styles and scripts."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.graph.options import SelectionName
from tempsae.reporting.results import Written
from tempsae.settings import common
from tempsae.settings.base import About, Location
from tempsae.settings.registry import command

# Endings that ask for something else, and the format of `export` that comes nearest.
_EXPORTED = dict.fromkeys((".pdf", ".svg", ".eps", ".ps", ".png", ".jpg", ".jpeg"), "figures") | {
    ".tex": "latex",
    ".csv": "csv",
    ".graphml": "graphml",
}


@dataclass
class ReportSettings(SelectionName):
    runs: Annotated[common.Locations, About("Runs' folders, or -. Later runs add their training curves.")]
    _: KW_ONLY
    out: Annotated[
        Location | None, About("The HTML file. By default report.html in the first run, or in the --name's folder.")
    ] = None
    labels: common.Labels = None

    def check(self) -> None:
        if not self.runs:
            raise InputError("Nothing to report on. Give at least one RUN.")
        if self.out and (form := _EXPORTED.get(ending := Path(self.out).suffix.lower())):
            raise InputError(
                f"A report is an HTML page, not a {ending} file. End --out in .html, or use `export --format {form}`."
            )


@command("report", ReportSettings, "runs/gpt2", "runs/seed-123 runs/seed-456 --out seeds.html")
def report(settings: ReportSettings) -> Written:
    """Write one HTML file to explore the edges and their evidence."""
    from tempsae.features.lookup import labelled_graph
    from tempsae.reporting import curves, page
    from tempsae.reporting.contents import contents, unfinished
    from tempsae.runs.folder import Run, warn_of_equal_weights

    paths = [Path(location) for location in settings.runs]  # type: ignore[union-attr]
    runs, name = curves.of_runs(paths), paths[0].resolve().name
    warn_of_equal_weights([Run(path) for path, run in zip(paths, runs, strict=True) if run["finished"]])
    graph = labelled_graph(paths[0], settings.labels, settings.name) if settings.name or runs[0]["finished"] else None
    out = Path(settings.out or paths[0] / (graph.folder(settings.name) if graph else "") / "report.html")
    page.require_replaceable(out)
    data = contents(graph, name, settings.name) if graph else unfinished(name)
    if graph:
        graph.run.require_unchanged()
    page.write(out, data | {"runs": runs, "curves": curves.TITLES})
    first = data["selections"][0]
    for gap in first["missing"]:
        called = f"tempsae {gap['step']}" + (f" --name {first['name']}" if first["name"] else "")
        progress.note(f"The report's {gap['what']} are {gap['state']}. Run `{called}`.")
    return Written(out)
