"""A circuit's folder: a run whose nodes are the features of several blocks, and whose edges join those blocks.

It has its own copy of each dictionary, and codes at all its blocks, so it needs none of the runs that it came from.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from tempsae.artifacts import folders
from tempsae.base.errors import InputError
from tempsae.graph import ranking
from tempsae.graph.keys import Key, Link, Nodes
from tempsae.lm.site import Site
from tempsae.model.circuit import Weights
from tempsae.model.relations import Entries, Relations
from tempsae.runs.folder import Run, maker_of
from tempsae.sequences.codes import CodeFiles
from tempsae.settings.base import Location

if TYPE_CHECKING:
    import torch

    from tempsae.model.block import Block

WEIGHTS = "circuit.safetensors"


def dictionary_name(layer: int) -> str:
    return f"dictionary-{layer}.safetensors"


def open_run(location: Location) -> Run:
    """A finished run, whether of one block or a circuit."""
    is_circuit = maker_of(folders.read_header(location, folders.RUN)) == Circuit.maker
    return Circuit(location) if is_circuit else Run(location)


class Circuit(Run):
    site: Site  # of its last block
    maker = "circuit"
    direction = "An edge at one token runs from an earlier block to a later one, so its direction is known."

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.blocks = {block.site.layer: block for block in self.manifest.blocks}
        self.nodes = Nodes({layer: block.features for layer, block in self.blocks.items()})

    @cached_property
    def _stored(self) -> dict[str, np.ndarray]:
        return self._arrays(WEIGHTS)

    @cached_property
    def weights(self) -> Weights:
        return Weights.from_arrays(self._stored)

    @property
    def strengths(self) -> np.ndarray:
        """Each node's, by which its firings are drawn."""
        return self._stored["strength"]

    @cached_property
    def relations(self) -> Relations:
        """An entry is what the source adds to a firing of the target, and not a factor of the source's activation."""
        by_lag, every = self.weights.by_lag, np.arange(len(self.nodes))
        entries = Entries(*self._ends(by_lag), by_lag["lag"].astype(np.int64), by_lag["weight"])
        offset = np.broadcast_to(np.float32(0), (self.manifest.tau + 1, len(every)))
        return Relations(entries, offset, every, every, *(self._stored[name] for name in ("count", "mean", "sd")))

    @cached_property
    def held_out_codes(self) -> CodeFiles:
        """Their repeated passages were marked against the training text of all the runs."""
        codes = self._codes("held-out")
        return replace(codes, repeated=np.split(self._stored["repeated"], np.cumsum([*map(len, codes)])[:-1]))

    @property
    def dictionary(self) -> NoReturn:
        raise InputError(f"{self.path} is a circuit, with a dictionary for each block. Give one of its runs instead.")

    def block(self, layer: int | None, device: "torch.device") -> "Block":
        from tempsae.model.block import Block

        record, first = self.blocks[layer or 0], self.nodes.first(layer)
        dictionary = self._dictionary(dictionary_name(record.site.layer), record.activation, record.k).to(device)
        usual = self.relations.mean[first : first + record.features]
        return Block(record.site, dictionary, record.outlier_cutoff or np.inf, usual, record.quality.l0)

    @cached_property
    def directions(self) -> np.ndarray:
        """Zero for a feature whose vector is not in the residual stream's space."""
        width = max((block.site.width for block in self.blocks.values() if block.site.in_stream), default=1)
        parts = (
            self._dictionary(dictionary_name(layer), block.activation, block.k).directions().numpy()
            if block.site.in_stream
            else np.zeros((block.features, width), np.float32)
            for layer, block in self.blocks.items()
        )
        return np.concatenate(list(parts))

    def neuronpedia(self, layer: int | None) -> str | None:
        return self.blocks[layer or 0].neuronpedia

    def was_weighed(self, source: int, target: int) -> bool:
        layer, _ = self.nodes.place(source)
        return any(row["source_layer"] == layer for row in self.targets.get(target, ()))

    def is_testable(self, link: Link) -> bool:
        return True

    # Edges.

    def _ends(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._numbers(table, "source"), self._numbers(table, "target")

    def _numbers(self, table: np.ndarray, end: str) -> np.ndarray:
        firsts = np.array([self.nodes.first(layer) for layer in self.blocks])
        return firsts[np.searchsorted(list(self.blocks), table[f"{end}_layer"])] + table[end]

    @cached_property
    def keys(self) -> np.ndarray:
        """[edges, 4]: the key of each of `weights.edges`."""
        edges = self.weights.edges
        return np.stack([*self._ends(edges), edges["lag_low"], edges["lag_high"]], axis=1)

    @cached_property
    def targets(self) -> dict[int, list[np.void]]:
        """The rows of `weights.targets`, by node."""
        found = defaultdict(list)
        for node, row in zip(self._numbers(self.weights.targets, "target").tolist(), self.weights.targets, strict=True):
            found[node].append(row)
        return dict(found)

    def unexplained(self, node: int) -> dict[str, float]:
        return {str(row["source_layer"]): float(row["unexplained"]) for row in self.targets.get(node, ())}

    @cached_property
    def _rows(self) -> dict[Key, int]:
        return {Key(*key): row for row, key in enumerate(self.keys.tolist())}

    def keys_of(self, source: int, target: int, lags: tuple[int, int] | None) -> list[Key]:
        """With no lags, those of all the pair's edges. A pair that has none is taken over every lag from 1."""
        if lags:
            return [Key(source, target, *lags)]
        own = self.keys[(self.keys[:, 0] == source) & (self.keys[:, 1] == target)]
        return [Key(*key) for key in own.tolist()] or [Key(source, target, 1, self.manifest.tau)]

    def links(self, keys: Sequence[Key]) -> list[Link]:
        """Over other lags than its edge's, a pair has the part of its weight that lies within them."""
        found = []
        for key, by_lag in zip(keys, ranking.by_lag(self.relations, keys), strict=True):
            if self.nodes.place(key.source)[0] >= self.nodes.place(key.target)[0]:  # type: ignore[operator]
                raise InputError(
                    f"{self.nodes.key_name(key)} cannot be an edge: its source must be at an earlier block."
                )
            within = by_lag[key.lag_low : key.lag_high + 1]
            weight, t = float(within.sum()), None
            if (row := self._rows.get(key)) is not None:
                weight, t = self.weights.edges[row][["weight", "t"]].item()
            share = weight / float(self.targets[key.target][0]["level"]) if key.target in self.targets else None
            peak = key.lag_low + int((within * np.sign(weight)).argmax())
            kind = "delayed" if key.lag_high else "instantaneous"
            lags = {"lag_low": key.lag_low, "lag_high": key.lag_high}
            found.append(Link(kind, key.source, key.target, peak, weight, share or 0.0, share=share, t=t, **lags))  # type: ignore[arg-type]
        return found

    def entry_strengths(self) -> Entries:
        entries, level = self.relations.edges, np.full(len(self.nodes), np.inf)
        level[self._numbers(self.weights.targets, "target")] = self.weights.targets["level"]
        return entries._replace(weight=entries.weight / level[entries.target])

    def strongest(self, end: int, count: int) -> np.ndarray:
        """Whether each edge is among the `count` largest of its kind at its source (0) or its target (1)."""
        keys, edges = self.keys, self.weights.edges
        group = (keys[:, end] * 2 + (keys[:, 3] > 0)) * 10_000 + edges["source_layer"] * end
        order = np.lexsort((-np.abs(edges["share"]), group))
        rank = np.empty(len(order), int)
        rank[order] = np.arange(len(order)) - np.searchsorted(group[order], group[order])
        return rank < count

    def neighbours(self, nodes: list[int], count: int) -> dict[int, list[Link]]:
        """Into each node, `count` edges of each kind from each block. Out of it, `count` of each kind."""
        found = defaultdict(list)
        order = np.argsort(-np.abs(self.weights.edges["share"]), kind="stable")
        for end in (1, 0):
            rows = order[(self.strongest(end, count) & np.isin(self.keys[:, end], nodes))[order]]
            for link in self.links([Key(*key) for key in self.keys[rows].tolist()]):
                found[link.key[end]].append(link)
        return found
