"""A circuit's weights: from the features of earlier blocks to those of later ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.graph import circuit_ranking
from tempsae.graph.circuit_tables import CircuitTables
from tempsae.graph.keys import Key, Link, Nodes
from tempsae.graph.options import SelectionOptions
from tempsae.graph.weights import Pairs, Weights
from tempsae.model.relations import Entries
from tempsae.sequences.codes import CodeFiles

if TYPE_CHECKING:
    from tempsae.graph.choosing import Training


class CircuitWeights(Weights):
    """An entry is what the source adds to a firing of the target, and not a factor of the source's activation."""

    direction = "An edge at one token runs from an earlier block to a later one, so its direction is known."
    least_lag = 0
    remedy = "Try more --firings."

    def __init__(self, tables: CircuitTables, nodes: Nodes, tau: int, by_node: Mapping[str, np.ndarray]) -> None:
        self.tables, self.nodes, self.n, self.tau = tables, nodes, len(nodes), tau
        self.strength = by_node["strength"]  # by which a node's firings are drawn
        self._count, self._worth = by_node["count"], by_node.get("worth")
        by_lag, edges = tables.by_lag, tables.edges
        self.entries = Entries(*self._ends(by_lag), by_lag["lag"].astype(np.int64), by_lag["weight"])
        self.keys = np.stack([*self._ends(edges), edges["lag_low"], edges["lag_high"]], axis=1)  # of `tables.edges`
        self.targets: dict[int, list[np.void]] = {}  # the rows of `tables.targets`, by node
        for node, row in zip(self._numbers(tables.targets, "target").tolist(), tables.targets, strict=True):
            self.targets.setdefault(node, []).append(row)

    def _ends(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._numbers(table, "source"), self._numbers(table, "target")

    def _numbers(self, table: np.ndarray, end: str) -> np.ndarray:
        layers = np.array(list(self.nodes.sizes))
        firsts = np.array([self.nodes.first(layer) for layer in self.nodes.sizes])
        return firsts[np.searchsorted(layers, table[f"{end}_layer"])] + table[end]

    @cached_property
    def _rows(self) -> dict[Key, int]:
        return {Key(*key): row for row, key in enumerate(self.keys.tolist())}

    @cached_property
    def _worths(self) -> np.ndarray | None:
        """An edge's is its target's, times the square of its share. No removal takes more than the whole target."""
        if self._worth is None:
            return None
        return self._worth[self.keys[:, 1]] * np.minimum(self.tables.edges["share"] ** 2, 1)

    def keys_of(self, source: int, target: int) -> list[Key]:
        """Of all the pair's edges."""
        own = self.keys[(self.keys[:, 0] == source) & (self.keys[:, 1] == target)]
        return [Key(*key) for key in own.tolist()]

    def ranked(self, options: SelectionOptions, training: Callable[[], "Training"]) -> list[Link]:
        if options.group is not None:
            raise InputError("A circuit's weights come from all its text, so it has no groups. Leave out --group.")
        source, target, low, _ = self.keys.T
        allowed = (low >= options.min_lag) & (self._count[[source, target]] >= options.min_count).all(0)
        for ends, names in ((source, options.source), (target, options.target)):
            allowed &= np.isin(ends, list(map(self.nodes.number, names))) if names else True
        score = np.abs(self.tables.edges["weight" if options.rank == "raw" else "share"])
        if options.rank == "general" and self._worths is None:
            progress.warn("This circuit has no worths, so it is ranked by share. `tempsae circuit` again adds them.")
        elif options.rank == "general":
            score = self._worths
        rows = circuit_ranking.best_rows(self.nodes, self.keys, score, allowed, options)
        return self.links([Key(*key) for key in self.keys[rows].tolist()])

    def own_keys(
        self, pairs: Pairs, known: Sequence[Key], min_lag: int, codes: Callable[[], CodeFiles | None]
    ) -> list[list[Key]]:
        """A pair that has no edge is taken over every lag from 1."""
        return [self.keys_of(*pair) or [Key(*pair, 1, self.tau)] for pair in pairs]

    def links(self, keys: Sequence[Key]) -> list[Link]:
        return list(map(self._link, keys, self.by_lag(keys)))

    def _link(self, key: Key, by_lag: np.ndarray) -> Link:
        """Over other lags than its edge's, a pair has the part of its weight that lies within them."""
        if key.source >= self.nodes.first(self.nodes.place(key.target)[0]):
            raise InputError(f"{self.nodes.key_name(key)} cannot be an edge: its source must be at an earlier block.")
        within = by_lag[key.lag_low : key.lag_high + 1]
        weight, t, worth = float(within.sum()), None, None
        if (row := self._rows.get(key)) is not None:
            weight, t = self.tables.edges[row][["weight", "t"]].item()
            worth = None if self._worths is None else float(self._worths[row])
        share = weight / float(self.targets[key.target][0]["level"]) if key.target in self.targets else None
        return Link(
            kind="delayed" if key.lag_high else "instantaneous",
            lag=key.lag_low + int((within * np.sign(weight)).argmax()),
            weight=weight,
            strength=share or 0.0,
            share=share,
            t=t,
            worth=worth,
            **key._asdict(),
        )

    def strengths(self) -> Entries:
        level = np.full(self.n, np.inf)
        level[self._numbers(self.tables.targets, "target")] = self.tables.targets["level"]
        return self.entries._replace(weight=self.entries.weight / level[self.entries.target])

    def neighbours(self, nodes: list[int], count: int) -> dict[int, list[Link]]:
        """Into a node, the edges from each block are counted apart."""
        edges, found = self.tables.edges, defaultdict(list)
        order = np.argsort(-np.abs(edges["share"]), kind="stable")
        for end in ("target", "source"):
            own, taken, chosen = self._numbers(edges, end), Counter[Any](), []
            for row in order[np.isin(own[order], nodes)].tolist():
                key = Key(*self.keys[row].tolist())
                group = (own[row], key.lag_high > 0, edges[row]["source_layer"])
                taken[group] += 1
                if taken[group] <= count:
                    chosen.append(key)
            for link in self.links(chosen):
                found[getattr(link, end)].append(link)
        return found

    def was_weighed(self, source: int, target: int) -> bool:
        layer, _ = self.nodes.place(source)
        return any(row["source_layer"] == layer for row in self.targets.get(target, ()))

    def comes_first(self, one: int, other: int) -> bool:
        return one <= other

    def is_testable(self, link: Link) -> bool:
        return True

    def counts(self) -> dict[str, Any]:
        bands = np.bincount(self.tables.edges["lag_low"].clip(max=2), minlength=3).tolist()
        return {
            "targets": len(self.targets),
            "edges": dict(zip(("at one token", "at lag 1", "later"), bands, strict=True)),
        }

    def is_target(self, node: int) -> bool | None:
        return node in self.targets if node >= next(iter(self.nodes.sizes.values())) else None

    def unexplained(self, node: int) -> dict[str, float]:
        return {str(row["source_layer"]): float(row["unexplained"]) for row in self.targets.get(node, ())}
