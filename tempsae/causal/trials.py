"""A trial is one place in held-out text, run once in each arm. Its place never depends on the target's firing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import merge, nlargest
from itertools import cycle, islice, zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tempsae.base.errors import InputError
from tempsae.causal.verdicts import LEAST_DOCUMENTS
from tempsae.graph.keys import Link
from tempsae.runs.folder import Run
from tempsae.sequences.codes import Codes

LEAD_IN = 8  # tokens before the source that a passage shows, and by which copies of one passage are known
PROMPT = 12  # tokens of a prompt to steer
OTHERS = 3  # features at most that serve as an edge's other feature
PER_DOCUMENT = 4  # firings at most
STRONG = 0.3  # of the source's activation in its LEAST_DOCUMENTS-th strongest document
LIKELY = 0.02  # the same share for a place's priority


class Place(NamedTuple):
    document: int
    sequence: np.ndarray  # the whole stored sequence
    at: int  # the token that is edited
    activation: float = 0.0  # the source's, as stored
    priority: float = 0.0  # that activation, times how readily the target fires on the tokens that follow
    repeated: bool = False
    active: Mapping[int, float] = {}  # every feature at that token, with its activation as stored

    def others(self, link: Link) -> list[int]:
        """The few strongest features here besides the link's, in order."""
        strongest = nlargest(5, self.active, key=self.active.__getitem__)
        return [one for one in strongest if one not in (link.source, link.target) and self.active[one] > 0]


@dataclass(frozen=True)
class Trial:
    link: Link
    place: Place
    control: int  # a random feature
    other: int | None  # a strong feature at the same token, besides the source and the target
    draws: np.ndarray  # a number in [0, 1) for each token to be sampled

    @property
    def reach(self) -> np.ndarray:
        """The positions that lie within the edge's lags."""
        return self.place.at + np.arange(self.link.lag_low, self.link.lag_high + 1)

    @property
    def last_arm(self) -> int:
        """The feature that the OTHER arm removes. With none to remove, that arm is run and ignored."""
        return self.link.source if self.other is None else self.other


class Outcome(NamedTuple):
    """Of one trial, with a row for each arm."""

    tokens: np.ndarray  # [arms, T], from the start of the sequence to the edge's last lag
    source: np.ndarray  # [arms], at the edited token
    target: np.ndarray  # [arms, lags], over the edge's lags


def trials(link: Link, places: Sequence[Place], live: np.ndarray, seed: int) -> list[Trial]:
    """Every random choice follows from the seed and the edge, and so from no batch and no other edge."""
    generator = np.random.default_rng([seed, link.source, link.target, link.lag_low, link.lag_high])
    controls = generator.choice(np.setdiff1d(live, [link.source, link.target]), len(places))
    draws = generator.random((len(places), link.lag_high))
    others = [place.others(link) for place in places]
    common = dict(Counter(one for own in others for one in own).most_common(OTHERS))
    return [
        Trial(link, place, int(control), next((one for one in own if one in common), None), draw)
        for place, control, own, draw in zip(places, controls, others, draws, strict=True)
    ]


def openings(run: Run, length: int, samples: int, seed: int) -> list[Place]:
    """The starts of random sequences, each ending on a used token."""
    found = [
        Place(int(codes.document[start]), _sequence(codes, int(start)), length - 1)
        for codes in run.held_out_codes
        for start in np.flatnonzero((codes.position == 0) & codes.used_at(length - 1))
    ]
    if not found:
        raise InputError(f"No held-out sequence has the {length} tokens that a prompt needs. Extract longer text.")
    shuffled = [found[index] for index in np.random.default_rng(seed).permutation(len(found))]
    return _round_robin(shuffled, samples, reuse=True)


