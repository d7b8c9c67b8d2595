"""`aggregate`: select the edges that the later commands work on."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from tempsae.base.errors import InputError
from tempsae.graph.options import SelectionName, SelectionOptions
from tempsae.reporting.results import AggregateResult
from tempsae.settings import common
from tempsae.settings.base import About, decisive, options, suggestion
from tempsae.settings.model import ModelOptions
from tempsae.settings.registry import command
from tempsae.settings.text import TextOptions

if TYPE_CHECKING:
    from tempsae.runs.graph import Graph


@dataclass
class AggregateSettings(SelectionOptions, SelectionName, TextOptions, ModelOptions):
    run: common.Run
    _: KW_ONLY
    dense: Annotated[bool, About("Also save aggB as an [n, n] matrix.", incidental=True)] = False
    group_field: Annotated[
        str | None, About("Give the run its groups now, from this field of --data, the text that it was trained on.")
    ] = None

    def check(self) -> None:
        super().check()
        if not self.group_field:
            self.refuse_changed([*decisive(TextOptions), "model"], "without --group-field")
        elif not self.data:
            raise InputError("--group-field reads the run's text again. Name that text with --data.")

    def ranking(self) -> SelectionOptions:
        """Without the options that only say where the groups are."""
        return SelectionOptions(**{option.name: getattr(self, option.name) for option in options(SelectionOptions)})


@dataclass
class SelectionResult(AggregateResult):
    rank: str  # the ranking that was used

    def summary(self) -> str:
        return f"{super().summary()}, by the {self.rank} ranking"


@command(
    "aggregate",
    AggregateSettings,
    "runs/gpt2 --min-lag 2",
    "runs/gpt2 --group legal --against-group wiki --name legal",
    "runs/gpt2 --group legal --group-field domain --data corpus.jsonl --name legal",
    "runs/gpt2 --rank standardised --name paper",
)
def aggregate(settings: AggregateSettings) -> SelectionResult:
    """Max-pool the lags into aggB, and select the top delayed and instantaneous edges."""
    from tempsae.base import devices
    from tempsae.evidence.selection import select
    from tempsae.runs.graph import Graph

    graph = Graph.to_write(settings.run)
    if settings.group_field:
        _add_groups(graph, settings)
    selection = select(graph, settings.name, settings.ranking(), settings.dense, devices.choose(settings.device))
    edges = graph.edges(graph.links(selection.keys))
    return SelectionResult(graph.run.path, edges, graph.run.direction, selection.options["rank"])


def _add_groups(graph: "Graph", settings: AggregateSettings) -> None:
    from tempsae.evidence import grouping
    from tempsae.lm.language_model import LanguageModel
    from tempsae.text.sources import text_of

    grouping.require_text_run(graph.run)
    text = text_of(settings, settings.group_field)
    model = LanguageModel.for_run(graph.run.require_site("aggregate"), settings)
    groups = grouping.find_groups(graph.run, text, model.tokenizer)
    for name in (settings.group, settings.against_group):
        if name is not None and name not in groups.names:  # a wrong field must not be kept
            known = suggestion(name, groups.names)
            raise InputError(f"--group-field {settings.group_field} gives no group {name!r}. {known:.600}")
    grouping.give_groups(graph, groups)
