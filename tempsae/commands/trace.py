"""`trace`: the relations at work in the user's own sentence. It writes nothing to the run."""

from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.prompt.records import Contribution, Firing, Predicted, contributions
from tempsae.reporting.results import WithEdges
from tempsae.settings import common
from tempsae.settings.base import About, Location
from tempsae.settings.model import ModelOptions
from tempsae.settings.registry import command

_OF_A_CIRCUIT = (".pdf", ".json")


@dataclass
class TraceSettings(ModelOptions):
    run: common.Run
    text: Annotated[str, About("A sentence or a short passage.", verbatim=True)]
    _: KW_ONLY
    top: Annotated[int, About("Contributions to keep, the largest first.", least=1)] = 20
    min_lag: Annotated[
        int, About("Keep contributions from this many tokens back and more. A circuit also has 0.", least=0)
    ] = 1
    out: Annotated[
        Location | None,
        About("Also draw them in this .html file. A circuit's graph may also be a .pdf, or a .json for Neuronpedia."),
    ] = None
    self_edges: Annotated[bool, About("Also list a feature following itself.")] = False
    labels: common.Labels = None

    def check(self) -> None:
        if not self.text.strip():
            raise InputError("The text to trace is empty. Give a sentence, in quotes.")
        if any("\ud800" <= character <= "\udfff" for character in self.text):
            raise InputError("The text to trace is not valid UTF-8. Check the terminal's encoding.")
        if self.out and Path(self.out).suffix.lower() not in (".html", ".htm", *_OF_A_CIRCUIT):
            raise InputError(f"--out must end in .html, or for a circuit in .pdf or .json, which {self.out} does not.")


@dataclass
class TraceResult(WithEdges):
    path: Path  # of the page, or with none, of the run
    text: str  # as the model reads it
    tokens: list[str]  # they join up to `text`. Of several that share a character, the first holds it.
    spans: list[tuple[int, int]]  # each token's whole characters in `text`
    features: list[Firing]  # every one, by position and then by activation
    edges: list[Contribution]
    masked: list[int]  # the positions that the dictionary cannot read, and which so have no features
    predictions: list[Predicted] = field(default_factory=list)  # these two are of a circuit
    paths: list[Contribution] = field(default_factory=list)  # that lead to the predictions' sources

    def summary(self) -> str:
        return f"{len(self.tokens):,} tokens, {len(self.features):,} firings, and {len(self.edges):,} contributions"


@command(
    "trace",
    TraceSettings,
    'runs/gpt2 "She gave it to (him) twice."',
    'runs/gpt2 "It was not only late but wrong." --min-lag 2 --out trace.html',
    in_recipes=False,
)
def trace(settings: TraceSettings) -> TraceResult:
    """Show which features fire in a sentence, and which earlier ones account for them."""
    from tempsae.features import reading
    from tempsae.features.lookup import labelled_graph
    from tempsae.lm.language_model import LanguageModel
    from tempsae.lm.vocabulary import Vocabulary
    from tempsae.prompt import contributions as one_text
    from tempsae.prompt import predictions as one_prompt
    from tempsae.reporting import page, trace_graph, trace_page

    graph = labelled_graph(settings.run, settings.labels)
    run, site = graph.run, graph.run.require_site("trace").moved(settings.model)
    if settings.min_lag > run.weights.tau:
        raise InputError(f"--min-lag {settings.min_lag} is above this run's tau, {run.weights.tau}. Lower it.")
    is_page = Path(settings.out or "").suffix.lower() not in _OF_A_CIRCUIT
    if not (is_page or len(run.blocks) > 1):
        raise InputError(
            f"{run.path} is a run at one block, so --out must end in .html. A circuit has a graph to draw."
        )
    if settings.out:
        (page if is_page else trace_graph).require_replaceable(Path(settings.out))
    model = LanguageModel.for_run(site, settings).loaded(whole=len(run.blocks) > 1)
    codes = reading.from_sentence(run, settings.text, model)
    masked = [position for position, used in enumerate(codes.mask) if not used]
    if not graph.cards:
        progress.note(f"`tempsae probe {run.path}` gives every feature a label.")

    whole = len(codes)
    vocabulary = Vocabulary(run.path, site, settings.trust_remote_code)
    text, spans = vocabulary.passage(codes.tokens.tolist(), range(whole), whole, whole)
    ends = [0, *(end for _, end in spans)]
    predictions, paths = [], []
    if len(run.blocks) > 1:
        firings, edges, largest = one_text.contributions(run, model, codes, settings.min_lag, settings.top, graph.label)
        predictions = one_prompt.predictions(run, model, codes.tokens, firings, vocabulary)
        paths = one_prompt.paths(predictions, largest)
        one_prompt.add_heads(run, model, codes.tokens, edges + paths)
    else:
        wanted = (settings.min_lag, settings.self_edges, settings.top)
        firings, edges = contributions(run.relations, codes.z, *wanted, graph.label)
    for firing in firings:
        firing.layer, firing.id = run.nodes.place(firing.id)
    for edge in edges + paths:
        edge.source_layer, edge.source = run.nodes.place(edge.source)
        edge.target_layer, edge.target = run.nodes.place(edge.target)
    tokens = [text[start:end] for start, end in pairwise(ends)]
    result = TraceResult(
        Path(settings.out or run.path), text, tokens, spans, firings, edges, masked, predictions, paths
    )
    if settings.out:
        drawn = trace_graph.TraceGraph(tokens, firings, paths + edges, predictions)
        if is_page:
            trace_page.write(result.path, tokens, firings, edges, masked, drawn.section() if predictions else "")
        else:
            drawn.write(result.path, site.model)
    return result
