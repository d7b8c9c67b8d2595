"""`trace`: the mechanism at work in the user's own sentence. It writes nothing to the run."""

from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

from tempsae.base.errors import InputError
from tempsae.prompt.options import PromptOptions
from tempsae.prompt.records import Trace
from tempsae.reporting.results import WithEdges
from tempsae.settings import common
from tempsae.settings.base import About, Location
from tempsae.settings.model import ModelOptions
from tempsae.settings.registry import command


@dataclass
class TraceSettings(PromptOptions, ModelOptions):
    run: common.Run
    text: Annotated[str, About("A sentence or a short passage.", verbatim=True)]
    _: KW_ONLY
    out: Annotated[Location | None, About("Also draw it in this .html or .pdf, or write a .json for Neuronpedia.")] = (
        None
    )
    labels: common.Labels = None

    def check(self) -> None:
        super().check()
        if not self.text.strip():
            raise InputError("The text to trace is empty. Give a sentence, in quotes.")
        if any("\ud800" <= character <= "\udfff" for character in "".join([self.text, *self.answer])):
            raise InputError("The text to trace is not valid UTF-8. Check the terminal's encoding.")
        if self.out and Path(self.out).suffix.lower() not in (".html", ".htm", ".pdf", ".json"):
            raise InputError(f"--out must end in .html, .pdf or .json, which {self.out} does not.")


@dataclass
class TraceResult(Trace, WithEdges):
    path: Path  # of the page, or with none, of the run

    __repr__ = WithEdges.__repr__

    def summary(self) -> str:
        found = f"{len(self.tokens):,} tokens, {len(self.features):,} firings, and {len(self.edges):,} contributions"
        return found + f", from a shortlist of {self.removals:,} removals" * self.shortlisted


@command(
    "trace",
    TraceSettings,
    'runs/circuit "The keys near the door" --answer are --out keys.html',
    'runs/circuit "The keys near the door" --remove 1/83 --set 1/83@-1=2.5',
    'runs/gpt2 "It was not only late but wrong." --min-lag 2 --out trace.html',
    in_recipes=False,
)
def trace(settings: TraceSettings) -> TraceResult:
    """Show what a sentence's next word rests on, and edit its features."""
    from tempsae.features.lookup import labelled_graph
    from tempsae.lm.language_model import LanguageModel
    from tempsae.lm.vocabulary import Vocabulary
    from tempsae.prompt import tracing
    from tempsae.reporting import trace_files

    graph = labelled_graph(settings.run, settings.labels)
    run, site = graph.run, graph.run.require_site("trace").moved(settings.model)
    tracing.check(run, settings)
    if settings.out:
        trace_files.require_replaceable(Path(settings.out))
    model = LanguageModel.for_run(replace(site, centred=False), settings)  # each block centres for itself
    vocabulary = Vocabulary(run.path, site, settings.trust_remote_code)
    found, removals = tracing.traced(graph, model, vocabulary, settings.text, settings)
    if settings.out:
        trace_files.write(Path(settings.out), run, found, removals)
    return TraceResult(path=Path(settings.out or run.path), **vars(found))
