"""The text whose codes a circuit keeps: all that is held out from every run, and a sample of the training text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tempsae.base.chunks import chunked
from tempsae.base.errors import InputError
from tempsae.circuits.firings import turns
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.sequences import Tokens, tokenise
from tempsae.runs.folder import Run
from tempsae.runs.repeats import PASSAGE, repeated
from tempsae.sequences.codes import Codes
from tempsae.text.sources import Text

SAMPLE_TOKENS = 250_000  # of training text, from which features are labelled


class Candidate(NamedTuple):
    """Text that may be held out."""

    codes: Codes  # with no features
    data: list[dict[str, Any]] | None  # the fingerprints of its sources
    limit: int | None = None  # its store's documents, if their choice depended on how many were read


def held_out(runs: Sequence[Run], more: Sequence[Candidate] = ()) -> Codes:
    """The runs' held-out documents and `more`, less those that any run trained on. They are numbered anew.

    The runs may have read different amounts of a text, or different texts that overlap, so this goes by content: a
    document is left out if most of it lies in passages of their training text. What remains of such passages is marked.
    """
    last = runs[-1].require_site("circuit")
    cut_alike = [run for run in runs if run.site and (run.site.context, run.site.bos) == (last.context, last.bos)]
    candidates = [
        Candidate(replace(_tokens(run.held_out_codes), repeated=None), run.manifest.data, _limit(run))
        for run in reversed(cut_alike)
    ]
    candidates += more
    allowed = [one.codes.take(np.flatnonzero(~_may_be_trained_on(one, runs))) for one in candidates]
    training = [_tokens(run.training_codes) for run in runs]
    openings = [run.require_site("circuit").opening_length for run in runs] + [last.opening_length] * len(allowed)

    whole = _numbered([*training, *allowed])
    is_text = whole.position >= np.repeat(openings, [len(part) for part in (*training, *allowed)])
    marked = np.zeros(len(whole), bool)
    marked[is_text] = _seen_before(whole.tokens[is_text], whole.document[is_text])
    is_new = 2 * np.bincount(whole.document, marked) < np.bincount(whole.document, is_text)
    kept = is_new[whole.document] & (np.arange(len(whole)) >= sum(map(len, training)))
    if not kept.any():
        raise InputError("Between them, the runs trained on all their text, so no edge could be tested. Add --data.")
    return _numbered([replace(whole, repeated=marked).take(np.flatnonzero(kept))])


def sample(training: Iterable[Codes], seed: int) -> Codes:
    """The first training documents in the order in which firings are drawn."""
    codes = _tokens(training)
    turn = turns(codes.document, seed)
    return codes.take(np.flatnonzero(turn <= np.sort(turn)[:SAMPLE_TOKENS][-1]))


def further(runs: Sequence[Run], data: Text, model: LanguageModel, tokens: int) -> Candidate:
    """About this many tokens of --data, from beyond what the runs read of it."""
    read = max((run.manifest.documents for run in runs if run.manifest.data == data.identity), default=0)
    unread = dropwhile(lambda one: one.document < read, tokenise(data.documents(), model.tokenizer, model.site))
    if not (first := next(chunked(unread, lambda one: len(one.ids), tokens), None)):
        raise InputError("--data has no text beyond what the runs read. Give other text, or leave it out.")
    return Candidate(_of_sequences(first), data.identity)


def _of_sequences(sequences: Sequence[Tokens]) -> Codes:
    tokens = np.concatenate([one.ids for one in sequences])
    position = np.concatenate([np.arange(len(one.ids), dtype=np.int32) for one in sequences])
    document = np.array([one.document for one in sequences], np.int32).repeat([len(one.ids) for one in sequences])
    return Codes(sparse.csr_array((len(tokens), 1), dtype=np.float32), position > 0, position, tokens, document)


def _tokens(chunks: Iterable[Codes]) -> Codes:
    empty = (replace(one, z=sparse.csr_array((len(one), 1), dtype=np.float32)) for one in chunks)
    return Codes.joined(list(empty))


def _numbered(parts: Sequence[Codes]) -> Codes:
    """Joined, with their documents counted from 0."""
    begins = np.concatenate([np.diff(part.document, prepend=-1) != 0 for part in parts])
    return replace(Codes.joined(parts), document=np.cumsum(begins, dtype=np.int32) - 1)


def _seen_before(tokens: np.ndarray, document: np.ndarray) -> np.ndarray:
    """A document that is too short to hold a passage is compared whole."""
    marked, seen = repeated(tokens, document), set()
    _, starts, lengths = np.unique(document, return_index=True, return_counts=True)
    for start, length in zip(starts[lengths < PASSAGE].tolist(), lengths[lengths < PASSAGE].tolist(), strict=True):
        ids = tokens[start : start + length].tobytes()
        marked[start : start + length] = ids in seen
        seen.add(ids)
    return marked


def _limit(run: Run) -> int | None:
    """Several sources or groups share out --tokens, so their documents' numbers depend on it."""
    is_shared = run.manifest.groups or len(run.manifest.data or ()) > 1
    return run.manifest.documents if is_shared else None


def _may_be_trained_on(text: Candidate, runs: Sequence[Run]) -> np.ndarray:
    """For each token. A run on much text keeps only some of it, and the rest is known by its documents' numbers."""
    found = np.zeros(len(text.codes), bool)
    for run in runs:
        own = run.held_out_codes.documents()
        if run.manifest.plan is None or len(np.union1d(run.training_codes.documents(), own)) >= run.manifest.documents:
            continue
        if (run.manifest.data, _limit(run)) != (text.data, text.limit):
            raise InputError(
                f"{run.path} keeps only part of the text that it trained on, so no other text is sure to be held out "
                "from it. Use the same --data and --tokens throughout, or train it with a higher --refit-tokens."
            )
        found |= (text.codes.document < run.manifest.documents) & ~np.isin(text.codes.document, own)
    return found
