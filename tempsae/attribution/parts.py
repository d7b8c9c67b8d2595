"""A batch's features, heads and edges: what gradients estimate that each moves, and what really swapping it does.

    estimate = (corrupt - clean activation) . (the mean gradient of the margin's loss, from clean to corrupt)

To swap an edge, we swap its source, and then give the clean model only the change that this makes in its target.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempsae.attribution.swapping import EMBEDDING, Swap, Swapped, Swaps, batches
from tempsae.attribution.task import PairRow
from tempsae.base import progress
from tempsae.editing.engine import Engine
from tempsae.lm.site import HookPoint
from tempsae.model.block import Block

Unit = tuple[int, int]  # a block, and a feature or a head of it
Ends = tuple[Unit, Unit]


class EdgeTrial(NamedTuple):
    lost: np.ndarray  # of each row's margin
    by_lag: np.ndarray  # the estimate, summed over the rows. Lags count from the source's main token in each


@dataclass(frozen=True)
class Anatomy:
    """What can be swapped in a model."""

    engine: Engine
    blocks: Mapping[int, Block]  # from the first to the last
    head_counts: Mapping[int, int]  # by block

    @property
    def heads(self) -> list[Unit]:
        return [(layer, head) for layer, count in self.head_counts.items() for head in range(count)]

    def in_batches(self, stage: str, rows: Sequence[PairRow]) -> Iterator["Parts"]:
        points = [*(block.site.point for block in self.blocks.values()), *map(_output, self.head_counts), EMBEDDING]
        for batch in progress.counted(stage, batches(rows, self.engine.model, [*self.blocks.values()]), len(rows), len):
            yield Parts(self, Swaps(self.engine, batch, points))


class Parts:
    def __init__(self, anatomy: Anatomy, swaps: Swaps) -> None:
        self._blocks, self._head_counts = anatomy.blocks, anatomy.head_counts
        self.swaps, self.rows = swaps, swaps.rows
        self._gradients: dict[int, Tensor] = {}

    def changes(self, layer: int) -> Tensor:
        """[rows, T, n]: each feature's corrupt less its clean activation."""
        return self.swaps.codes(self._blocks[layer])[1]

    def slopes(self, layer: int, features: list[int] | slice = slice(None)) -> Tensor:
        """[rows, T, features]: the mean gradient along each one's decoder row."""
        block, point = self._blocks[layer], self._blocks[layer].site.point
        if layer not in self._gradients:
            self._gradients[layer] = self.swaps.slopes(point, [point])[point]
        return self._gradients[layer] @ block.decoder[features].T

    def head_estimates(self) -> np.ndarray:
        """For each of `Anatomy.heads`, summed over the rows."""
        if not (outputs := list(map(_output, self._head_counts))):
            return np.zeros(0)
        slopes = self.swaps.slopes(EMBEDDING, outputs)
        products = [(self.swaps.difference(point) * slopes[point]).sum((0, 1)) for point in outputs]
        by_head = [one.view(count, -1).sum(1) for one, count in zip(products, self._head_counts.values(), strict=True)]
        return torch.cat(by_head).cpu().numpy()

    def swap_heads(self, heads: Sequence[Unit]) -> list[np.ndarray]:
        swaps = [self.swaps.head(layer, head, self._head_counts[layer]) for layer, head in heads]
        return [one.lost for one in self.swaps.run(swaps)]

    def swap_features(self, layer: int, features: Sequence[int], read: Sequence[HookPoint] = ()) -> list[Swapped]:
        """Each alone."""
        change = self.changes(layer)
        return self.swaps.run([self._along(layer, feature, change[..., feature]) for feature in features], read)

    def edge_estimates(self, listed: Mapping[int, list[int]]) -> Iterator[tuple[Ends, float]]:
        """Of every edge between these features of each block, summed over the rows."""
        for source, layer, changes in self._target_changes(listed, listed):
            estimates = (changes * self.slopes(layer, listed[layer])).sum((0, 1)).tolist()
            yield from (((source, (layer, target)), one) for target, one in zip(listed[layer], estimates, strict=True))

    def swap_edges(self, edges: Sequence[Ends], with_lags: bool = False) -> dict[Ends, EdgeTrial]:
        sources, targets = (_by_block([ends[side] for ends in edges]) for side in (0, 1))
        main = {layer: self._main_tokens(layer, own) for layer, own in sources.items() if with_lags}
        swaps: dict[Ends, Swap] = {}
        by_lag: dict[Ends, np.ndarray] = {}
        for source, layer, changes in self._target_changes(sources, targets):
            for column, target in enumerate(targets[layer]):
                if (ends := (source, (layer, target))) not in edges:
                    continue
                swaps[ends], by_lag[ends] = self._along(layer, target, changes[..., column]), np.zeros(1)
                if with_lags:
                    estimates = (changes[..., column] * self.slopes(layer, [target])[..., 0]).cpu().numpy()
                    lags = np.arange(estimates.shape[1]) - main[source[0]][source[1]][:, None]
                    by_lag[ends] = np.bincount(lags.clip(0).ravel(), estimates.ravel())
        swapped = self.swaps.run(list(swaps.values()))
        return {ends: EdgeTrial(one.lost, by_lag[ends]) for ends, one in zip(swaps, swapped, strict=True)}

    def swap_routes(self, routes: Sequence[Ends]) -> dict[Ends, np.ndarray]:
        """From a feature to a head: what is lost when only that head sees the feature's swap."""
        swaps = {}
        for layer, features in _by_block([feature for feature, _ in routes]).items():
            outputs = sorted({_output(head[0]) for feature, head in routes if feature[0] == layer})
            for feature, (_, seen) in zip(features, self.swap_features(layer, features, outputs), strict=True):
                for at, head in (head for source, head in routes if source == (layer, feature)):
                    swap = self.swaps.head(at, head, self._head_counts[at], seen[_output(at)])
                    swaps[(layer, feature), (at, head)] = swap
        return {route: one.lost for route, one in zip(swaps, self.swaps.run(list(swaps.values())), strict=True)}

    def _target_changes(
        self, sources: Mapping[int, list[int]], targets: Mapping[int, list[int]]
    ) -> Iterator[tuple[Unit, int, Tensor]]:
        """For each source and each later block, the [rows, T, targets] changes that swapping the source makes."""

        def codes(layer: int, seen: dict[HookPoint, Tensor]) -> Tensor:
            block = self._blocks[layer]
            return block.dictionary.encode(block.centred(seen[block.site.point]))[..., targets[layer]]

        clean = {layer: codes(layer, self.swaps.clean) for layer in targets}
        used = {layer: self.swaps.codes(self._blocks[layer])[0][..., None] for layer in targets}
        for layer, features in sources.items():
            if not (later := [other for other in targets if other > layer]):
                continue
            swapped = self.swap_features(layer, features, [self._blocks[other].site.point for other in later])
            for feature, (_, seen) in zip(features, swapped, strict=True):
                for other in later:
                    yield (layer, feature), other, (codes(other, seen) - clean[other]) * used[other]

    def _main_tokens(self, layer: int, features: list[int]) -> dict[int, np.ndarray]:
        """For each feature, the position in each row at which its estimate is largest."""
        estimates = self.changes(layer)[..., features] * self.slopes(layer, features)
        return dict(zip(features, estimates.abs().argmax(1).T.cpu().numpy(), strict=True))

    def _along(self, layer: int, feature: int, change: Tensor) -> Swap:
        block = self._blocks[layer]
        return self.swaps.shift(block.site.point, change[..., None] * block.decoder[feature])


def _output(layer: int) -> HookPoint:
    return HookPoint(layer, "z")


def _by_block(features: Sequence[Unit]) -> dict[int, list[int]]:
    return {layer: sorted({one for at, one in features if at == layer}) for layer, _ in features}
