"""Where edges occur in some codes, counted document by document.

An edge occurs where its source fires and its target fires `lag_low` to `lag_high` tokens later. A chance is a firing
of the source together with one of those lags. A target in a repeated passage makes neither.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tempsae.codes import Codes, whole_documents
from tempsae.edges import Link

FEWEST_DOCUMENTS = 5  # with fewer, nothing is concluded about an edge
USEFUL_LIFT = 1.5  # the least that matters, or for a negative edge its inverse
_ENTRIES = 16_000_000  # of codes, held at once
_MOST_UNITS = 4000


class Chances(NamedTuple):
    row: np.ndarray  # of the source
    lag: np.ndarray
    source: np.ndarray  # the two features' activations
    target: np.ndarray

    def take(self, chosen: np.ndarray) -> "Chances":
        return Chances(*(column[chosen] for column in self))


class ByFeature:
    """One chunk of codes, read a feature at a time."""

    def __init__(self, codes: Codes) -> None:
        self.codes = codes
        self._z = codes.z.tocsc()

    def firings(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Its rows and values."""
        entries = slice(*self._z.indptr[feature : feature + 2])
        return self._z.indices[entries], self._z.data[entries]

    def dense(self, feature: int) -> np.ndarray:
        rows, values = self.firings(feature)
        column = np.zeros(len(self.codes), np.float32)
        column[rows] = values
        return column

    def chances(self, link: Link) -> Chances:
        """All whose later token is used, repeated or not."""
        rows, values = self.firings(link.source)
        lags = np.arange(link.lag_low, link.lag_high + 1)
        within = lags <= self.codes.remaining[rows, None]
        firing, lag = np.nonzero(within & self.codes.mask.take(rows[:, None] + lags, mode="clip"))
        row, lag = rows[firing], lags[lag]
        return Chances(row, lag, values[firing], self.dense(link.target)[row + lag])


@dataclass(frozen=True)
class Tallies:
    """Sums as [units, edges]. A unit is a document, or where those are very many, a block of them."""

    support: np.ndarray  # occurrences
    chances: np.ndarray
    target: np.ndarray  # the target's firings
    expected: np.ndarray  # the occurrences that the target's rate in each document would give
    product: np.ndarray  # of the two activations, over the chances; faint firings count for little here
    expected_product: np.ndarray
    tokens: np.ndarray  # [units, 1]
    # These are [edges].
    documents: np.ndarray  # with an occurrence
    repeats: np.ndarray  # occurrences left out
    commonest_phrase: np.ndarray  # occurrences of one (source token, target token, lag)


def tally(chunks: Iterable[Codes], links: Sequence[Link], documents: np.ndarray | None = None) -> Tallies:
    """By unit if `documents` lists them all in order, and otherwise in one sum."""
    units = 1 if documents is None else max(1, min(len(documents), _MOST_UNITS))
    sums, tokens = np.zeros((6, len(links), units), np.float32), np.zeros(units)
    spread, repeats = np.zeros((2, len(links)), np.int64)
    phrases: list[Counter[int]] = [Counter() for _ in links]
    for codes in whole_documents(chunks if links else (), _ENTRIES):
        columns, fresh = ByFeature(codes), codes.fresh
        numbers, document = np.unique(codes.document, return_inverse=True)
        unit = numbers * 0 if documents is None else np.searchsorted(documents, numbers) * units // len(documents)
        size = np.bincount(document, fresh)
        tokens += np.bincount(unit, size, units)
        for number, link in enumerate(links):
            every = columns.chances(link)
            found = every.take(fresh[every.row + every.lag])
            hits = found.take(found.target != 0)
            rows, values = columns.firings(link.target)
            count, total = (np.bincount(document[rows], one * fresh[rows], len(size)) for one in (1, values))
            trials, pushed = (np.bincount(document[found.row], one, len(size)) for one in (None, found.source))
            support, product = (
                np.bincount(document[hits.row], one, len(size)) for one in (None, hits.source * hits.target)
            )
            expected = np.array([trials * count, pushed * total]) / np.maximum(size, 1)
            for kind, each in enumerate((support, trials, count, expected[0], product, expected[1])):
                sums[kind, number] += np.bincount(unit, each, units)
            spread[number] += np.count_nonzero(support)
            repeats[number] += np.count_nonzero(every.target) - len(hits.row)
            ends = codes.tokens[[hits.row, hits.row + hits.lag]].astype(np.int64)
            keys, counts = np.unique((ends[0] << 42) + (ends[1] << 20) + hits.lag, return_counts=True)
            phrases[number].update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
    commonest = np.array([max(found.values(), default=0) for found in phrases])
    return Tallies(*sums.mT, tokens[:, None], spread, repeats, commonest)  # type: ignore[call-arg]


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, np.nan), where=below > 0)
