"""`aggregate`: select the edges that the later commands work on."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from tempsae.edges import AggregateResult
from tempsae.registry import Saves, command
from tempsae.settings import common
from tempsae.settings.base import About
from tempsae.settings.selection import SelectionName, SelectionOptions


@dataclass
class AggregateSettings(SelectionOptions, SelectionName):
    run: common.Run
    _: KW_ONLY
    dense: Annotated[bool, About("Also save aggB as an [n, n] matrix.", incidental=True)] = False


@command("aggregate", AggregateSettings, "runs/gpt2", "runs/gpt2 --min-lag 3 --top 50", saves=Saves(("edges",)))
def aggregate(settings: AggregateSettings) -> AggregateResult:
    """Max-pool the lags into aggB, and rank the top edges of aggB and M."""
    from tempsae.evidence.selection import Selection
    from tempsae.runs.folder import Run
    from tempsae.runs.saved import Saved

    run = Run(settings.run)
    return Selection.choose(run, settings).save(Saved(run, settings.name), settings.dense)
