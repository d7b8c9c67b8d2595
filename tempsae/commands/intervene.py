"""`intervene`: a causal test of each selected delayed edge."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from tempsae import progress
from tempsae.edges import AggregateResult, CausalTest
from tempsae.registry import Saves, command
from tempsae.settings import common
from tempsae.settings.base import About
from tempsae.settings.model import ModelOptions
from tempsae.settings.selection import SelectionName


@dataclass
class InterveneSettings(ModelOptions, SelectionName):
    always_recorded = "top samples strength error_rate seed"

    run: common.Run
    _: KW_ONLY
    top: common.SelectedTop = None
    samples: Annotated[int, About("Prompts for each edge, each steered once and controlled once.", least=4)] = 64
    strength: Annotated[
        float,
        About("The steering length, as a multiple of the source's largest activation.", least=1e-6),
    ] = 1.5
    error_rate: Annotated[float, About("The chance of passing any edge that has no effect.", least=1e-6, most=0.5)] = (
        0.05
    )
    seed: common.Seed = common.SEED


@dataclass
class InterveneResult(AggregateResult):
    tested: int
    passed: int
    error_rate: float
    samples: int

    def summary(self) -> str:
        return (
            f"{self.passed} of {self.tested} delayed edges pass, with {self.samples} samples each "
            f"and an error rate of {self.error_rate:g} over all of them"
        )


@command(
    "intervene",
    InterveneSettings,
    "runs/gpt2 --top 20",
    saves=Saves(("intervene",), (CausalTest,), "steering tests", lambda run: run.site is not None),
)
def intervene(settings: InterveneSettings) -> InterveneResult:
    """Steer each top delayed edge's source, and test whether its target follows."""
    from tempsae.evidence.selection import Selection
    from tempsae.evidence.steering import Steering, judge
    from tempsae.runs.folder import Run
    from tempsae.runs.saved import Saved

    run = Run(settings.run)
    site, saved = run.require_site("intervene"), Saved.existing(run, settings.name)
    run.dictionary.require_autoencoder("`intervene`")
    (model := settings.language_model(site)).require_cache()
    selection = Selection.ensure(saved, settings.top)
    delayed, tested = [edge for edge in selection.edges if edge.lag], []
    if delayed:
        longest = max(edge.lag for edge in delayed)
        steering = Steering(run, model, longest, settings.samples, settings.strength, settings.seed)
        for edge in delayed:
            tested.append(edge.joined(judge(edge, steering.differences(edge), settings.error_rate, len(delayed))))
            progress.step("Steering", len(tested), len(delayed))
    figures = (len(tested), sum(edge.verdict == "pass" for edge in tested), settings.error_rate, settings.samples)
    result = InterveneResult(run.path, tested + selection.edges[len(tested) :], selection.direction, *figures)
    return saved.save("intervene", settings, selection.options.essential(), result)
