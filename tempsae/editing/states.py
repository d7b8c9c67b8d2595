"""Where some changes or readings of one kind lie in a pass, and the model's state there."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from tempsae.base import devices
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint
from tempsae.model.block import Block

_CELLS = 1 << 23  # of [tokens, features] at a time


@dataclass
class AtPoint:
    """A change or a reading at a point of the model. Those of one `kind` are computed together."""

    point: HookPoint

    @property
    def kind(self) -> Hashable:
        return type(self).__name__, self.point


@dataclass
class OfBlock:
    """The same, for the features of a block."""

    block: Block

    @property
    def point(self) -> HookPoint:
        return self.block.site.point

    @property
    def kind(self) -> Hashable:
        return type(self).__name__, id(self.block)


class Places:
    """The positions of some changes or readings, laid end to end. `origins` has each one's position 0 in the pass."""

    def __init__(self, model: LanguageModel, tokens: Tensor, owners: Sequence[Any], origins: np.ndarray) -> None:
        self.model, self.tokens = model, tokens.numpy().ravel()
        self.counts = [len(owner.positions) for owner in owners]
        self.positions = np.concatenate([owner.positions for owner in owners]).astype(np.int64)
        self.places = origins.repeat(self.counts) + self.positions

    def send(self, values: ArrayLike, kind: DTypeLike = np.int64) -> Tensor:
        return devices.send(torch.from_numpy(np.array(values, kind)), self.model.device)

    def states(self, hidden: Tensor) -> "States":
        """From the pass's [rows, T, ...] values."""
        return States(self, hidden.flatten(0, 1))


class States:
    def __init__(self, places: Places, hidden: Tensor) -> None:
        self._places, self._hidden, self._send = places, hidden, places.send

    @property
    def vectors(self) -> Tensor:
        return self._hidden[self._send(self._places.places)]

    def each(self, values: Sequence[Any], kind: DTypeLike = np.int64) -> Tensor:
        """A value for each place, from a number or an array for each owner."""
        counts = self._places.counts
        if all(map(np.isscalar, values)):
            return self._send(np.repeat(values, counts), kind)
        return self._send(np.concatenate(list(map(np.broadcast_to, values, counts))), kind)

    def activations(self, block: Block, features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """At each place, that of its feature, or of all; and 1 if its token is used. No token is encoded twice."""
        places = self._places
        distinct, first, index = np.unique(places.places, return_index=True, return_inverse=True)
        tokens, positions = self._send([places.tokens[distinct], places.positions[first]])
        x, used = block.read(places.model, self._hidden[self._send(distinct)], tokens, positions)
        used = used[self._send(index)] + 0 * x.sum()  # NaN where the model overflowed, which the engine refuses
        if features is None:
            return block.dictionary.encode(x)[self._send(index)] * used[:, None], used
        found, size = x.new_zeros(len(index)), max(1, _CELLS // block.dictionary.features)
        for start in range(0, len(distinct), size):
            own = np.flatnonzero((index >= start) & (index < start + size))
            chosen, rows = self._send([own, index[own] - start])
            found[chosen] = block.dictionary.encode(x[start : start + size])[rows, features[chosen]]
        return found * used, used
