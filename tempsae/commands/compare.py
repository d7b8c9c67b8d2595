"""`compare`: whether the selected edges recur in other seeds, widths, blocks, models or checkpoints."""

from dataclasses import dataclass
from typing import Annotated

from tempsae.base.errors import InputError
from tempsae.graph.edge import Recurrence
from tempsae.graph.options import SelectionName
from tempsae.reporting.results import AggregateResult
from tempsae.settings import common
from tempsae.settings.base import About
from tempsae.settings.registry import command


@dataclass
class CompareSettings(SelectionName):
    run: common.Run
    others: Annotated[common.Locations, About("Runs that read some of the same text. They are only read.")]

    def check(self) -> None:
        if not self.others:
            raise InputError("Nothing to compare with. Give another run, or in a recipe, `others` or a grid.")


@dataclass
class CompareResult(AggregateResult):
    runs: list[Recurrence]

    def selected(self) -> str:
        return super().summary()

    def summary(self) -> str:
        counts = []
        for one in self.runs:
            left_out = f" ({one.not_weighed:,} not weighed there)" if one.not_weighed else ""
            counts.append(f"{one.delayed:,} and {one.instantaneous:,} in {one.run}{left_out}")
        return f"Of {self.selected()}, these recur: {'; '.join(counts)}"


@command("compare", CompareSettings, "runs/seed-123 runs/seed-456", "runs/final runs/step512 runs/step8000")
def compare(settings: CompareSettings) -> CompareResult:
    """Find each selected edge's counterpart in other runs, and count those that recur."""
    from tempsae.evidence import recurrence, selection
    from tempsae.runs.folder import Run
    from tempsae.runs.graph import Graph

    graph = Graph.to_write(settings.run)
    others = [Run(path) for path in settings.others]  # type: ignore[union-attr]
    for other in others:
        if type(other.weights) is not type(graph.run.weights):
            raise InputError(
                f"One of {graph.run.path} and {other.path} is a circuit, whose weights cannot be set beside a run's. "
                "Compare circuits with circuits, and runs with runs."
            )
    links = selection.selected(graph, settings.name)
    totals = recurrence.add_recurrence(graph, links, others, selection.shown(graph, settings.name).identity)
    return CompareResult(graph.run.path, graph.edges(links), graph.run.direction, totals)
