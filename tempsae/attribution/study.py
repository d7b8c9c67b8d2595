"""Which features, edges and heads carry a gap.

1. Measure the gap on every pair. If it may be nothing, stop.
2. On half of the pairs, attribute the gap to each feature and head, and choose the largest:
       attribution = (corrupt - clean activation) . (the mean gradient of the margin's loss, from clean to corrupt)
3. Swap each chosen feature of an earlier block. Its edge to a later feature is the change that this makes in that
   feature, times that feature's mean gradient. Choose the largest edges.
4. On the other half, measure all three again, and really swap the features and heads, alone and together.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tempsae.attribution.records import LEAST_GAP, Faithfulness, TaskBlock, TaskEdge, TaskFeature, TaskHead
from tempsae.attribution.swapping import EMBEDDING, Swap, Swaps, batches
from tempsae.attribution.tally import Tally
from tempsae.attribution.task import PairRow, Task
from tempsae.base import progress
from tempsae.editing.engine import Engine
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import Point
from tempsae.model.block import Block

FALSE_ALARMS = 0.001  # the chance of finding a behaviour where the mean gap is 0
COUNTS = (1, 2, 3, 5, 10, 20, 50)  # of features that are swapped together
_ROWS_FOR_EDGES = 100  # of those that choose
_NOTHING = 1e-4  # of the gap. What has less is not listed

_Ends = tuple[int, int, int, int]  # an edge's source layer, source, target layer and target


class Study:
    def __init__(self, model: LanguageModel, blocks: Sequence[Block], task: Task, top: int, seed: int) -> None:
        self._model, self._task, self._top = model, task, top
        self._blocks = [replace(block, cutoff=block.cutoff / 2) for block in blocks]  # as `from_sentence` explains
        self._sites = [block.site.point for block in blocks]
        self._choosing, self.held_out = task.halves(seed)
        self._generator = torch.Generator().manual_seed(seed)

        self._engine, layers = Engine(model), range(model.tracer(whole=True).layout.depth)
        self._head_counts = self._engine.attention.heads(layers)
        self._outputs = [Point(layer, "z") for layer in self._head_counts]
        self._all_heads = [(layer, head) for layer, count in self._head_counts.items() for head in range(count)]
        if why_not := self._engine.attention.why_not(layers):
            progress.warn(why_not)

        self._ranked: dict[int, list[int]] = {}  # by block
        self._heads: list[tuple[int, int]] = []
        self._tally = Tally(self.held_out)
        self._parts: dict[Any, Counter[int]] = defaultdict(Counter)  # a figure's sum by position, token or lag

    def behaviour(self) -> dict[str, Any]:
        """Over all the pairs."""
        every, margins = Tally(self._task.rows), np.zeros((2, self._task.rows[-1].pair + 1))
        for swaps in self._swaps("Measuring the gap", self._task.rows, []):
            both = torch.stack([swaps.margin, swaps.corrupt_margin]).cpu().numpy()
            np.add.at(margins.T, [row.pair for row in swaps.rows], both.T)
            every.add("gap", swaps.rows, both[0] - both[1])
        gaps = margins[0] - margins[1]
        self._choosing_gap = gaps[np.unique([row.pair for row in self._choosing])].sum()
        held_out = list({row.pair: row for row in self.held_out}.values())
        self._tally.add("gap", held_out, gaps[[row.pair for row in held_out]])

        gap, low, high = every.share("gap", "pairs")
        is_clear = every.share("gap", "pairs", 2 * FALSE_ALARMS)[1] > 0 and gap >= LEAST_GAP
        in_both_halves = self._choosing_gap > 0 and self._tally.share("gap", "pairs")[1] > 0
        has_both = self._task.has_twins and not self._task.has_one_answer
        return {
            "behaviour": bool(is_clear and in_both_halves),
            **{"gap": gap, "gap_low": low, "gap_high": high},
            **{"pairs": len(gaps), "held_out_pairs": len(held_out)},
            "accuracy": float(np.mean(gaps > 0 if self._task.has_one_answer else margins[0] > 0)),
            "corrupt_accuracy": float(np.mean(margins[1] < 0)) if has_both else None,
        }

    def explain(self) -> dict[str, Any]:
        """Once `behaviour` has found one."""
        self._choose()
        edges = self._choose_edges()
        for swaps in self._swaps("Testing on held-out pairs", self.held_out, [*self._sites, *self._outputs, EMBEDDING]):
            self._test_heads(swaps)
            for ends, effect, lags in self._test_features(swaps):
                if ends in edges:
                    self._tally.add(ends, swaps.rows, effect.sum(1))
                    self._count(("lag", ends), lags, effect)
        features = [self._feature(layer, one) for layer, own in self._ranked.items() for one in own[: self._top]]
        return {
            "features": features,
            "heads": [TaskHead(*self._checked("head", *one), layer=one[0], head=one[1]) for one in self._heads],
            "edges": [self._edge(ends) for ends in edges],
            "faithfulness": [self._point(layer, count) for layer in self._ranked for count in self._counts(layer)],
            "blocks": [self._block(layer, features) for layer in self._ranked],
        }

    def _swaps(self, stage: str, rows: Sequence[PairRow], points: Sequence[Point]) -> Iterator[Swaps]:
        done = 0
        progress.step(stage, done, len(rows))
        for batch in batches(rows, self._model, self._blocks):
            yield Swaps(self._engine, batch, points)
            progress.step(stage, done := done + len(batch), len(rows))

    # Choosing.

    def _choose(self) -> None:
        sums: dict[Any, Any] = defaultdict(float)
        for swaps in self._swaps("Choosing", self._choosing, [*self._sites, *self._outputs, EMBEDDING]):
            sums["heads"] += self._by_head(swaps).sum(0)
            for block in self._blocks:
                sums[block.layer] += (swaps.codes(block)[1] * _slopes(swaps, block)).sum((0, 1)).cpu().numpy()
        self._ranked = {block.layer: self._largest(sums[block.layer]) for block in self._blocks}
        self._heads = [self._all_heads[index] for index in self._largest(sums["heads"])[: self._top]]

    def _choose_edges(self) -> list[_Ends]:
        sums: dict[_Ends, float] = defaultdict(float)
        rows = self._choosing[:_ROWS_FOR_EDGES] if len(self._blocks) > 1 else []
        for swaps in self._swaps("Choosing edges", rows, self._sites) if rows else ():
            for ends, effect, _ in self._test_features(swaps, only_edges=True):
                sums[ends] += effect.sum() * len(self._choosing) / len(rows)
        candidates = list(sums)
        return [candidates[index] for index in self._largest(np.array(list(sums.values())))[: self._top]]

    def _largest(self, sums: np.ndarray) -> list[int]:
        order = np.argsort(-abs(sums), kind="stable")
        return order[abs(sums[order]) > _NOTHING * self._choosing_gap].tolist()

    def _by_head(self, swaps: Swaps) -> np.ndarray:
        """[rows, heads of all the blocks] attributions."""
        if not self._outputs:
            return np.zeros((len(swaps.rows), 0))
        slopes = swaps.slopes(EMBEDDING, self._outputs)
        products = [(swaps.difference(point) * slopes[point]).sum(1) for point in self._outputs]
        counts = self._head_counts.values()
        by_head = [one.unflatten(1, (count, -1)).sum(2) for one, count in zip(products, counts, strict=True)]
        return torch.cat(by_head, 1).cpu().numpy()

    # Testing.

    def _test_heads(self, swaps: Swaps) -> None:
        attributions = self._by_head(swaps)
        swapped = swaps.run([swaps.head(layer, head, self._head_counts[layer]) for layer, head in self._heads])
        for head, (lost, _) in zip(self._heads, swapped, strict=True):
            self._tally.add(("head", *head), swaps.rows, attributions[:, self._all_heads.index(head)])
            self._tally.add(("swapped head", *head), swaps.rows, lost)

    def _test_features(self, swaps: Swaps, only_edges: bool = False) -> Iterator[tuple[_Ends, np.ndarray, np.ndarray]]:
        """From the last block to the first. Yields each edge, with its [rows, T] effects and their lags."""
        later: list[tuple[Block, Tensor, Tensor]] = []
        for block in reversed(self._blocks):
            point, listed = block.site.point, self._ranked[block.layer][: self._top]
            used, change = swaps.codes(block)
            slopes = _slopes(swaps, block)[..., listed] * used[..., None]
            tried = listed if later or not only_edges else []
            alone = [swaps.shift(point, change[..., feature, None] * block.decoder[feature]) for feature in tried]
            swapped = swaps.run(alone, [target.site.point for target, *_ in later])
            for column, (feature, (lost, seen)) in enumerate(zip(tried, swapped, strict=True)):
                attribution = (change[..., feature] * slopes[..., column]).cpu().numpy()
                lags = np.arange(attribution.shape[1]) - abs(attribution).argmax(1)[:, None]
                for target, clean, onward in later:
                    effects = ((self._listed_codes(target, seen) - clean) * onward).cpu().numpy()
                    for index, other in enumerate(self._ranked[target.layer][: self._top]):
                        yield (block.layer, feature, target.layer, other), effects[..., index], lags.clip(0)
                if not only_edges:
                    self._record(swaps.rows, block.layer, feature, attribution, change[..., feature].cpu().numpy())
                    self._tally.add(("swapped feature", block.layer, feature), swaps.rows, lost)
            if not only_edges:
                self._test_together(swaps, block, change)
            later.append((block, self._listed_codes(block, swaps.clean), slopes))

    def _listed_codes(self, block: Block, seen: dict[Point, Tensor]) -> Tensor:
        codes = block.dictionary.encode(block.centred(seen[block.site.point]))
        return codes[..., self._ranked[block.layer][: self._top]]

    def _record(
        self, rows: list[PairRow], layer: int, feature: int, attribution: np.ndarray, change: np.ndarray
    ) -> None:
        self._tally.add(("feature", layer, feature), rows, attribution.sum(1))
        for index, position in zip(*attribution.nonzero(), strict=True):
            row, amount = rows[index], float(attribution[index, position])
            token = row.corrupt[row.counterpart[position]] if change[index, position] > 0 else row.clean[position]
            self._parts["position", layer, feature][int(position) - row.prompt] += amount  # type: ignore[assignment]
            self._parts["token", layer, feature][int(token)] += abs(amount)  # type: ignore[assignment]

    def _count(self, name: Any, keys: np.ndarray, amounts: np.ndarray) -> None:
        self._parts[name].update(dict(enumerate(np.bincount(keys.ravel(), amounts.ravel()).tolist())))

    def _test_together(self, swaps: Swaps, block: Block, change: Tensor) -> None:
        """Each row draws its own random features, from those that differ between its two prompts."""
        point, layer = block.site.point, block.layer
        together: dict[tuple[Any, ...], Swap] = {("all", layer): swaps.shift(point, change @ block.decoder)}
        draws = torch.rand(len(change), change.shape[2], generator=self._generator).to(change) * change.any(1)
        for count in self._counts(layer):
            top = self._ranked[layer][:count]
            drawn = torch.zeros_like(draws).scatter(1, draws.topk(count).indices, 1)
            together["top", layer, count] = swaps.shift(point, change[..., top] @ block.decoder[top])
            together["random", layer, count] = swaps.shift(point, (change * drawn[:, None]) @ block.decoder)
        *swapped, whole = swaps.run([*together.values(), swaps.shift(point, swaps.difference(point))])
        for name, (lost, _) in zip(together, swapped, strict=True):
            self._tally.add(name, swaps.rows, lost)
        self._tally.add(("error", layer), swaps.rows, whole.lost - swapped[0].lost)

    def _counts(self, layer: int) -> list[int]:
        return sorted({min(count, len(self._ranked[layer])) for count in (*COUNTS, self._top)} - {0})

    # The results.

    def _checked(self, kind: str, layer: int, index: int) -> tuple[Any, ...]:
        return *self._tally.share((kind, layer, index)), *self._tally.share((f"swapped {kind}", layer, index))

    def _feature(self, layer: int, feature: int) -> TaskFeature:
        by_position, gap = self._parts["position", layer, feature], float(self._tally.sums["gap"].sum())
        tokens = [token for token, _ in self._parts["token", layer, feature].most_common(3)]
        return TaskFeature(
            *self._checked("feature", layer, feature),
            layer=layer,
            id=feature,
            position=_peak(by_position),
            positions=sorted((position, amount / gap) for position, amount in by_position.items()),
            tokens=[self._model.tokenizer.decode(token) for token in tokens],
        )

    def _edge(self, ends: _Ends) -> TaskEdge:
        names = dict(zip(("source_layer", "source", "target_layer", "target"), ends, strict=True))
        return TaskEdge(*self._tally.share(ends), lag=_peak(self._parts["lag", ends]) or 0, **names)  # type: ignore[arg-type]

    def _point(self, layer: int, count: int) -> Faithfulness:
        random, low, high = self._tally.share(("random", layer, count))
        top = self._tally.share(("top", layer, count))
        return Faithfulness(*top, layer=layer, features=count, random=random, random_low=low, random_high=high)

    def _block(self, layer: int, features: list[TaskFeature]) -> TaskBlock:
        both = np.array([(one.share, one.swapped) for one in features if one.layer == layer]).T
        pearson = float(np.corrcoef(both)[0, 1]) if both.size > 4 and both.std(1).all() else None
        error, low, high = self._tally.share(("error", layer))
        every = self._tally.share(("all", layer))
        return TaskBlock(*every, layer=layer, error=error, error_low=low, error_high=high, pearson=pearson)


def _slopes(swaps: Swaps, block: Block) -> Tensor:
    """[rows, T, n]: the mean gradient along each feature's decoder row."""
    return swaps.slopes(block.site.point, [block.site.point])[block.site.point] @ block.decoder.T


def _peak(amounts: Counter[int]) -> int | None:
    return max(amounts, key=lambda key: abs(amounts[key]), default=None)
