"""`intervene`: a causal test of each selected delayed edge, or of the pairs that are named."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal

from tempsae.base.errors import InputError
from tempsae.graph.edge import MODES, Mode
from tempsae.graph.keys import Pair
from tempsae.graph.options import SelectionName
from tempsae.reporting.results import AggregateResult
from tempsae.settings import common
from tempsae.settings.base import About
from tempsae.settings.model import ModelOptions
from tempsae.settings.registry import Adds, command


@dataclass
class InterveneSettings(ModelOptions, SelectionName):
    run: common.Run
    _: KW_ONLY
    mode: Annotated[
        Literal["auto", "patch", "ablate", "steer"],
        About(
            "patch removes the source with the text fixed, and is the most sensitive. ablate removes it and lets "
            "the model write. steer adds it to random prompts. auto is patch where the site allows it, else ablate. "
            "A circuit has only ablate, and keeps its text fixed."
        ),
    ] = "auto"
    edge: Annotated[
        Sequence[str],
        About("Test SOURCE:TARGET, with :LAG or :LOW-HIGH if you like, and not the selection. May be repeated."),
    ] = ()
    top: common.SelectedTop = None
    samples: Annotated[
        int, About("Prompts for each edge to steer, or the most places to patch or ablate.", least=4, most=100_000)
    ] = 64
    strength: Annotated[
        float,
        About("The steering length, as a multiple of the source's largest activation.", least=1e-6),
    ] = 1.5
    error_rate: Annotated[
        float,
        About(
            "For steer, the chance of passing any edge that has no effect. Otherwise, the expected share of passes "
            "that have none.",
            least=1e-6,
            most=0.5,
        ),
    ] = 0.05
    least_effect: Annotated[
        float, About("The share of the target's activation that a pass's interval must lie beyond.", least=0, most=1)
    ] = common.LEAST_EFFECT
    seed: common.Seed = common.SEED
    batch_size: Annotated[
        int | None, About("Tokens in a forward pass. By default it suits the device.", least=1, incidental=True)
    ] = None
    exact: common.Exact = False

    def check(self) -> None:
        if self.mode != "steer":
            self.refuse_changed(("strength",), f"with --mode {self.mode}")
        if self.edge:
            self.refuse_changed(("top",), "beside --edge")
        self.pairs()

    def pairs(self) -> list[Pair]:
        return list(dict.fromkeys(map(Pair.parse, self.edge)))


@dataclass(kw_only=True)
class InterveneResult(AggregateResult):
    tested: int
    passed: int
    error_rate: float
    samples: int
    mode: Mode
    failed: int
    inconclusive: int
    least_effect: float
    precisions: list[str] = field(default_factory=list)  # of the model's products
    # In a circuit, shares of the gain from context: that these edges' targets give back, and that the edges do.
    listed_targets: float | None = None
    listed_edges: float | None = None

    def summary(self) -> str:
        rate = "an error rate of {:g} over all of them" if self.mode == "steer" else "a false discovery rate of {:g}"
        shares = ""
        if self.listed_edges is not None:
            shares = f"; they account for {self.listed_edges:.0%} of the gain from context"
            shares += f", and their targets for {self.listed_targets:.0%}"
        return (
            f"{self.passed} of {self.tested} edges pass {self.mode} by over {100 * self.least_effect:g}% "
            f"(fail: {self.failed}, inconclusive: {self.inconclusive}), from up to {self.samples} samples each "
            f"and at {rate.format(self.error_rate)}{shares}"
        )


@command(
    "intervene",
    InterveneSettings,
    "runs/gpt2",
    "runs/gpt2 --mode ablate --edge 12:34:2-6",
    adds=Adds(MODES, "causal tests", lambda run: run.site is not None, causal=True),
)
def intervene(settings: InterveneSettings) -> InterveneResult:
    """Remove or add each delayed edge's source in the model, and test whether its target follows."""
    from tempsae.causal.experiment import Experiment
    from tempsae.evidence import held_out, selection
    from tempsae.evidence.methods import method_for
    from tempsae.lm.language_model import LanguageModel
    from tempsae.runs.graph import Graph

    graph = Graph.to_write(settings.run)
    run, model = graph.run, LanguageModel.for_run(graph.run.require_site("intervene"), settings)
    kind, mode = method_for(run, None if settings.mode == "auto" else settings.mode)
    method = kind(run, model, mode, settings.samples, settings.seed, settings.strength, settings.batch_size)
    method.check([])
    experiment = Experiment(graph, method, settings.exact)
    if settings.edge:
        graph.require_selection(settings.name)
        links = list(filter(run.weights.is_testable, selection.named(graph, settings.pairs(), name=settings.name)))
        if len(links) < len(settings.pairs()) and any(pair.lags == (0, 0) for pair in settings.pairs()):
            raise InputError("--edge needs a lag of 1 or more here: at one token, an edit only measures an overlap.")
        held_out.add_counts(graph, links)
    else:
        links = selection.selected(graph, settings.name, settings.top)

    tests = experiment.test(list(filter(run.weights.is_testable, links)), settings.error_rate, settings.least_effect)
    figures = experiment.follow_up(links, listed=not settings.edge)
    edges = graph.edges(links)
    for edge in edges:
        if mode in edge.tests:
            edge.adopt_test(mode)  # this result is about this mode
    verdicts = Counter(test.verdict for test in tests)
    return InterveneResult(
        run.path,
        edges,
        run.direction,
        tested=len(tests),
        passed=verdicts["pass"],
        failed=verdicts["fail"],
        inconclusive=verdicts["inconclusive"],
        error_rate=settings.error_rate,
        least_effect=settings.least_effect,
        samples=settings.samples,
        mode=mode,
        precisions=experiment.precisions(links),
        **figures,
    )
