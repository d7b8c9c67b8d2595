"""A trial is one place in held-out text, run once in each arm. Its place never depends on the target's firing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import cycle, islice, zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tempsae.codes import Codes
from tempsae.edges import Link
from tempsae.errors import InputError
from tempsae.evidence.causal.verdicts import LEAST_DOCUMENTS
from tempsae.runs.folder import Run

CONTEXT = 8  # tokens that the model sees before the source
LEAD_IN = 24  # the same where the model writes on, which it does less surely after a short text
PROMPT = 12  # tokens of a prompt to steer
OTHERS = 3  # features at most that serve as an edge's other feature
PER_DOCUMENT = 4  # firings at most
STRONG = 0.3  # of the source's activation in its LEAST_DOCUMENTS-th strongest document
PROMISING = 0.02  # the same share for a place's promise


class Place(NamedTuple):
    document: int
    tokens: np.ndarray
    at: int  # the token that is edited
    activation: float = 0.0  # the source's
    promise: float = 0.0  # that activation, times how readily the target fires on the tokens that follow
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
    """For each link, its source's most promising firings, those outside repeated passages first.

    With `fixed_text` a place includes the tokens that follow, and copies of one passage count once. Without it,
    places are used again until there are `samples`, since the model writes something new each time.
    """
    sources, kept = np.unique([link.source for link in links]), [list[Place]() for _ in links]
    lead_in = CONTEXT if fixed_text else LEAD_IN
    rates = _token_rates(run, [link.target for link in links if fixed_text and link.lag_high])
    for codes in run.held_out_codes:
        columns = codes.z[:, sources].tocsc()
        for link, places in zip(links, kept, strict=True):
            column = np.searchsorted(sources, link.source)
            span = slice(*columns.indptr[column : column + 2])
            before, after = min(lead_in, context - 1 - link.lag_high), link.lag_high if fixed_text else 0
            suit = (columns.data[span] > 0) & (codes.remaining[columns.indices[span]] >= after)
            rows, promise = columns.indices[span][suit], columns.data[span][suit]
            if after:
                later = codes.tokens[rows[:, None] + np.arange(link.lag_low, after + 1)]
                promise = promise * rates[link.target].take(later, mode="clip").max(1)
            repeated = np.zeros(len(rows), bool) if codes.repeated is None else codes.repeated[rows]
            best: list[Place] = []
            for mark in (False, True):
                chosen = np.flatnonzero(repeated == mark)
                chosen = chosen[np.argsort(-promise[chosen], kind="stable")]
                new = (_place(codes, rows[at], link.source, before, after, promise[at], mark) for at in chosen)
                both = merge([old for old in places if old.repeated == mark], new, key=lambda place: -place.promise)
                best += islice(_varied(both, fixed_text), PER_DOCUMENT * samples)
            places[:] = best
    strong = (_above([*_varied(own, fixed_text)], attrgetter("activation"), STRONG) for own in kept)
    return [_dealt(_above(own, attrgetter("promise"), PROMISING), samples, not fixed_text) for own in strong]


def _token_rates(run: Run, targets: list[int]) -> dict[int, np.ndarray]:
    """For each target, the share of each token's occurrences in training that it fires at. Last is an unseen token.

    A place is chosen by its tokens, which no edit changes. To choose it by the target's firing would bias the test.
    """
    if not (features := sorted(set(targets))):
        return {}
    size = 2 + max(int(codes.tokens.max()) for codes in run.training_codes)
    fired, seen = sparse.csr_array((len(features), size), dtype=np.float32), np.zeros(size, np.float32)
    for codes in run.training_codes:
        rows, which = codes.z[:, features].nonzero()
        fired += sparse.csr_array((np.ones(len(rows), np.float32), (which, codes.tokens[rows])), fired.shape)
        seen += np.bincount(codes.tokens[codes.mask], minlength=size)
    rates = (fired[[row]].toarray()[0] for row in range(len(features)))
    return {one: (own + own.sum() / seen.sum() + 1e-9) / (seen + 1) for one, own in zip(features, rates, strict=True)}


def _place(codes: Codes, row: int, source: int, before: int, after: int, promise: float, repeated: bool) -> Place:
    at, span = min(before, int(codes.position[row])), slice(*codes.z.indptr[row : row + 2])
    features, values = codes.z.indices[span], codes.z.data[span]
    others = [int(features[one]) for one in np.argsort(-values)[:5] if features[one] != source and values[one] > 0]
    tokens, activation = codes.tokens[row - at : row + 1 + after].copy(), float(values[features == source][0])
    return Place(int(codes.document[row]), tokens, at, activation, float(promise), repeated, tuple(others))


def _varied(places: Iterable[Place], by_text: bool) -> Iterator[Place]:
    """The first few of each document, and if `by_text` the first of each passage."""
    taken: Counter[int] = Counter()
    texts = set()
    for place in places:
        if taken[place.document] < PER_DOCUMENT and not (by_text and place.tokens.tobytes() in texts):
            taken[place.document] += 1
            texts.add(place.tokens.tobytes())
            yield place


def _above(places: list[Place], size: Callable[[Place], float], share: float) -> list[Place]:
    """Without the faint ones, at which a source often means something else, or a target has no chance."""
    peaks = {place.document: size(place) for place in sorted(places, key=size)}
    least = share * min(sorted(peaks.values())[-LEAST_DOCUMENTS:], default=0)
    return [place for place in places if size(place) >= least]


def _dealt(places: list[Place], samples: int, reuse: bool) -> list[Place]:
    """In their order, except that no document gives another place until each has given one."""
    hands = defaultdict(list)
    for place in places:
        hands[place.document].append(place)
    rounds = zip(*map(cycle, hands.values()), strict=True) if reuse else zip_longest(*hands.values())
    return list(islice((place for one in rounds for place in one if place), samples))
