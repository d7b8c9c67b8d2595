"""From the options of `aggregate` to its links. It is given the training codes, and never the held-out ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np
import torch

from tempsae.base import progress
from tempsae.graph import general, ranking
from tempsae.graph.context import context_share
from tempsae.graph.keys import Key, Link
from tempsae.graph.occurrences import FEWEST_DOCUMENTS, USEFUL_LIFT, Tallies, in_whole_text, tally
from tempsae.graph.options import SelectionOptions
from tempsae.graph.profiles import Profiles
from tempsae.graph.tokens import FeatureTokens
from tempsae.model.relations import Relations
from tempsae.sequences.codes import CodeFiles

SETS_APART = 3.0  # times as many excess occurrences a token, in one group as in the other
_SHORTLIST = 2000  # delayed links whose occurrences are counted, and a quarter as many of M
_FINALISTS = 1000  # of those, whose context share is found


@dataclass(frozen=True)
class Training:
    """What a ranking may read besides the relations."""

    codes: CodeFiles  # of --group, if there is one
    against: CodeFiles | None  # of --against-group
    directions: np.ndarray  # [n, d] unit decoder rows
    lengths: np.ndarray  # [n] of the decoder rows
    piece: Callable[[int], str] | None  # a token's text
    device: torch.device


def by_weight(relations: Relations, options: SelectionOptions) -> list[Link]:
    return [link for edges in ranking.top_edges(relations, options) for link in ranking.links(relations, edges)]


def by_weight_in_group(relations: Relations, options: SelectionOptions, training: Training) -> list[Link]:
    """The paper's order, among the edges that the group's documents bear out."""
    links = by_weight(relations, replace(options, top=max(2 * _SHORTLIST, 3 * options.top)))
    kept = _in_group(links, tally(training.codes, links), training.against) > 0
    links = [link for link, ok in zip(links, kept, strict=True) if ok]
    delayed, instantaneous = [link for link in links if link.lag], [link for link in links if not link.lag]
    return delayed[: options.top] + instantaneous[: options.top]


def by_generality(
    relations: Relations, options: SelectionOptions, training: Training, device: torch.device
) -> list[Link]:
    codes, documents = training.codes, len(training.codes.documents())
    tokens = FeatureTokens.counted(codes, relations.n, training.piece)
    edges = ranking.eligible(relations, relations.edges, options)

    def best(links: list[Link], score: np.ndarray, shortlist: int) -> list[Link]:
        places = general.varied_order(links, score, tokens.word, max(shortlist, 3 * options.top), distinct=False)
        links, score = [links[place] for place in places], score[places]
        found = tally(codes, links)
        score = score * general.generality(links, found, documents)
        if training.against:
            score = score * _in_group(links, found, training.against)
        if training.piece and links and links[0].lag:
            places = general.varied_order(links, score, tokens.word, max(_FINALISTS, 3 * options.top), distinct=False)
            links, score = [links[place] for place in places], score[places]
            score = score * general.computed(starmap(context_share, in_whole_text(codes, links)))
        by_hand = bool(options.source or options.target)
        return [links[place] for place in general.varied_order(links, score, tokens.word, options.top, not by_hand)]

    progress.step("Ranking", 0, 3)
    proposed = edges.take(edges.lag >= options.min_lag)
    late, score = general.delayed(relations, proposed, codes, tokens, options.min_lag, device)
    progress.step("Ranking", 1, 3)
    chosen = best(late, score * general.firmness(relations, late, training.lengths), _SHORTLIST)
    progress.step("Ranking", 2, 3)
    at_once, score = general.instantaneous(relations, edges.take(edges.lag == 0), tokens, training.directions)
    chosen += best(at_once, score, _SHORTLIST // 4)
    progress.step("Ranking", 3, 3)
    return chosen


def _in_group(links: list[Link], found: Tallies, against: CodeFiles | None) -> np.ndarray:
    """0 for a link that its group does not bear out or that the other group shares; else how far it sets them apart."""
    sign = np.array([link.sign for link in links])
    support, expected = found.support.sum(0), found.expected.sum(0)
    more = (found.documents >= FEWEST_DOCUMENTS) & (support >= USEFUL_LIFT * expected)
    holds = np.where(sign > 0, more, (expected >= FEWEST_DOCUMENTS) & (USEFUL_LIFT * support <= expected))
    if against is None:
        return holds.astype(float)
    other = tally(against, links)
    here, there = (
        ((sign * (one.support - one.expected).sum(0)).clip(min=0) + 1) / max(one.tokens.sum(), 1)
        for one in (found, other)
    )
    return np.where(holds & (here >= SETS_APART * there), np.log((here / there).clip(max=general.AMPLE_RATIO)), 0)


def own_lags(
    relations: Relations, pairs: Sequence[tuple[int, int]], min_lag: int, codes: CodeFiles | None
) -> list[tuple[int, int]]:
    """Each pair's range of lags in the training `codes`, or without those, the lag of its largest weight."""
    weights = ranking.by_lag(relations, [Key(*pair, min_lag, relations.tau) for pair in pairs])[:, min_lag:]
    if codes is None:
        return [(lag, lag) for lag in (min_lag + np.abs(weights).argmax(1)).tolist()]
    source, target = np.array(pairs).T
    low, high = Profiles.summed(codes, source, target, relations.tau).ranges(
        np.where(weights.sum(1) < 0, -1, 1), min_lag
    )
    return list(zip(low.tolist(), high.tolist(), strict=True))
