"""What earlier firings add to later ones: across blocks by removal, and within a block by the relations' account."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tempsae.model.relations import Relations
from tempsae.prompt.options import PromptOptions
from tempsae.prompt.records import Contribution, Firing, Inflow, Predicted, contribution
from tempsae.prompt.removals import Removals
from tempsae.prompt.state import EMBEDDING, PromptState

LEAST_PART = 0.1  # of its target's activation, for a contribution to be on a path


def by_relations(prompt: PromptState, relations: Relations, options: PromptOptions) -> list[Contribution]:
    """The largest of B_lag[target, source] x the source's activation. It also sets each firing's `from_earlier`."""
    z, delayed = prompt.codes[None], relations.edges.take(relations.edges.lag > 0)
    firings, found = {(one.position, one.id): one for one in prompt.firings}, []
    for position, row in enumerate(z):
        into = delayed.take((delayed.lag <= position) & (row[delayed.target] != 0))
        amounts = into.weight * z[position - into.lag, into.source]
        totals = np.bincount(into.target, amounts, relations.n)
        for feature in np.flatnonzero(row).tolist():
            firings[position, feature].from_earlier = float(totals[feature])
        is_wanted = (into.lag >= options.min_lag) & (options.self_edges | (into.source != into.target))
        for one in _largest(amounts * is_wanted, options.top):
            source, target = firings[position - into.lag[one], into.source[one]], firings[position, into.target[one]]
            found.append(contribution(source, target, float(amounts[one])))
    return sorted(found, key=lambda one: -abs(one.contribution))[: options.top]


def by_removal(removals: Removals, options: PromptOptions) -> list[Contribution]:
    """The largest losses anywhere. It also sets each firing's `from_earlier`, from the nearest earlier block."""
    firings = removals.prompt.firings
    entries = removals.on_firings[: len(firings)].tocoo()
    positions = np.array([one.position for one in firings], np.int64)
    depths = np.array([list(removals.prompt.blocks).index(one.layer) for one in firings], np.int64)
    lags = positions[entries.col] - positions[entries.row]
    counts = (lags > 0) & (depths[entries.col] - depths[entries.row] == 1)
    for firing, total in zip(firings, np.bincount(entries.col, entries.data * counts, len(firings)), strict=True):
        firing.from_earlier = float(total)
    return [
        contribution(firings[entries.row[one]], firings[entries.col[one]], float(entries.data[one]))
        for one in _largest(entries.data * (lags >= options.min_lag), options.top)
    ]


def paths(removals: Removals, predictions: Sequence[Predicted]) -> tuple[list[Contribution], list[Inflow]]:
    """Back from the words' sources, a block at a time, to the embeddings.

    Into each firing go the largest part at its own token, the largest at an earlier one, and any other source of a
    word. Firings are chosen apart from errors and embeddings.
    """
    prompt = removals.prompt
    sources = {firing.place for word in predictions for firing, _ in word.sources}
    points = [EMBEDDING, *(block.site.point for block in prompt.blocks.values())]
    reached, edges, inflows = set(sources), [], []
    for earlier, point in reversed(list(pairwise(points))):
        for number, target in enumerate(prompt.firings):
            if target.place not in reached or prompt.point(target) != point:
                continue
            kinds = set()
            for part, amount in ((prompt.parts[one], amount) for one, amount in removals.into(number)):
                if amount / target.activation < LEAST_PART or prompt.point(part) != earlier:
                    continue
                kind = (type(part), part.position == target.position)
                if isinstance(part, Firing) and (kind not in kinds or part.place in sources):
                    edges.append(contribution(part, target, amount))
                    reached.add(part.place)
                elif not isinstance(part, Firing) and kind not in kinds:
                    inflows.append(Inflow(part, target, amount))
                kinds.add(kind)
    return edges, inflows


def _largest(amounts: np.ndarray, count: int) -> np.ndarray:
    order = np.argsort(-abs(amounts), kind="stable")[:count]
    return order[amounts[order] != 0]
