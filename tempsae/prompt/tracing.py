"""One prompt's graph, by real edits.

1. Read the prompt, and apply the user's edits (`state.py`, `edits.py`).
2. Remove each firing, error and embedding in turn (`removals.py`), or if they are too many, some (`shortlist.py`).
3. From what is lost, take each word's sources (`predictions.py`), and the edges that lead to them (`edges.py`).
4. Swap heads, to find those that carry each (`heads.py`).
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.editing.engine import Engine
from tempsae.features import reading
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.vocabulary import Vocabulary
from tempsae.prompt import edges, edits, heads, predictions, shortlist
from tempsae.prompt.options import PromptOptions
from tempsae.prompt.records import Predicted, Trace
from tempsae.prompt.removals import Removals, remove_each
from tempsae.prompt.state import Layer, PromptState
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph


def check(run: Run, options: PromptOptions) -> None:
    """All that can be refused before the model is loaded."""
    if options.min_lag > run.weights.tau:
        raise InputError(f"--min-lag {options.min_lag} is above this run's tau, {run.weights.tau}. Lower it.")
    for edit in options.asked_edits():
        layer, _ = edits.feature_of(edit, run)
        run.dictionaries[layer].require_autoencoder(edit.spelled)


def traced(
    graph: Graph, model: LanguageModel, vocabulary: Vocabulary, text: str, options: PromptOptions
) -> tuple[Trace, Removals]:
    run, plain = graph.run, _read(graph, model, text)
    whole = len(plain.tokens)
    text, spans = vocabulary.passage(plain.tokens.tolist(), range(whole), whole, whole)
    tokens = [text[start:end] for start, end in pairwise([0, *(end for _, end in spans)])]
    asked = options.asked_edits()
    prompt = edits.edited(plain, asked, run, tokens) if asked else plain
    answers = [predictions.answer_token(plain, text, answer, vocabulary) for answer in options.answer]

    transcodes = any(dictionary.transcodes for dictionary in run.dictionaries.values())
    most = 0 if transcodes else options.removals
    words, removals = _explained(prompt, answers, vocabulary, most, with_firings=True)
    paths, inflows = edges.paths(removals, words)
    if len(run.blocks) > 1:
        largest = edges.by_removal(removals, options)
        heads.add_to_edges(prompt, largest + paths)
    else:
        largest = edges.by_relations(prompt, run.relations, options)

    later = next(iter(prompt.blocks.values())).site.point.attention_until(heads.end_of(prompt))
    trace = Trace(
        text=text,
        tokens=tokens,
        spans=spans,
        features=prompt.firings,
        edges=largest,
        masked=np.flatnonzero(~prompt.is_read).tolist(),
        predictions=words,
        paths=paths,
        inflows=inflows,
        removals=int(removals.is_tried.sum()),
        shortlisted=not removals.is_tried.all(),
    )
    if asked:
        trace.edits = edits.made(plain, prompt)
        trace.unedited, others = _explained(plain, answers, vocabulary, most, with_firings=False)
        trace.shortlisted |= not others.is_tried.all()
        trace.next_tokens = edits.next_tokens(plain, prompt, answers, vocabulary)
        trace.changed_features = edits.changed_features(plain, prompt, options.top)
        trace.changed_heads = edits.changed_heads(plain, prompt, later)
    if why_no_heads := prompt.engine.attention.why_not(later):
        progress.warn(why_no_heads)
    caveats = [_untried(trace, len(prompt.parts), transcodes), why_no_heads]
    trace.caveats = [caveat for caveat in caveats if caveat]
    return trace, removals


def _read(graph: Graph, model: LanguageModel, text: str) -> PromptState:
    run = graph.run
    codes = reading.from_sentence(run, text, model.loaded(whole=True))
    if not graph.cards:
        progress.note(f"`tempsae probe {run.path}` gives every feature a label.")

    def label(layer: Layer, feature: int) -> str | None:
        return graph.label(run.nodes.first(layer) + feature)

    # Which tokens are read is settled here, so that no edit can push one over the cutoff.
    blocks = {layer: replace(run.block(layer, model.device), cutoff=np.inf) for layer in run.blocks}
    return PromptState(Engine(model), codes.tokens, np.asarray(codes.mask, bool), blocks, label, edits={})


def _explained(
    prompt: PromptState, answers: Sequence[int], vocabulary: Vocabulary, most: int | None, with_firings: bool
) -> tuple[list[Predicted], Removals]:
    words = predictions.words_to_explain(prompt, answers)
    removals = remove_each(prompt, shortlist.to_try(prompt, words, most), words, with_firings)
    for number, firing in enumerate(prompt.firings):
        firing.answer_effect = float(removals.on_words[number, 0]) if removals.is_tried[number] else None
    found = predictions.predicted(removals, words, vocabulary)
    heads.add_to_words(prompt, found, words)
    return found, removals


def _untried(trace: Trace, parts: int, transcodes: bool) -> str | None:
    if transcodes:
        return "No sources are given: a transcoder's features cannot be removed at the site where they are read."
    if not trace.removals:
        return "No removals were tried, so no sources are given."
    if trace.shortlisted:
        return (
            f"Estimates shortlisted {trace.removals:,} of the {parts:,} firings, errors and embeddings for removal. "
            f"Every size was measured, but a source or an edge may be missing. --removals {parts} tries them all."
        )
    return None
