"""In one sequence, what each earlier firing adds to each later one: B_lag[target, source] x the source's activation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tempsae.graph.edge import Head
from tempsae.graph.keys import NamedEnds, node_name

if TYPE_CHECKING:
    from scipy import sparse

    from tempsae.model.relations import Relations

UNREADABLE = "not read: a first token, a special one or an attention sink"


@dataclass
class Firing:
    """One feature at one token of a trace."""

    position: int
    id: int
    label: str | None
    activation: float
    from_earlier: float  # the sum of all the contributions to it
    layer: int | None = None  # in a circuit

    @property
    def name(self) -> str:
        return node_name(self.layer, self.id)


@dataclass
class Contribution(NamedEnds):
    """What one earlier firing adds to a later one, by the relations' account."""

    source: int
    target: int
    lag: int
    source_position: int
    target_position: int
    contribution: float  # `weight` x `source_activation`
    weight: float
    source_activation: float
    target_activation: float
    source_label: str | None
    target_label: str | None
    source_layer: int | None = None  # in a circuit
    target_layer: int | None = None
    heads: list[Head] = field(default_factory=list)  # in a circuit, those that carry it


@dataclass
class Predicted:
    """A likely next token after a trace's text."""

    id: int
    token: str
    probability: float
    sources: list[tuple[Firing, float]]  # firings at the last block, and what each adds to its logit


def contributions(
    relations: "Relations",
    z: "sparse.csr_array",
    min_lag: int,
    self_edges: bool,
    top: int,
    label: Callable[[int], str | None],
) -> tuple[list[Firing], list[Contribution]]:
    """Every firing, and the `top` contributions by size."""
    import numpy as np

    dense, delayed = z.toarray(), relations.edges.take(relations.edges.lag > 0)
    firings, found = [], []
    for position, row in enumerate(dense):
        into = delayed.take((delayed.lag <= position) & (row[delayed.target] != 0))
        earlier = dense[position - into.lag, into.source]
        amount = into.weight * earlier
        totals, active = np.bincount(into.target, amount, relations.n), np.flatnonzero(row)
        for feature in active[np.argsort(-np.abs(row[active]), kind="stable")].tolist():
            firings.append(Firing(position, feature, label(feature), float(row[feature]), float(totals[feature])))
        kept = np.flatnonzero((amount != 0) & (into.lag >= min_lag) & (self_edges | (into.source != into.target)))
        for at in kept[np.argsort(-np.abs(amount[kept]), kind="stable")[:top]]:
            source, target, lag, weight = (column[at].item() for column in into)
            figures = (float(amount[at]), weight, float(earlier[at]), float(row[target]))
            found.append(
                Contribution(source, target, lag, position - lag, position, *figures, label(source), label(target))
            )
    return firings, sorted(found, key=lambda one: -abs(one.contribution))[:top]
