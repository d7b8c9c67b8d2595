"""A trial is one place in held-out text, run once in each arm. Its place never depends on the target's firing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import cycle, islice, zip_longest
from typing import NamedTuple

import numpy as np

from tempsae.codes import Codes
from tempsae.edges import Link
from tempsae.errors import InputError
from tempsae.evidence.causal.verdicts import LEAST_DOCUMENTS
from tempsae.runs.folder import Run

CONTEXT = 8  # tokens that the model sees before the source
PROMPT = 12  # tokens of a prompt to steer
OTHERS = 3  # features at most that serve as an edge's other feature
PER_DOCUMENT = 4  # firings at most
STRONG = 0.3  # of the source's activation in its LEAST_DOCUMENTS-th strongest document


class Place(NamedTuple):
    document: int
    tokens: np.ndarray
    at: int  # the token that is edited
    activation: float = 0.0  # the source's
    repeated: bool = False
    others: tuple[int, ...] = ()  # the few strongest other features at that token, in order


@dataclass(frozen=True)
class Trial:
    link: Link
    place: Place
    control: int  # a random feature
    other: int | None  # a strong feature at the same token, besides the source and the target
    draws: np.ndarray  # a number in [0, 1) for each token to be sampled

    @property
    def last_arm(self) -> int:
        """The feature that the OTHER arm removes. With none to remove, that arm is run and ignored."""
        return self.link.source if self.other is None else self.other


class Outcome(NamedTuple):
    """Of one trial, with a row for each arm."""

    tokens: np.ndarray  # [arms, T]
    source: np.ndarray  # [arms], at the edited token
    target: np.ndarray  # [arms, lags], over the edge's lags


def trials(link: Link, places: Sequence[Place], live: np.ndarray, seed: int) -> list[Trial]:
    """Every random choice follows from the seed and the edge, and so from no batch and no other edge."""
    generator = np.random.default_rng([seed, link.source, link.target, link.lag_low, link.lag_high])
    controls = generator.choice(np.setdiff1d(live, [link.source, link.target]), len(places))
    draws = generator.random((len(places), link.lag_high))
    beside = Counter(one for place in places for one in place.others if one != link.target)
    common = dict(beside.most_common(OTHERS))
    return [
        Trial(link, place, int(control), next((one for one in place.others if one in common), None), draw)
        for place, control, draw in zip(places, controls, draws, strict=True)
    ]


def openings(run: Run, length: int, samples: int, seed: int) -> list[Place]:
    """The starts of random sequences, each ending on a used token."""
    found = [
        Place(int(codes.document[start]), codes.tokens[start : start + length].copy(), length - 1)
        for codes in run.held_out_codes
        for start in np.flatnonzero((codes.position == 0) & codes.used_at(length - 1))
    ]
    if not found:
        raise InputError(f"No held-out sequence has the {length} tokens that a prompt needs. Extract longer text.")
    return _dealt([found[index] for index in np.random.default_rng(seed).permutation(len(found))], samples, reuse=True)


def firings(run: Run, links: Sequence[Link], samples: int, context: int, fixed_text: bool) -> list[list[Place]]:
    """For each link, its source's strongest firings, those outside repeated passages first.

    With `fixed_text` a place includes the tokens that follow, and copies of one passage count once. Without it,
    places are used again until there are `samples`, since the model writes something new each time.
    """
    sources = np.unique([link.source for link in links])
    kept: dict[tuple[int, int], list[Place]] = {(link.source, link.lag_high): [] for link in links}
    for codes in run.held_out_codes:
        columns = codes.z[:, sources].tocsc()
        for (source, lag), places in kept.items():
            column = np.searchsorted(sources, source)
            span = slice(*columns.indptr[column : column + 2])
            rows, values = columns.indices[span], columns.data[span]
            before, after = min(CONTEXT, context - 1 - lag), lag if fixed_text else 0
            suit = (values > 0) & (codes.remaining[rows] >= after)
            repeated = np.zeros(len(rows), bool) if codes.repeated is None else codes.repeated[rows]
            best: list[Place] = []
            for mark in (False, True):
                chosen = np.flatnonzero(suit & (repeated == mark))
                chosen = chosen[np.argsort(-values[chosen], kind="stable")]
                new = (_place(codes, rows[index], source, before, after, mark) for index in chosen)
                both = merge([old for old in places if old.repeated == mark], new, key=lambda place: -place.activation)
                best += islice(_varied(both, fixed_text), PER_DOCUMENT * samples)
            places[:] = best
    dealt = {key: _dealt(_strong([*_varied(own, fixed_text)]), samples, not fixed_text) for key, own in kept.items()}
    return [dealt[link.source, link.lag_high] for link in links]


def _place(codes: Codes, row: int, source: int, before: int, after: int, repeated: bool) -> Place:
    at, span = min(before, int(codes.position[row])), slice(*codes.z.indptr[row : row + 2])
    features, values = codes.z.indices[span], codes.z.data[span]
    others = [int(features[one]) for one in np.argsort(-values)[:5] if features[one] != source and values[one] > 0]
    tokens, activation = codes.tokens[row - at : row + 1 + after].copy(), float(values[features == source][0])
    return Place(int(codes.document[row]), tokens, at, activation, repeated, tuple(others))


def _varied(places: Iterable[Place], by_text: bool) -> Iterator[Place]:
    """The first few of each document, and if `by_text` the first of each passage."""
    taken: Counter[int] = Counter()
    texts = set()
    for place in places:
        if taken[place.document] < PER_DOCUMENT and not (by_text and place.tokens.tobytes() in texts):
            taken[place.document] += 1
            texts.add(place.tokens.tobytes())
            yield place


def _strong(places: list[Place]) -> list[Place]:
    """Without the faint firings, at which a feature often means something else."""
    peaks = {place.document: place.activation for place in sorted(places, key=lambda place: place.activation)}
    least = STRONG * min(sorted(peaks.values())[-LEAST_DOCUMENTS:], default=0)
    return [place for place in places if place.activation >= least]


def _dealt(places: list[Place], samples: int, reuse: bool) -> list[Place]:
    """In their order, except that no document gives another place until each has given one."""
    hands = defaultdict(list)
    for place in places:
        hands[place.document].append(place)
    rounds = zip(*map(cycle, hands.values()), strict=True) if reuse else zip_longest(*hands.values())
    return list(islice((place for one in rounds for place in one if place), samples))
