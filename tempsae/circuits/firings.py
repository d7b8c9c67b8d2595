"""Drawing the firings of a target at which its sources are weighed, or tested.

1. Each feature gets a strength, which is about that of its strong firings.
2. Each unrepeated firing is accepted with a chance of (activation / strength)^2, so faint ones seldom are.
3. The documents are put in one random order, and a target takes one accepted firing from each that has any, in turn.

So a short text gives firings as strong as a long one, and weights from training text predict effects in held-out text.
All targets share the order, so their firings fall in the same sequences, and those share a forward pass.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tempsae.graph.circuit_tables import table
from tempsae.sequences.codes import Codes

_DRAWS = 4  # and so the most firings that one document gives to a test
_ENOUGH = 400  # accepted firings in training, so that a held-out tenth has some 40

_FIRING = np.dtype(
    [
        ("feature", np.int32),
        ("document", np.int32),
        ("start", np.int64),  # of its sequence, in `Firings.tokens`
        ("length", np.int32),  # of its sequence
        ("position", np.int32),
        ("activation", np.float32),
        ("turn", np.uint64),  # its document's place in the random order
        ("choice", np.float64),  # the least of a document's firings is taken
    ]
)


@dataclass(frozen=True)
class Firings:
    table: np.ndarray  # of _FIRING, sorted by feature
    tokens: np.ndarray  # of the whole text
    order: np.ndarray  # the turns of all its documents, sorted

    def __len__(self) -> int:
        return len(self.table)

    def only(self, features: np.ndarray | list[int]) -> Self:
        return replace(self, table=self.table[np.isin(self.table["feature"], features)])

    def spread(self, feature: int) -> float:
        """The share of documents that gave the feature a firing, among those that it went through."""
        own = self.table["turn"][self.table["feature"] == feature]
        return len(own) / (1 + int(np.searchsorted(self.order, own.max())))

    def context(self, index: int) -> np.ndarray:
        """The ids from the start of a firing's sequence to the firing."""
        return self.sequence(index)[: self.table[index]["position"] + 1]

    def sequence(self, index: int) -> np.ndarray:
        return self.tokens[self.table[index]["start"] :][: self.table[index]["length"]]


def strengths(chunks: Iterable[Codes], n: int) -> np.ndarray:
    """Each feature's, or infinity if it never fires.

    A firing is sure to be accepted from 70% of the feature's mean activation, weighted by its square. A common feature
    would then have an accepted firing in every document, even where it is only faint. So it gets a higher strength.
    """
    squares, cubes = np.zeros((2, n))
    documents: set[int] = set()
    for codes in chunks:
        value = codes.z.data.astype(np.float64)
        squares += np.bincount(codes.z.indices, value**2, n)
        cubes += np.bincount(codes.z.indices, value**2 * value, n)
        documents.update(np.unique(codes.document).tolist())
    typical = np.divide(cubes, squares, out=np.full(n, np.inf), where=squares > 0)
    most_accepted = max(len(documents) / 2, _ENOUGH)
    return np.maximum(0.7 * typical, np.sqrt(squares / most_accepted))


def draw(chunks: Iterable[Codes], strength: np.ndarray, features: np.ndarray, count: int, seed: int) -> Firings:
    """Up to `count` firings of each of `features`. A feature's firings do not depend on which others are drawn."""
    generator = np.random.default_rng(seed)
    last_turn = np.zeros(len(strength), np.uint64)  # beyond which a feature needs no more documents
    last_turn[features] = np.iinfo(np.uint64).max
    kept, tokens, order, offset = np.empty(0, _FIRING), [], [], 0
    for codes in chunks:
        feature, value = codes.z.indices, codes.z.data
        row = np.arange(len(codes)).repeat(np.diff(codes.z.indptr))
        turn = turns(codes.document, seed)
        accepted = generator.random(len(value), np.float32) * strength[feature] ** 2 < value**2
        taken = np.flatnonzero(accepted & codes.fresh[row] & (turn[row] <= last_turn[feature]))
        row = row[taken]

        # The whole part of `choice` is the sequence's, so that targets prefer the same sequence of a document.
        start = row - codes.position[row]
        choice = generator.integers(1 << 20, size=len(codes))[start] + generator.random(len(codes))[row]
        places = (offset + start, codes.position[row] + 1 + codes.remaining[row], codes.position[row])
        found = table(_FIRING, feature[taken], codes.document[row], *places, value[taken], turn[row], choice)

        kept, place = _first_documents(np.concatenate([kept, found]), count)
        last = kept[place == count - 1]
        last_turn[last["feature"]] = last["turn"]
        tokens.append(codes.tokens.copy())
        order.append(np.unique(turn))
        offset += len(codes)
    return Firings(kept, np.concatenate(tokens), np.unique(np.concatenate(order)))


def draw_repeatedly(
    chunks: Iterable[Codes], strength: np.ndarray, features: np.ndarray, count: int, seed: int
) -> Firings:
    """The same, but a feature that finds too few documents goes on to other firings, in up to _DRAWS draws."""
    draws = [draw(chunks, strength, features, count, _DRAWS * seed + number) for number in range(_DRAWS)]
    rows = np.concatenate([one.table for one in draws])
    _, first = np.unique(rows[["feature", "start", "position"]], return_index=True)
    rows = rows[first[np.lexsort((first, rows["feature"][first]))]]
    place = np.arange(len(rows)) - np.searchsorted(rows["feature"], rows["feature"])
    return replace(draws[0], table=rows[place < count])


def turns(document: np.ndarray, seed: int) -> np.ndarray:
    """A random number above 0 for each token, which depends only on its document and the seed."""
    documents, index = np.unique(document, return_inverse=True)
    turns = [np.random.SeedSequence([seed, one]).generate_state(1, np.uint64)[0] for one in documents.tolist()]
    return np.array(turns, np.uint64)[index] | np.uint64(1)


def _first_documents(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """One firing from each of a feature's first `count` documents, and that document's place among them."""
    rows = rows[np.lexsort((rows["choice"], rows["turn"], rows["feature"]))]
    is_new = (np.diff(rows["feature"], prepend=-1) != 0) | (np.diff(rows["document"], prepend=-1) != 0)
    rows = rows[is_new]
    place = np.arange(len(rows)) - np.searchsorted(rows["feature"], rows["feature"])
    return rows[place < count], place[place < count]
