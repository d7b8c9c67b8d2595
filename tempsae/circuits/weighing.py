"""The edges into one block's features from every earlier block, in pieces of bounded memory."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tempsae.base.chunks import chunked
from tempsae.circuits.contributions import Found, contributions
from tempsae.circuits.edges import edges_of
from tempsae.circuits.firings import Firings
from tempsae.graph.circuit_tables import TARGET, CircuitTables, table
from tempsae.lm.language_model import LanguageModel
from tempsae.model.block import Block

LEAST_FIRINGS = 16  # documents, without which a feature is no target
PIECE_BYTES = 1 << 30


def weigh(
    model: LanguageModel,
    sources: Sequence[Block],
    target: Block,
    firings: Firings,
    advance: Callable[[int], None] = lambda count: None,
    method: Callable[..., Found] = contributions,
) -> CircuitTables:
    """For every feature in `firings`. What is found for one does not depend on the others."""
    found = method(model, sources, target, firings, advance)
    features, first = np.unique(firings.table["feature"], return_index=True)
    parts = []
    for feature, activations in zip(features.tolist(), np.split(firings.table["activation"], first[1:]), strict=True):
        count, level = len(activations), float(activations.mean())
        for source in sources:
            edges, by_lag = edges_of(found[source.layer, feature], source, (target.layer, feature), count, level)
            figures = (count, level, firings.spread(feature), 1 - edges["share"].sum())
            parts.append(CircuitTables(edges, by_lag, table(TARGET, target.layer, feature, source.layer, *figures)))
    return CircuitTables.joined(parts)


def pieces(firings: Firings, sources: Sequence[Block], most: int | None = None) -> Iterator[Firings]:
    """Sets of at most `most` targets, whose contributions fit in PIECE_BYTES.

    Targets that reach equally far into the order of documents go together, since they share the most sequences.
    """
    features, first = np.unique(firings.table["feature"], return_index=True)
    lengths = firings.table["position"] + 1
    tokens, lags = np.add.reduceat(lengths, first), np.maximum.reduceat(lengths, first)
    size = sum(8 * source.active * tokens + 4 * source.site.width * lags for source in sources)
    size = np.maximum(size, PIECE_BYTES / (most or np.inf))
    order = np.argsort(np.maximum.reduceat(firings.table["turn"], first), kind="stable")
    for chosen in chunked(order, lambda index: size[index], PIECE_BYTES):
        yield firings.only(features[chosen])
