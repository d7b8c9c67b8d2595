"""Which documents of a store are held out. The choice is the same for every seed, so that runs compare."""

from dataclasses import dataclass

import numpy as np

from tempsae.base.errors import InputError
from tempsae.store.reader import Store

HELD_OUT_SHARE = 0.1
HELD_OUT_TOKENS = 1_000_000
_SHORTEST_COPY = 16  # tokens. A shorter line can recur by chance
_REMEDY = "Extract more, and different, documents. Cut a long text into records, or give it as a plain .txt file."


@dataclass(frozen=True)
class Split:
    """Sequence numbers, with the documents in a fixed random order: any prefix is a fair sample."""

    training: np.ndarray
    held_out: np.ndarray


def split(store: Store) -> Split:
    _, unit = np.unique(store.index.document, return_inverse=True)
    if unit.max() == 0:
        raise InputError(f"{store.path} holds one document, so none can be held out. {_REMEDY}")
    place = np.random.RandomState(0).permutation(unit.max() + 1)[unit]  # this generator's stream never changes
    tokens = np.cumsum(np.bincount(place, store.index.length))
    count = max(1, min(round(HELD_OUT_SHARE * len(tokens)), np.searchsorted(tokens, HELD_OUT_TOKENS, "right")))
    ordered = np.argsort(place, kind="stable")
    training, held_out = ordered[place[ordered] >= count], ordered[place[ordered] < count]
    if store.site:  # a copy of a training document is not held out
        content, length = store.document_hashes()[unit], np.bincount(unit, store.index.length)[unit]
        is_copy = np.isin(content, content[training]) & (length >= _SHORTEST_COPY)
        held_out = held_out[~is_copy[held_out]]
    if not len(held_out):
        raise InputError(f"The documents that {store.path} would hold out are copies of its others. {_REMEDY}")
    return Split(training, held_out)


def first_tokens(store: Store, ids: np.ndarray, tokens: int) -> np.ndarray:
    """The sequences at the start of `ids` that hold this many tokens, in the store's order."""
    return np.sort(ids[: np.searchsorted(np.cumsum(store.index.length[ids]), tokens) + 1])
