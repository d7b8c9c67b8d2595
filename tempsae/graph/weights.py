"""A run's weights, as selection and every view read them: `B` and `M` here, or a circuit's in `circuit_weights.py`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tempsae.graph import ranking
from tempsae.graph.keys import Key, Link
from tempsae.graph.options import SelectionOptions
from tempsae.model.relations import Entries, Relations
from tempsae.model.response import Response
from tempsae.sequences.codes import CodeFiles

if TYPE_CHECKING:  # it imports torch
    from tempsae.graph.choosing import Training

Pairs = Sequence[tuple[int, int]]  # of a source and a target

_UNBOUNDED = (
    "The response of the fitted B and M to an impulse grows without bound, so no edge has a total effect, and "
    "`compare` judges by direct weights. The ranking and the tests do not use total effects."
)


class Weights(ABC):
    entries: Entries  # a weight for each pair of nodes and each lag that has one
    n: int  # nodes
    tau: int  # the longest lag
    direction: str  # how the direction of edges at one token was decided, as a sentence
    least_lag: int  # that --min-lag may be
    remedy: str  # for having no edges

    def by_lag(self, keys: Sequence[Key]) -> np.ndarray:
        """[keys, tau + 1] each pair's weights."""
        return self.entries.by_lag(keys, self.n, self.tau)

    @abstractmethod
    def links(self, keys: Sequence[Key]) -> list[Link]: ...

    @abstractmethod
    def ranked(self, options: SelectionOptions, training: Callable[[], "Training"]) -> list[Link]:
        """The top delayed edges, and then the top edges at one token. `training` is called only if it is needed."""

    @abstractmethod
    def own_keys(
        self, pairs: Pairs, known: Sequence[Key], min_lag: int, codes: Callable[[], CodeFiles | None]
    ) -> list[list[Key]]:
        """The edges that each pair stands for, where a user names no lags. `known` are selected or tested already."""

    @abstractmethod
    def strengths(self) -> Entries:
        """Each entry with its strength as its weight, so that no rescaling of a feature changes it."""

    @abstractmethod
    def neighbours(self, nodes: list[int], count: int) -> dict[int, list[Link]]:
        """Each node's strongest edges, up to `count` of each kind, in and out."""

    @abstractmethod
    def was_weighed(self, source: int, target: int) -> bool:
        """Whether the pair could have had a weight. If not, its having none says nothing."""

    @abstractmethod
    def comes_first(self, one: int, other: int) -> bool:
        """Whether an edge between two nodes at one token would run from the first."""

    @abstractmethod
    def is_testable(self, link: Link) -> bool: ...

    @abstractmethod
    def counts(self) -> dict[str, Any]:
        """How many there are, for `info`."""

    @cached_property
    def response(self) -> Response | None:
        """What gives total effects, if these weights have any."""
        return None

    @property
    def doubts(self) -> list[str]:
        return []

    def is_target(self, node: int) -> bool | None:
        """Where targets are chosen and this node could be one, whether its sources were weighed."""
        return None

    def unexplained(self, node: int) -> dict[str, float]:
        """For each earlier block, the share of the node that its edges from there leave."""
        return {}


class RelationWeights(Weights):
    """Within one block. An entry is a factor of the source's activation."""

    least_lag = 1
    remedy = "Train with more text, a lower --refit-penalty, or without --no-refit."

    def __init__(self, relations: Relations, direction: str) -> None:
        self._relations, self.direction = relations, direction
        self.entries, self.n, self.tau = relations.edges, relations.n, relations.tau

    def links(self, keys: Sequence[Key]) -> list[Link]:
        return ranking.links_of(self._relations, keys)

    def ranked(self, options: SelectionOptions, training: Callable[[], "Training"]) -> list[Link]:
        from tempsae.graph import choosing

        if options.rank == "general":
            return choosing.by_generality(self._relations, options, (own := training()), own.device)
        if options.group is not None:
            return choosing.by_weight_in_group(self._relations, options, training())
        return choosing.by_weight(self._relations, options)

    def own_keys(
        self, pairs: Pairs, known: Sequence[Key], min_lag: int, codes: Callable[[], CodeFiles | None]
    ) -> list[list[Key]]:
        """Its known lags, or else its own range in the training codes; and its edge of M, if it has one."""
        from tempsae.graph import choosing

        lags = {key[:2]: key[2:] for key in reversed(known) if key.lag_low >= min_lag}
        if new := [pair for pair in pairs if pair not in lags]:
            lags |= zip(new, choosing.own_lags(self._relations, new, min_lag, codes()), strict=True)
        of_m = self.links([Key(*pair, 0, 0) for pair in pairs])
        return [
            [Key(*pair, *lags[pair])] + [link.key] * bool(link.weight) for pair, link in zip(pairs, of_m, strict=True)
        ]

    def strengths(self) -> Entries:
        return self.entries._replace(weight=self._relations.strength(self.entries))

    def neighbours(self, nodes: list[int], count: int) -> dict[int, list[Link]]:
        """A pair stands at the lag of its largest weight, and is ranked by its strength summed over the lags, so
        that a relation spread over many is not lost."""
        found: dict[int, list[Link]] = defaultdict(list)
        relations, (source, target, lag, _) = self._relations, self.entries
        touching = (np.isin(source, nodes) | np.isin(target, nodes)) & (source != target)
        for of_kind in (lag > 0, lag == 0):
            entries = self.entries.take(touching & of_kind)
            pair = np.unique(entries.target * self.n + entries.source, return_inverse=True)[1]
            size = np.abs(np.bincount(pair, relations.strength(entries)))
            pooled = ranking.largest(entries, self.n)
            for own in (pooled.source, pooled.target):
                order = np.lexsort((-size, own))
                rank = np.arange(len(order)) - np.searchsorted(own[order], own[order])
                best = order[(rank < count) & np.isin(own[order], nodes)]
                for node, link in zip(own[best].tolist(), ranking.links(relations, pooled.take(best)), strict=True):
                    found[node].append(link)
        return found

    def was_weighed(self, source: int, target: int) -> bool:
        return source in self._kept and target in self._kept

    @cached_property
    def _kept(self) -> set[int]:
        return set(self._relations.kept.tolist())

    @cached_property
    def response(self) -> Response | None:
        response = Response(self._relations)
        return response if response.is_bounded else None

    @property
    def doubts(self) -> list[str]:
        return [] if self.response else [_UNBOUNDED]

    def comes_first(self, one: int, other: int) -> bool:
        return bool(self._relations.order[one] <= self._relations.order[other])

    def is_testable(self, link: Link) -> bool:
        """At one token and one site, an edit only measures how two vectors overlap."""
        return link.lag > 0

    def counts(self) -> dict[str, Any]:
        return {"entries": {"B": int((self.entries.lag > 0).sum()), "M": int((self.entries.lag == 0).sum())}}
