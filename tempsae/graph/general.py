"""The general ranking: relations that hold over a range of lags, in many wordings and many documents.

Such a relation is spread thinly over B's lags, where a maximum over lags cannot see it. So B only proposes the pairs,
and the training codes score them. docs/method.md gives the reason for each factor.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np
import torch

from tempsae.graph import ranking
from tempsae.graph.keys import Key, Link
from tempsae.graph.occurrences import GENERAL_DOCUMENTS, Tallies, ratio
from tempsae.graph.profiles import Profiles
from tempsae.graph.tokens import FeatureTokens
from tempsae.model.relations import Entries, Relations
from tempsae.sequences.codes import Codes

PASSAGE = 6  # tokens that make a repeat here. Templates with a name or a date filled in share no longer ones.
LEAST_RATIO, AMPLE_RATIO = 2.0, 30.0  # of a pair's sum over its range, to the usual
NEAR_DUPLICATE = 0.7  # a cosine: of two features' tokens, or of their decoder rows
_FIRM = 0.02  # the strength over its lags from which an edge has its full weight. It is the least default penalty
_DOUBTFUL = 0.15  # the weight of an edge that the training text does not show to be general, against 1.15
_CONTEXT_SHARES = (0.3, 0.8)  # from the first to the second, an edge gains its full weight
_OF_THE_TEXT = 0.1  # the weight of an edge below them, against 1.1
_REUSE = 0.8  # a score is multiplied by this for each better edge with the same feature or word


def delayed(
    relations: Relations,
    edges: Entries,
    codes: Iterable[Codes],
    tokens: FeatureTokens,
    min_lag: int,
    device: torch.device,
) -> tuple[list[Link], np.ndarray]:
    """A link for each pair of `edges` that stands out over some range of lags, and its score."""
    pairs, pair = np.unique(edges.source * relations.n + edges.target, return_inverse=True)
    (source, target), sign = np.divmod(pairs, relations.n), np.sign(np.bincount(pair, edges.weight))
    profiles = Profiles.summed(codes, source, target, relations.tau, device)
    low, high = profiles.ranges(sign, min_lag)
    after, before, chance, peak = profiles.within(low, high)
    usual = np.where(sign > 0, np.maximum(before, chance), np.minimum(before, chance))
    more, less = np.maximum(after, usual), np.minimum(after, usual)
    times = (more / less.clip(min=1e-30)).clip(1, AMPLE_RATIO)

    # The excess beyond the best single lag, as a correlation. A pair at one fixed lag keeps a trace, and comes last.
    spread = np.where(sign > 0, after - 0.999 * peak, usual * (high - low + 0.001) / (high - low + 1))
    size = np.hypot(relations.sd, relations.mean).clip(min=1e-12)
    excess = spread * (1 - 1 / times) / (size[source] * size[target] * np.sqrt(high - low + 1))
    specific = tokens.purity * tokens.rarity
    score = np.sqrt(excess * specific[source] * specific[target]) * np.log(times)
    if tokens.explained is not None:  # a target that only remembers its source says nothing new
        rise = (profiles.after - profiles.chance)[:, 1:].clip(min=0) / (size[source] * size[target])[:, None]
        by_source, by_token = np.square(rise / profiles.tokens).sum(1), tokens.explained[target] + 1e-9
        score *= by_token / (by_token + by_source)

    # Its weights within the range must have its sign too.
    inside = (edges.lag >= low[pair]) & (edges.lag <= high[pair])
    agrees = sign * np.bincount(pair, edges.weight * inside) > 0
    kept = np.flatnonzero(agrees & (times >= LEAST_RATIO) & (sign * (after - usual) > 0))
    kept = kept[np.lexsort((source[kept], target[kept]))]
    keys = map(Key._make, np.stack([source, target, low, high], axis=1)[kept].tolist())
    return ranking.links_of(relations, list(keys)), score[kept]


def instantaneous(
    relations: Relations, edges: Entries, tokens: FeatureTokens, directions: np.ndarray
) -> tuple[list[Link], np.ndarray]:
    """The positive edges of M whose two features are not near-duplicates, and their scores."""
    differ = [tokens.word[one] != tokens.word[other] for one, other in zip(*edges[:2], strict=True)]
    edges = edges.take((edges.weight > 0) & np.array(differ, bool))
    overlap = np.array([directions[one] @ directions[other] for one, other in zip(*edges[:2], strict=True)])
    edges = edges.take(np.maximum(np.abs(overlap), tokens.alike(edges.source, edges.target)) < NEAR_DUPLICATE)
    return ranking.links(relations, edges), relations.strength(edges) * tokens.purity[edges.source] ** 0.5


def firmness(relations: Relations, links: list[Link], lengths: np.ndarray) -> np.ndarray:
    """A factor for each score, against edges that another seed would lose. `lengths` are those of the decoder rows.

    A feature that rebuilds little of the activations is seldom learnt twice, and a weight that barely passed the
    refit's penalty is seldom kept twice.
    """
    keys = [link.key for link in links]
    source, target, low, _ = np.array(keys, np.int64).reshape(-1, 4).T
    strength = relations.strength(Entries(source, target, low, ranking.total_weights(relations, keys)))
    size = relations.sd * lengths
    return size[source] * size[target] * np.minimum(np.abs(strength) / _FIRM, 1)


def generality(links: list[Link], found: Tallies, documents: int) -> np.ndarray:
    """A factor for each score: how clear of the bar for a general edge its training occurrences are."""

    def ramp(value: np.ndarray, nothing: float, full: float) -> np.ndarray:
        return np.nan_to_num((value - nothing) / (full - nothing)).clip(0, 1)

    support, enough = found.support.sum(0), min(GENERAL_DOCUMENTS, documents / 5)
    varied = np.where([link.lag > 0 for link in links], ramp(ratio(found.commonest_phrase, support), 0.5, 0.3), 1)
    clear = ramp(found.documents, enough / 3, enough) * varied * ramp(ratio(support, found.expected.sum(0)), 1.8, 2.6)
    return (_DOUBTFUL + clear) * ((support + 1) / (support + found.repeats + 1)) ** 2


def computed(shares: Iterable[float | None]) -> np.ndarray:
    """A factor for each score, from its context share: a target that only detects its own token comes last."""
    known = np.array([share or 0.0 for share in shares])
    return _OF_THE_TEXT + np.interp(known, _CONTEXT_SHARES, (0, 1))


def varied_order(links: list[Link], score: np.ndarray, words: list[Hashable], count: int, distinct: bool) -> list[int]:
    """The places of the best `count` links, taken greedily so that no feature or word fills the list.

    With `distinct`, a pair of words is taken only once.
    """
    waiting = [(-value, place) for place, value in enumerate(score.tolist()) if value > 0]
    heapq.heapify(waiting)
    uses: Counter[Hashable] = Counter()
    chosen: list[int] = []
    while waiting and len(chosen) < count:
        was, place = heapq.heappop(waiting)
        link = links[place]
        pair = ("pair", words[link.source], words[link.target], link.sign)
        keys = (link.source, link.target, ("from", words[link.source]), ("to", words[link.target]))
        if distinct and uses[pair]:
            continue
        if (now := -float(score[place]) * _REUSE ** max(uses[key] for key in keys)) > was:
            heapq.heappush(waiting, (now, place))
        else:
            uses.update((*keys, pair))
            chosen.append(place)
    return chosen
