"""`report`: one HTML file that holds its own data, styles and scripts."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from tempsae import progress
from tempsae.errors import InputError
from tempsae.registry import command
from tempsae.settings import common
from tempsae.settings.base import About, Location
from tempsae.settings.selection import SelectionName


@dataclass
class ReportSettings(SelectionName):
    runs: Annotated[common.Locations, About("Runs' folders, or -. Later runs add their training curves.")]
    _: KW_ONLY
    out: Annotated[Location | None, About("The HTML file. By default report.html in the first run.")] = None
    labels: common.Labels = None

    def check(self) -> None:
        if not self.runs:
            raise InputError("Nothing to report on. Give at least one RUN.")


@dataclass
class Written:
    """What `report` and `export` return."""

    path: Path

    def summary(self) -> str:
        return str(self.path)


@command("report", ReportSettings, "runs/gpt2", "runs/seed-123 runs/seed-456 --out seeds.html")
def report(settings: ReportSettings) -> Written:
    """Write one HTML file to explore the edges and their evidence."""
    from tempsae.artifacts import folders
    from tempsae.reporting import curves, page
    from tempsae.reporting.contents import contents, unfinished
    from tempsae.runs.folder import Run

    paths = [Path(location) for location in settings.runs]  # type: ignore[union-attr]
    runs = curves.of_runs(paths)
    page.require_replaceable(out := Path(settings.out or paths[0] / "report.html"))
    name, finished = paths[0].resolve().name, folders.finished(paths[0], folders.RUN)
    data = contents(Run(paths[0]), name, settings.labels) if finished else unfinished(name)
    page.write(out, data | {"runs": runs})
    for gap in data["missing"]:
        progress.note(f"The report lacks {gap['what']}: the result of `tempsae {gap['step']}` is {gap['state']}.")
    return Written(out)
