"""An edit is a list of changes. Each names a part of the model, some positions in a sequence, and a value.

    [SetFeature(block, 12, positions=[3, 4], value=0.0), SetHead(4, 7, positions=[9], value=outputs)]

A pass gathers the changes of one kind, and that kind's `added` computes them all at once. Changes at one point all
start from the same activations, and add up.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tempsae.editing.states import AtPoint, OfBlock, Places, States
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint
from tempsae.lm.tracing import Addition


@dataclass
class SetFeature(OfBlock):
    """Adds (value - activation) x the decoder row, so the dictionary's error stays. Masked tokens are left alone."""

    feature: int
    positions: np.ndarray
    value: float | np.ndarray  # or one for each position
    along: int | None = None  # for a control: an edit as long, but along this other feature's decoder row

    @classmethod
    def added(cls, changes: Sequence[Self], states: States) -> Tensor:
        block = changes[0].block
        features = states.each([one.feature for one in changes])
        along = states.each([one.feature if one.along is None else one.along for one in changes])
        values = states.each([one.value for one in changes], np.float32)
        activations, used = states.activations(block, features)
        rows = block.decoder[along]
        scale = block.decoder[features].norm(dim=1) / rows.norm(dim=1).clamp(min=1e-30)
        return ((values - activations) * used * scale)[:, None] * rows


@dataclass
class SetHead:
    """Replaces a head's output, before the block's projection mixes it with the others'."""

    layer: int
    head: int
    positions: np.ndarray
    value: Tensor  # [positions, the head's width]

    @property
    def point(self) -> HookPoint:
        return HookPoint(self.layer, "z")

    @property
    def kind(self) -> Hashable:
        return SetHead, self.layer

    @classmethod
    def added(cls, changes: Sequence[Self], states: States) -> Tensor:
        values = torch.cat([one.value for one in changes])
        by_head = states.vectors.unflatten(1, (-1, values.shape[1]))
        is_set = (
            torch.arange(by_head.shape[1], device=values.device) == states.each([one.head for one in changes])[:, None]
        )
        return ((values[:, None] - by_head) * is_set[..., None]).flatten(1)


@dataclass
class Shift(AtPoint):
    """Adds any vectors. Those that require a gradient get one."""

    positions: np.ndarray
    vectors: Tensor  # [positions, d]

    @classmethod
    def added(cls, changes: Sequence[Self], states: States) -> Tensor:
        return torch.cat([one.vectors for one in changes])


@dataclass
class Lower(AtPoint):
    """At one position, lowers the activations to `level` along each direction in which they are above it."""

    positions: np.ndarray
    directions: Tensor  # [count, d], orthonormal
    level: Tensor  # [d]
    # A control is as long as that change of another arm in its pass, but against this unit vector.
    control: tuple["Lower", Tensor] | None = None

    @classmethod
    def added(cls, changes: Sequence[Self], states: States) -> Tensor:
        directions = torch.stack([one.directions for one in changes])
        above = states.vectors - torch.stack([one.level for one in changes])
        excess = (above[:, None] * directions).sum(2, keepdim=True).relu()
        removed = (excess * directions).sum(1)
        places = {id(one): place for place, one in enumerate(changes)}
        lengths = removed.norm(dim=1)[
            states.each([places[id(one.control[0])] if one.control else 0 for one in changes])
        ]
        along = torch.stack([one.control[1] if one.control else one.level for one in changes])
        is_control = states.each([one.control is not None for one in changes], np.bool_)
        return -torch.where(is_control[:, None], lengths[:, None] * along, removed)


Change = SetFeature | SetHead | Shift | Lower
Edit = Sequence[Change]


def additions(
    model: LanguageModel, tokens: Tensor, edits: Sequence[Edit], origins: np.ndarray, unedited: np.ndarray
) -> dict[HookPoint, Addition]:
    """What a pass over [rows, T] ids adds at each point.

    With the rows laid end to end, position p of edit i lies at `origins[i] + p`, and its unedited twin at
    `unedited[i] + p`. An edit's first changes read the twin, so that edits of one sequence encode it only once.
    """
    kinds: dict[Hashable, list[tuple[Change, int, int]]] = defaultdict(list)
    for edit, origin, twin in zip(edits, origins.tolist(), unedited.tolist(), strict=True):
        first = min((change.point for change in edit), key=HookPoint.order, default=None)
        for change in edit:
            kinds[change.kind].append((change, origin, twin if change.point == first else origin))

    by_point = defaultdict(list)
    for own in kinds.values():
        changes, written, read = zip(*own, strict=True)
        if any(len(change.positions) for change in changes):
            reads, writes = (Places(model, tokens, changes, np.array(where)) for where in (read, written))
            by_point[changes[0].point].append(partial(_of_one_kind, changes, reads, writes))
    return {point: partial(_of_all_kinds, parts) for point, parts in by_point.items()}


def _of_one_kind(changes: Sequence[Any], read: Places, written: Places, hidden: Tensor) -> tuple[Tensor, Tensor]:
    return written.send(written.places), changes[0].added(changes, read.states(hidden))


def _of_all_kinds(parts: Sequence[Callable[[Tensor], tuple[Tensor, Tensor]]], hidden: Tensor) -> Tensor:
    total = torch.zeros_like(hidden).flatten(0, 1)
    for part in parts:
        total.index_add_(0, *part(hidden.detach()))
    return total.view(hidden.shape)
