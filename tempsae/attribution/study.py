"""Which features, edges and heads carry a gap.

1. Measure the gap on every pair. If it may be nothing, stop.
2. On half of the pairs, choose the largest features, heads and edges (`choosing.py`).
3. On the other half, really swap each (`parts.py`), and the features together. Every size is from these swaps.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tempsae.attribution.choosing import COUNTS, Chosen, choose
from tempsae.attribution.parts import Anatomy, Ends, Parts
from tempsae.attribution.records import (
    LEAST_GAP,
    ExamplePair,
    Faithfulness,
    TaskBlock,
    TaskEdge,
    TaskFeature,
    TaskHead,
    TaskRoute,
)
from tempsae.attribution.swapping import Swap, Swaps, batches
from tempsae.attribution.tally import Tally
from tempsae.attribution.task import Task
from tempsae.base import progress
from tempsae.editing.engine import Engine
from tempsae.lm.language_model import LanguageModel
from tempsae.model.block import Block

FALSE_ALARMS = 0.001  # the chance of finding a behaviour where the mean gap is 0


class Study:
    def __init__(self, model: LanguageModel, blocks: Sequence[Block], task: Task, top: int, seed: int) -> None:
        self._model, self._task, self._top = model, task, top
        self._choosing, self.held_out = task.halves(seed)
        self._generator = torch.Generator().manual_seed(seed)

        engine, layers = Engine(model), range(model.tracer(whole=True).layout.depth)
        halved = {block.layer: replace(block, cutoff=block.cutoff / 2) for block in blocks}  # see `from_sentence`
        self._anatomy = Anatomy(engine, halved, engine.attention.heads(layers))
        if why_not := engine.attention.why_not(layers):
            progress.warn(why_not)

        self._tally = Tally(self.held_out)
        self._split: dict[Hashable, dict[int, float]] = defaultdict(
            lambda: defaultdict(float)
        )  # by token, place or lag

    def behaviour(self) -> dict[str, Any]:
        """Over all the pairs."""
        every, margins = Tally(self._task.rows), np.zeros((2, self._task.rows[-1].pair + 1))
        every_batch = batches(self._task.rows, self._model, [*self._anatomy.blocks.values()])
        for batch in progress.counted("Measuring the gap", every_batch, len(self._task.rows), len):
            swaps = Swaps(self._anatomy.engine, batch)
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
        chosen = choose(self._anatomy, self._choosing, self._choosing_gap, self._top)
        for parts in self._anatomy.in_batches("Testing on held-out pairs", self.held_out):
            self._test(parts, chosen)
        listed = {layer: own[: self._top] for layer, own in chosen.ranked.items()}
        counts = [(layer, count) for layer, own in chosen.ranked.items() for count in self._counts(own)]
        return {
            "features": [self._feature(layer, one) for layer, own in listed.items() for one in own],
            "heads": [TaskHead(*self._tally.share(("head", *one)), layer=one[0], head=one[1]) for one in chosen.heads],
            "edges": list(map(self._edge, chosen.edges)),
            "routes": list(map(self._route, chosen.routes)),
            "faithfulness": [self._point(*one) for one in counts],
            "blocks": [self._block(layer, own) for layer, own in listed.items()],
            "example": self._example(),
        }

    # Testing.

    def _test(self, parts: Parts, chosen: Chosen) -> None:
        for head, lost in zip(chosen.heads, parts.swap_heads(chosen.heads), strict=True):
            self._tally.add(("head", *head), parts.rows, lost)
        for layer, ranked in chosen.ranked.items():
            self._test_alone(parts, layer, ranked[: self._top])
            self._test_together(parts, layer, ranked)
        for ends, trial in parts.swap_edges(chosen.edges, with_lags=True).items():
            self._tally.add(("edge", ends), parts.rows, trial.lost)
            for lag, estimate in enumerate(trial.by_lag.tolist()):
                self._split["lag", ends][lag] += estimate
        for ends, lost in parts.swap_routes(chosen.routes).items():
            self._tally.add(("route", ends), parts.rows, lost)

    def _test_alone(self, parts: Parts, layer: int, features: list[int]) -> None:
        """What a row loses is divided among its tokens by the sizes of their estimates."""
        changes = parts.changes(layer)[..., features].cpu().numpy()
        estimates = changes * parts.slopes(layer, features).cpu().numpy()
        weights = abs(np.where(estimates.any(1, keepdims=True), estimates, changes))
        for column, (feature, (lost, _)) in enumerate(zip(features, parts.swap_features(layer, features), strict=True)):
            self._tally.add(("feature", layer, feature), parts.rows, lost)
            self._tally.add(("estimate", layer, feature), parts.rows, estimates[..., column].sum(1))
            for index, position in np.argwhere(weights[..., column]).tolist():
                row, own = parts.rows[index], weights[index, :, column]
                amount = float(lost[index] * own[position] / own.sum())
                rises = changes[index, position, column] > 0
                token = row.corrupt[row.counterpart[position]] if rises else row.clean[position]
                self._split["position", layer, feature][position - row.prompt] += amount
                self._split["token", layer, feature][int(token)] += abs(amount)

    def _test_together(self, parts: Parts, layer: int, ranked: list[int]) -> None:
        """Each row draws its own random features, from those that differ between its two prompts."""
        swaps, block, change = parts.swaps, self._anatomy.blocks[layer], parts.changes(layer)
        point = block.site.point
        together: dict[tuple[Any, ...], Swap] = {("all", layer): swaps.shift(point, change @ block.decoder)}
        draws = torch.rand(len(change), change.shape[2], generator=self._generator).to(change) * change.any(1)
        for count in self._counts(ranked):
            top = ranked[:count]
            drawn = torch.zeros_like(draws).scatter(1, draws.topk(count).indices, 1)
            together["top", layer, count] = swaps.shift(point, change[..., top] @ block.decoder[top])
            together["random", layer, count] = swaps.shift(point, (change * drawn[:, None]) @ block.decoder)
        *swapped, whole = swaps.run([*together.values(), swaps.shift(point, swaps.difference(point))])
        for name, (lost, _) in zip(together, swapped, strict=True):
            self._tally.add(name, swaps.rows, lost)
        self._tally.add(("error", layer), swaps.rows, whole.lost - swapped[0].lost)

    def _counts(self, ranked: list[int]) -> list[int]:
        return sorted({min(count, len(ranked)) for count in (*COUNTS, self._top)} - {0})

    # The results.

    def _feature(self, layer: int, feature: int) -> TaskFeature:
        by_position, gap = self._split["position", layer, feature], float(self._tally.sums["gap"].sum())
        return TaskFeature(
            *self._tally.share(("feature", layer, feature)),
            layer=layer,
            id=feature,
            position=next(iter(_from_largest(by_position)), None),
            positions=sorted((position, amount / gap) for position, amount in by_position.items()),
            tokens=list(map(self._model.tokenizer.decode, _from_largest(self._split["token", layer, feature])[:3])),
        )

    def _edge(self, ends: Ends) -> TaskEdge:
        (source_layer, source), (target_layer, target) = ends
        return TaskEdge(
            *self._tally.share(("edge", ends)),
            source_layer=source_layer,
            source=source,
            target_layer=target_layer,
            target=target,
            lag=_from_largest(self._split["lag", ends])[0],
        )

    def _route(self, ends: Ends) -> TaskRoute:
        (layer, feature), (head_layer, head) = ends
        return TaskRoute(*self._tally.share(("route", ends)), layer=layer, id=feature, head_layer=head_layer, head=head)

    def _point(self, layer: int, count: int) -> Faithfulness:
        random, low, high = self._tally.share(("random", layer, count))
        top = self._tally.share(("top", layer, count))
        return Faithfulness(*top, layer=layer, features=count, random=random, random_low=low, random_high=high)

    def _block(self, layer: int, listed: list[int]) -> TaskBlock:
        both = np.array([[self._tally.share((of, layer, one))[0] for one in listed] for of in ("estimate", "feature")])
        error, low, high = self._tally.share(("error", layer))
        return TaskBlock(
            *self._tally.share(("all", layer)),
            layer=layer,
            error=error,
            error_low=low,
            error_high=high,
            pearson=float(np.corrcoef(both)[0, 1]) if both.size > 4 and both.std(1).all() else None,
            listed=self._tally.share(("top", layer, len(listed)))[0],
        )

    def _example(self) -> ExamplePair:
        rows = [row for row in self.held_out if row.pair == self.held_out[0].pair]
        first, decode = rows[0], self._model.tokenizer.decode
        prompts = first.clean[: first.prompt], first.corrupt[: len(first.corrupt) - len(first.clean) + first.prompt]
        answers = [[token for row in rows for _, token, sign in row.terms if sign == side] for side in (1, -1)]
        clean, corrupt = (decode(ids.tolist()).removeprefix(self._task.opening) for ids in prompts)
        return ExamplePair(clean, corrupt, [decode(ids) for ids in answers if ids])


def _from_largest(amounts: dict[int, float]) -> list[int]:
    return sorted(amounts, key=lambda key: -abs(amounts[key]))