def firings(run: Run, links: Sequence[Link], samples: int, context: int, fixed_text: bool) -> list[list[Place]]:
    """For each link, its source's firings of highest priority, those outside repeated passages first.

    With `fixed_text` the sequence must go on to the last lag, and copies of one passage count once. Without it, the
    context must have room to write that far, and places are used again until there are `samples`.
    """
    sources = np.unique([link.source for link in links])
    rates = _token_rates(run, [link.target for link in links if fixed_text and link.lag_high])
    kept: list[list[Place]] = [[] for _ in links]
    for codes in run.held_out_codes:
        columns = codes.z[:, sources].tocsc()
        room = codes.remaining if fixed_text else context - 1 - codes.position
        for number, link in enumerate(links):
            column = np.searchsorted(sources, link.source)
            span = slice(*columns.indptr[column : column + 2])
            rows, priority = columns.indices[span], columns.data[span]
            usable = (priority > 0) & (room[rows] >= link.lag_high)
            rows, priority = rows[usable], priority[usable]
            if fixed_text and link.lag_high:
                later = codes.tokens[rows[:, None] + np.arange(link.lag_low, link.lag_high + 1)]
                priority = priority * rates[link.target].take(later, mode="clip").max(1)
            best: list[Place] = []
            for repeated in (False, True):
                earlier = [place for place in kept[number] if place.repeated == repeated]
                new = _places(codes, link.source, rows, priority, repeated)
                both = merge(earlier, new, key=lambda place: -place.priority)
                best += islice(_varied(both, link, fixed_text), PER_DOCUMENT * samples)
            kept[number] = best
    chosen = []
    for link, places in zip(links, kept, strict=True):
        strong = _above(list(_varied(places, link, fixed_text)), attrgetter("activation"), STRONG)
        likely = _above(strong, attrgetter("priority"), LIKELY)
        chosen.append(_round_robin(likely, samples, reuse=not fixed_text))
    return chosen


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


def _sequence(codes: Codes, row: int) -> np.ndarray:
    return codes.tokens[row - codes.position[row] : row + 1 + codes.remaining[row]].copy()


def _places(codes: Codes, source: int, rows: np.ndarray, priority: np.ndarray, repeated: bool) -> Iterator[Place]:
    """The firings that are in repeated passages, or those that are not, in falling order of priority."""
    chosen = np.flatnonzero(codes.fresh[rows] != repeated)
    for index in chosen[np.argsort(-priority[chosen], kind="stable")]:
        row = rows[index]
        span = slice(*codes.z.indptr[row : row + 2])
        active = dict(zip(codes.z.indices[span].tolist(), codes.z.data[span].tolist(), strict=True))
        yield Place(
            document=int(codes.document[row]),
            sequence=_sequence(codes, row),
            at=int(codes.position[row]),
            activation=active[source],
            priority=float(priority[index]),
            repeated=repeated,
            active=active,
        )


def _varied(places: Iterable[Place], link: Link, by_text: bool) -> Iterator[Place]:
    """The first few of each document, and if `by_text` the first of each passage."""
    taken: Counter[int] = Counter()
    texts = set()
    for place in places:
        text = place.sequence[max(0, place.at - LEAD_IN) : place.at + 1 + link.lag_high].tobytes()
        if taken[place.document] < PER_DOCUMENT and not (by_text and text in texts):
            taken[place.document] += 1
            texts.add(text)
            yield place


def _above(places: list[Place], size: Callable[[Place], float], share: float) -> list[Place]:
    """Without the faint ones, at which a source often means something else, or a target has no chance."""
    peaks = {place.document: size(place) for place in sorted(places, key=size)}
    least = share * min(sorted(peaks.values())[-LEAST_DOCUMENTS:], default=0)
    return [place for place in places if size(place) >= least]


def _round_robin(places: list[Place], samples: int, reuse: bool) -> list[Place]:
    """In their order, except that no document gives another place until each has given one."""
    by_document = defaultdict(list)
    for place in places:
        by_document[place.document].append(place)
    each = by_document.values()
    rounds = zip(*map(cycle, each), strict=True) if reuse else zip_longest(*each)
    return list(islice((place for one in rounds for place in one if place), samples))
