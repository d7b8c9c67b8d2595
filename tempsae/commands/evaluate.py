"""`eval`: the dictionary, the relations and each selected edge, on held-out documents."""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Annotated, Any

from tempsae.base.errors import InputError
from tempsae.graph.edge import Recurrence
from tempsae.graph.options import SelectionName, SelectionOptions
from tempsae.reporting.results import AggregateResult
from tempsae.settings import common
from tempsae.settings.base import About
from tempsae.settings.model import ModelOptions
from tempsae.settings.registry import Adds, command


@dataclass
class EvalSettings(ModelOptions, SelectionName):
    run: common.Run
    _: KW_ONLY
    against: Annotated[common.Locations, About("Report which edges recur in this run. May be repeated.")] = ()
    splice_tokens: Annotated[
        int,
        About("The most held-out tokens for cross-entropy recovered. 0 leaves the model unloaded.", least=0),
    ] = 8000
    seed: common.Seed = common.SEED


@dataclass(kw_only=True)
class EvalResult(AggregateResult):
    tokens: int
    documents: int
    explained_variance: float | None  # None for a transcoder
    explained_variance_unmasked: float | None
    l0: float
    dead_share: float
    ce_recovered: float | None = None
    r2: float  # of z_t from earlier tokens. This and `r2_added` score a B refitted without M.
    r2_with_m: float  # of the run's own B and M together
    r2_own_past: float
    r2_previous_token: float | None
    r2_baselines: float | None  # own past and previous token together
    r2_baselines_and_relations: float | None
    r2_added: float | None  # the difference of the last two
    # The next four are about the paper's ranking. Each edge has its own controls.
    split_half_overlap: int | None = None  # delayed edges in the top 100 of both halves
    split_half_overlap_m: int | None = None
    shuffled_max_strength: float | None = None
    weakest_top_strength: float | None  # of the 100th delayed edge, to set beside the shuffled one
    against: list[Recurrence] = field(default_factory=list)
    r2_added_unrepeated: float | None = None  # `r2_added` on the tokens outside repeated passages
    repeated_share: float | None = None  # of the held-out tokens
    m_most_correlated: int | None = None  # selected edges of M whose target is the source's most correlated feature
    m_among_top_three: int | None = None
    ce_tokens: int | None = None  # the sample of them that `ce_recovered` is from

    def summary(self) -> str:
        judged = [edge for edge in self.edges if edge.lag and edge.supported is not None]
        verdict = f"; {sum(bool(edge.supported) for edge in judged)} of {len(judged)} delayed edges hold in that text"
        return f"{self.tokens:,} held-out tokens of {self.documents:,} documents{verdict if judged else ''}"


@command(
    "eval",
    EvalSettings,
    "runs/gpt2",
    "runs/seed-123 --against runs/seed-456",
    adds=Adds(
        ("held-out",),
        "held-out scores, lift intervals and controls",
        lambda run: not (run.planted or run.manifest.blocks),
    ),
)
def evaluate(settings: EvalSettings) -> EvalResult:
    """Measure the dictionary, the relations and each top edge on held-out documents."""
    from tempsae.base import devices
    from tempsae.evidence import contrast, held_out, recurrence, run_scores, selection, splicing
    from tempsae.evidence.controls import Controls
    from tempsae.graph.ranking import weakest_of_top
    from tempsae.lm.language_model import LanguageModel
    from tempsae.runs.folder import Run
    from tempsae.runs.graph import Graph

    graph, device, seed = Graph.to_write(settings.run), devices.choose(settings.device), settings.seed
    run, figures = graph.run, graph.table("figures", "work")
    others = [Run(path) for path in settings.against]  # type: ignore[union-attr]
    for one in (run, *others):
        one.require_one_block()
    if run.planted:
        raise InputError(f"{run.path} came from `synth`, which scores it against the truth. Read its synth.json.")
    if run.manifest.documents == 1:
        raise InputError(f"{run.path} has one document, so none is held out. Extract several, and train again.")
    run_scores.require_room(run, device)
    links = selection.selected(graph, settings.name)
    chosen = selection.shown(graph, settings.name)
    options = SelectionOptions(**chosen.options)
    against = recurrence.add_recurrence(graph, links, others, chosen.identity) if others else []

    # The run as a whole.
    found = vars(run.manifest.quality).copy()
    if (site := run.site) and (tokens := settings.splice_tokens) and not run.dictionary.transcodes:
        found |= figures.once(
            "splicing", {"tokens": tokens}, lambda: splicing.figures(run, LanguageModel.for_run(site, settings), tokens)
        )
        found |= figures.once(
            "splicing sample", {"tokens": tokens}, lambda: splicing.sample_size(run.held_out_codes, tokens)
        )
    found |= figures.once("scores", {"seed": seed}, lambda: run_scores.run_scores(run, device, seed))

    # Each edge.
    held_out.add_counts(graph, links)
    held_out.add_tests(graph, links)
    of_m = graph.fill(
        "correlation", [link for link in links if not link.lag], {}, partial(held_out.correlation_rows, run)
    )
    if options.group and options.against_group:
        contrast.add_contrast(graph, links, options.group, options.against_group)

    # The selection as a whole.
    own: dict[str, Any] = {"weakest_top_strength": weakest_of_top(run.relations, options)}
    own["m_most_correlated"] = sum(row["correlation_rank"] == 1 for row in of_m)
    own["m_among_top_three"] = sum(row["correlation_rank"] <= 3 for row in of_m)
    if run.manifest.relations == "refit":
        controls = Controls(graph, device, seed)
        graph.fill("controls", links, {"seed": seed}, controls.rows)
        own |= controls.of_the_papers_ranking(options)
    figures.add({"seed": seed}, {chosen.identity: own}, overwrite=True)
    return EvalResult(run.path, graph.edges(links), run.direction, **found | own, against=against)
