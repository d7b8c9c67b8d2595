"""The `probe` command: choose the text to read, and gather labels and examples from its codes."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from tempsae import devices, progress
from tempsae.analysis.aggregate import further, selected
from tempsae.batch import Batch
from tempsae.codes import Codes
from tempsae.errors import InputError
from tempsae.features.examples import Collector
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.sequences import groups, tokenise
from tempsae.lm.site import Site
from tempsae.lm.vocabulary import Vocabulary
from tempsae.results import ProbeResult
from tempsae.runs import saved
from tempsae.runs.folder import Run
from tempsae.settings.reading import ProbeSettings
from tempsae.store.reader import Store
from tempsae.text.sources import open_text

_CHUNK_TOKENS = 16_384
_SEEN = "The run's store was made from this text, so training may have seen these examples."


@devices.full_precision()
def probe(settings: ProbeSettings) -> ProbeResult:
    run = Run(settings.run)
    site = run.require_site("probe")
    if settings.data:
        text, chunks = "new text", _encoded(run, settings, _from_text(run, site, settings))
    elif settings.store and (store := _matching_store(site, settings)).identity != run.manifest["settings"].get(
        "store"
    ):
        if store.manifest["settings"]["data"] == run.manifest["data"]:
            progress.warn(_SEEN)
        text, chunks = f"the store {store.path}", _encoded(run, settings, _from_store(store, settings))
    else:
        text, chunks = "held-out text", _first_sequences(run.held_out_codes, settings.prompts)
    selection, chosen = selected(run, settings.top)
    vocabulary = Vocabulary(run.path, site, settings.trust_remote_code)
    collector = Collector(chosen.edges + further(run, selection, chosen.edges), vocabulary, settings.threshold)
    prompts, tokens, started = 0, 0, time.perf_counter()
    for codes in chunks:
        collector.add(codes)
        prompts, tokens = prompts + len(codes.offsets) - 1, tokens + len(codes)
        progress.step("Probing", prompts, settings.prompts if settings.data else None)
    features = collector.features()
    edges, count = collector.edges(features), len(chosen.edges)
    rate = tokens / (time.perf_counter() - started)
    progress.step("Probing", prompts, prompts)
    progress.note(f"Read {prompts:,} prompts of {text}, of the {settings.prompts:,} allowed.")
    result = ProbeResult(
        run.path,
        edges[:count],
        chosen.direction,
        edges[count:],
        features,
        prompts,
        settings.threshold,
        text,
        rate,
    )
    return saved.save(run, "probe", settings, selection, result)


def _first_sequences(chunks: Iterable[Codes], count: int) -> Iterator[Codes]:
    for codes in chunks:
        sequences = min(count, len(codes.offsets) - 1)
        yield codes.take(slice(codes.offsets[sequences]))
        if not (count := count - sequences):
            return


def _matching_store(site: Site, settings: ProbeSettings) -> Store:
    store = Store(str(settings.store))
    if not site.reads_as(store.site):
        raise InputError(
            f"The store holds {store.site or 'an array'}, and the run reads {site}. Extract from the same site."
        )
    return store


def _from_store(store: Store, settings: ProbeSettings) -> Iterator[Batch]:
    ids, device = np.arange(len(store))[: settings.prompts], devices.choose(settings.device)
    return (store.read(group, device) for group in store.grouped(ids, devices.batch_tokens(device)))


def _from_text(run: Run, site: Site, settings: ProbeSettings) -> Iterator[Batch]:
    text = open_text([str(source) for source in settings.data], settings.text_field)  # type: ignore[union-attr]
    documents = text.documents()
    if text.identity == run.manifest["data"] and text.endless:
        progress.note(f"Skipping the {run.manifest['documents']:,} documents that the run's store was made from.")
        documents = islice(documents, run.manifest["documents"], None)
    elif text.identity == run.manifest["data"]:
        progress.warn(_SEEN)
    model = LanguageModel(site, devices.choose(settings.device), settings.trust_remote_code).loaded()
    sequences = islice(tokenise(documents, model.tokenizer, site), settings.prompts)
    return (
        model.batch([one.ids for one in group], [one.document for one in group], run.manifest["outlier_cutoff"])
        for group in groups(sequences, lambda one: len(one.ids), _CHUNK_TOKENS)
    )


def _encoded(run: Run, settings: ProbeSettings, batches: Iterable[Batch]) -> Iterator[Codes]:
    dictionary = run.dictionary.to(devices.choose(settings.device))
    pieces = (Codes.of(batch, dictionary) for batch in batches)
    return map(Codes.joined, groups(pieces, len, _CHUNK_TOKENS))
