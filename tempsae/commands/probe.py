"""`probe`: labels for the selected edges' features, and passages for both."""

import time
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from tempsae import progress
from tempsae.edges import AggregateResult, Edge, Feature, Passages
from tempsae.errors import InputError
from tempsae.registry import Saves, command
from tempsae.settings import common
from tempsae.settings.base import About, Location, decisive
from tempsae.settings.model import ModelOptions
from tempsae.settings.selection import SelectionName
from tempsae.settings.text import TextOptions


@dataclass
class ProbeSettings(TextOptions, ModelOptions, SelectionName):
    always_recorded = "top prompts threshold data text_field store"

    run: common.Run
    _: KW_ONLY
    top: common.SelectedTop = None
    prompts: Annotated[int, About("The most sequences to read.", least=1)] = 10_000
    threshold: Annotated[float, About("The activation, in the model's units, that an example must pass.", least=0)] = (
        3.0
    )
    store: Annotated[Location | None, About("Read this store instead of the run's held-out text.", outside=True)] = None

    def check(self) -> None:
        if self.data and self.store:
            raise InputError("--data and --store both name the text to read. Give one of them.")
        if not self.data:
            self.refuse_changed(decisive(TextOptions), "without --data")


@dataclass
class ProbeResult(AggregateResult):
    further: list[Edge]  # the top edges at longer lags, which the selection left out
    features: list[Feature]
    prompts: int
    threshold: float
    text: str  # what was read, as a phrase
    tokens_per_second: float

    def summary(self) -> str:
        faint = sum(not feature.above_threshold for feature in self.features)
        return (
            f"{len(self.features):,} features read in {self.prompts:,} prompts "
            f"({self.text}); {faint:,} never passed the threshold of {self.threshold:g}"
        )


@command(
    "probe",
    ProbeSettings,
    "runs/gpt2",
    "runs/gpt2 --data notes.txt --threshold 2",
    saves=Saves(("probe",), (Passages,), "labels and examples", lambda run: run.site is not None),
)
def probe(settings: ProbeSettings) -> ProbeResult:
    """Label every feature, and find examples of each selected edge."""
    from tempsae import devices
    from tempsae.evidence.selection import Selection
    from tempsae.features import reading
    from tempsae.features.cards import ensure_cards
    from tempsae.features.examples import Collector
    from tempsae.lm.unembedding import unembedding
    from tempsae.lm.vocabulary import Vocabulary
    from tempsae.runs.folder import Run
    from tempsae.runs.saved import Saved
    from tempsae.store.reader import Store

    run = Run(settings.run)
    site = run.require_site("probe").moved(settings.model)
    saved, limit, device = Saved.writable(run, settings.name), settings.prompts, devices.choose(settings.device)
    if settings.data:
        new = settings.open_text()
        text, chunks = "new text", reading.from_text(run, new, limit, settings.language_model(site))
    elif settings.store and (store := Store(settings.store)).identity != run.manifest.settings.get("store"):
        text, chunks = f"the store {store.path}", reading.from_store(run, store, limit, device)
    else:
        text, chunks = "held-out text", reading.from_held_out(run, limit)
    selection = Selection.ensure(saved, settings.top)
    edges, count = selection.edges + selection.further(run), len(selection.edges)

    vocabulary = Vocabulary(run.path, site, settings.trust_remote_code)
    cards = ensure_cards(run, vocabulary, lambda: unembedding(site, settings.trust_remote_code), device)

    collector = Collector(edges, vocabulary, settings.threshold)
    prompts, tokens, started = 0, 0, time.perf_counter()
    for codes in chunks:
        collector.add(codes)
        prompts, tokens = prompts + len(codes.offsets) - 1, tokens + len(codes)
        progress.step("Probing", prompts, limit if settings.data else None)
    features = collector.features(cards)
    edges = list(map(Edge.joined, edges, collector.passages(features)))
    figures = (prompts, settings.threshold, text, tokens / (time.perf_counter() - started))
    progress.step("Probing", prompts, prompts)
    progress.note(f"Read {prompts:,} prompts of {text}, of the {limit:,} allowed.")
    result = ProbeResult(run.path, edges[:count], selection.direction, edges[count:], features, *figures)
    return saved.save(
        "probe", settings, selection.options.essential(), result, _with_earlier(result, saved.result("probe"))
    )


def _with_earlier(new: ProbeResult, earlier: ProbeResult | None) -> ProbeResult:
    """What is stored. A probe of little text, or of few edges, does not wipe out passages that it has no match for."""
    if earlier is None:
        return new

    def richer(old: list[Any], fresh: list[Any], key: str, passages: str) -> list[Any]:
        best = {getattr(one, key): one for one in old}
        for one in fresh:
            if len(getattr(one, passages)) >= len(getattr(best.get(getattr(one, key), one), passages)):
                best[getattr(one, key)] = one
        return list(best.values())

    return replace(
        new,
        edges=richer(earlier.edges, new.edges, "key", "examples"),
        further=richer(earlier.further, new.further, "key", "examples"),
        features=richer(earlier.features, new.features, "id", "contexts"),
    )
