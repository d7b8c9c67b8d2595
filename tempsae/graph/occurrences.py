"""Where edges occur in some codes, counted document by document.

An edge occurs where its source fires and its target fires `lag_low` to `lag_high` tokens later. A chance is a firing
of the source together with one of those lags. A target in a repeated passage makes neither.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tempsae.graph.keys import Link
from tempsae.sequences.codes import CodeFiles, Codes, whole_documents

FEWEST_DOCUMENTS = 5  # with fewer, nothing is concluded about an edge
GENERAL_DOCUMENTS = 10  # with fewer, it is not general
USEFUL_LIFT = 1.5  # the least that matters, or for a negative edge its inverse
_ENTRIES = 16_000_000  # of codes, held at once
_MOST_UNITS = 4000
_GAP = 2  # tokens, at most, between the firings of one run
_LINKS = 256  # whose features are held at once


class Pairings(NamedTuple):
    row: np.ndarray  # of the source
    lag: np.ndarray
    source: np.ndarray  # the two features' activations
    target: np.ndarray

    def take(self, chosen: np.ndarray) -> "Pairings":
        return Pairings(*(column[chosen] for column in self))


class ByFeature:
    """One chunk of codes, read a feature at a time."""

    def __init__(self, codes: Codes) -> None:
        self.codes = codes
        self._z = codes.z.tocsc()

    def firings(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Its rows and values."""
        entries = slice(*self._z.indptr[feature : feature + 2])
        return self._z.indices[entries], self._z.data[entries]

    def run_length(self, feature: int) -> float:
        """The size of the run that its usual firing lies in. A run's firings are one piece of evidence, not many."""
        rows, _ = self.firings(feature)
        ends = np.flatnonzero(np.diff(rows) > _GAP) + 1
        sizes = np.diff(ends, prepend=0, append=len(rows))
        return float(sizes @ sizes / len(rows)) if len(rows) else 1.0

    def clump(self, link: Link) -> float:
        """About how many occurrences one meeting of the two features' runs makes."""
        shorter, longer = sorted((self.run_length(link.source), self.run_length(link.target)))
        return shorter * min(longer, link.lag_high - link.lag_low + 1)

    def dense(self, feature: int) -> np.ndarray:
        rows, values = self.firings(feature)
        column = np.zeros(len(self.codes), np.float32)
        column[rows] = values
        return column

    def chances(self, link: Link) -> Pairings:
        """All whose later token is used, repeated or not."""
        rows, values = self.firings(link.source)
        lags = np.arange(link.lag_low, link.lag_high + 1)
        within = lags <= self.codes.remaining[rows, None]
        firing, lag = np.nonzero(within & self.codes.mask.take(rows[:, None] + lags, mode="clip"))
        row, lag = rows[firing], lags[lag]
        return Pairings(row, lag, values[firing], self.dense(link.target)[row + lag])


def in_whole_text(codes: CodeFiles, links: Sequence[Link]) -> Iterator[tuple[ByFeature, Link]]:
    """Each link with its two features over all the text at once. It is renumbered to suit them."""
    for start in range(0, len(links), _LINKS):
        some = links[start : start + _LINKS]
        features, local = np.unique([(link.source, link.target) for link in some], return_inverse=True)
        columns = ByFeature(Codes.joined(list(codes.only(features))))
        for link, (source, target) in zip(some, local.reshape(-1, 2).tolist(), strict=True):
            yield columns, replace(link, source=source, target=target)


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
    clump: np.ndarray  # occurrences that come together, since features fire in runs


def tally(chunks: Iterable[Codes], links: Sequence[Link], documents: np.ndarray | None = None) -> Tallies:
    """By unit if `documents` lists them all in order, and otherwise in one sum."""
    units = 1 if documents is None else max(1, min(len(documents), _MOST_UNITS))
    sums, tokens = np.zeros((6, len(links), units), np.float32), np.zeros(units)
    spread, repeats = np.zeros((2, len(links)), np.int64)
    clump = np.ones(len(links))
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
            clump[number] = max(clump[number], columns.clump(link))
            repeats[number] += np.count_nonzero(every.target) - len(hits.row)
            ends = codes.tokens[[hits.row, hits.row + hits.lag]].astype(np.int64)
            keys, counts = np.unique((ends[0] << 42) + (ends[1] << 20) + hits.lag, return_counts=True)
            phrases[number].update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
    commonest = np.array([max(found.values(), default=0) for found in phrases])
    return Tallies(*sums.mT, tokens[:, None], spread, repeats, commonest, clump)  # type: ignore[call-arg]


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, np.nan), where=below > 0)
