"""Giving a trained run's documents their groups, by reading its text again.

The run keeps its documents' tokens and their order. Each is found again by its tokens, so the text may have gained a
field since, and other text is refused.
"""

from collections.abc import Iterator
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.lm.sequences import Tokens, tokenise
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.runs.groups import GIVEN_GROUPS, write_given_groups
from tempsae.sequences.codes import Groups
from tempsae.text.sources import Text


def require_text_run(run: Run) -> None:
    run.require_site("aggregate --group-field")
    if run.manifest.blocks:
        raise InputError("A circuit's weights come from all its text, so it has no groups. Leave out --group-field.")


def find_groups(run: Run, text: Text, tokenizer: Any) -> Groups:
    """A document of which the run keeps no codes is in no group, -1."""
    sources = run.manifest.data or []
    text.follow(sources)
    # Several sources or groups shared out --tokens, and then the run passed over some documents of the text.
    may_skip = len(sources) > 1 or bool(run.manifest.groups)
    if may_skip and text.endless:
        raise InputError(f"{run.path} read scattered parts of a stream. Save them to a file, and give that as --data.")
    sequences = tokenise(text.documents(), tokenizer, run.require_site("aggregate --group-field"))
    documents = ((number, list(own)) for number, own in groupby(sequences, attrgetter("document")))
    wanted, found, skipped = _longest_sequences(run), {}, 0
    for number, ids in sorted(wanted.items()):
        match = _next_match(documents, ids, first=number + skipped, may_skip=may_skip)
        if match is None:
            raise InputError(
                f"--data is not the text that {run.path} was trained on: it lacks that text's document {number + 1:,}. "
                "Give the same sources in the same order, with the same --text-field and --encoding."
            )
        found[number], skipped = match.group, match.document - number
        progress.step("Finding each document's group", len(found), len(wanted))
    names = sorted(set(map(str, found.values())))
    of_document = np.full(max(found) + 1, -1, np.int32)
    of_document[list(found)] = [names.index(str(name)) for name in found.values()]
    return Groups(names, of_document)


def _longest_sequences(run: Run) -> dict[int, np.ndarray]:
    longest: dict[int, np.ndarray] = {}
    for codes in chain(run.training_codes, run.held_out_codes):
        for ids, document in zip(*codes.by_sequence("tokens", "document"), strict=True):
            if len(ids) > len(longest.get(int(document[0]), ())):
                longest[int(document[0])] = ids.copy()
    return longest


def _next_match(
    documents: Iterator[tuple[int, list[Tokens]]], ids: np.ndarray, first: int, may_skip: bool
) -> Tokens | None:
    """A sequence that begins with `ids`, in document `first` or a later one. --tokens may have cut the run's short."""
    for number, sequences in documents:
        if number < first:
            continue
        match = next((one for one in sequences if np.array_equal(one.ids[: len(ids)], ids)), None)
        if match is not None or not may_skip:
            return match
    return None


def give_groups(graph: Graph, groups: Groups) -> None:
    """A run has one set of groups, since its selections and its evidence name them."""
    with graph.files.writing(GIVEN_GROUPS) as path:
        if (known := graph.run.groups) is None:
            write_given_groups(path, groups)
            graph.run.groups = groups
            progress.note(f"The run keeps these {len(groups.names):,} groups, so later commands need only --group.")
            return
    documents = np.flatnonzero(groups.of_document >= 0)
    before, now = (np.array(one.names)[one.of_document[documents]] for one in (known, groups))
    if (before != now).any():
        raise InputError(
            f"{graph.run.path} already has other groups ({', '.join(known.names):.200}), which its results name. "
            "Leave out --group-field, or give it to a run that has none."
        )
