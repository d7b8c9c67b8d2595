"""One prompt in the model, with or without the user's edits: its firings, and all else that can be removed from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tempsae.editing.changes import SetFeature, Shift
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import Hidden, NextToken, Reading
from tempsae.lm.language_model import padded
from tempsae.lm.site import HookPoint
from tempsae.model.block import Block
from tempsae.prompt.records import Firing, Remainder

EMBEDDING = HookPoint(0, "input")

Layer = int | None  # a block's name in its run, which is None where it is the only one
Place = tuple[Layer, int, int]  # a block, a position and a feature
Part = Firing | Remainder


@dataclass(frozen=True)
class PromptState:
    plain_engine: Engine
    tokens: np.ndarray
    is_read: np.ndarray  # [T] False at masked tokens
    blocks: Mapping[Layer, Block]  # from the first to the last
    label: Callable[[Layer, int], str | None]
    edits: Mapping[Place, float]  # the activations that the user has set

    @cached_property
    def engine(self) -> Engine:
        return self.engine_before(None)

    def engine_before(self, point: HookPoint | None) -> Engine:
        """With the edits that come before a point, or with all. A block's features are read before its own edits."""
        changes = [
            SetFeature(self.blocks[layer], feature, np.array([position]), value)
            for (layer, position, feature), value in self.edits.items()
        ]
        return self.plain_engine.under([one for one in changes if point is None or one.point.order() < point.order()])

    @property
    def last(self) -> np.ndarray:
        """The positions of a reading of the prediction."""
        return np.array([len(self.tokens) - 1])

    def read(self, *readings: Reading, before: HookPoint | None = None) -> list[Tensor]:
        return [effect.clean for effect in self.engine_before(before).run([Arm(self.tokens, [], readings)])[0]]

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Of each next token."""
        return self.read(NextToken(self.last))[0][0].exp().cpu().numpy()

    @cached_property
    def _hidden(self) -> dict[Layer, Tensor]:
        every, found = np.arange(len(self.tokens)), {}
        for layer, block in self.blocks.items():
            found[layer] = block.centred(self.read(Hidden(block.site.point, every), before=block.site.point)[0])
        return found

    @cached_property
    def codes(self) -> dict[Layer, np.ndarray]:
        """Each block's [T, n] activations."""
        found = {
            layer: block.dictionary.encode(self._hidden[layer]).cpu().numpy() * self.is_read[:, None]
            for layer, block in self.blocks.items()
        }
        for (layer, position, feature), value in self.edits.items():
            found[layer][position, feature] = value
        return found

    @cached_property
    def firings(self) -> list[Firing]:
        """By position, and then from the strongest down."""
        found = [
            Firing(position, feature, self.label(layer, feature), float(z[position, feature]), layer=layer)
            for layer, z in self.codes.items()
            for position, feature in np.argwhere(z).tolist()
        ]
        return sorted(found, key=lambda one: (one.position, -abs(one.activation)))

    @cached_property
    def parts(self) -> list[Part]:
        """The firings come first, so a firing has one number in both lists."""
        read = np.flatnonzero(self.is_read).tolist()
        errors = [Remainder("error", position, layer) for layer in self.blocks for position in read]
        return [*self.firings, *errors, *(Remainder("embedding", position) for position in range(len(self.tokens)))]

    def point(self, part: Part) -> HookPoint:
        is_embedding = isinstance(part, Remainder) and part.kind == "embedding"
        return EMBEDDING if is_embedding else self.blocks[part.layer].site.point

    def vector(self, part: Part) -> Tensor:
        """What it adds to the model's activations."""
        if isinstance(part, Firing):
            return part.activation * self.blocks[part.layer].decoder[part.id]
        return (self._embeddings if part.kind == "embedding" else self._errors[part.layer])[part.position]

    def removal(self, part: Part) -> Shift:
        return Shift(self.point(part), np.array([part.position]), -self.vector(part)[None])

    @cached_property
    def _errors(self) -> dict[Layer, Tensor]:
        dictionaries = {layer: block.dictionary for layer, block in self.blocks.items()}
        return {
            layer: x - dictionaries[layer].decode(dictionaries[layer].encode(x)) for layer, x in self._hidden.items()
        }

    @cached_property
    def _embeddings(self) -> Tensor:
        """The first block's input, less what it is with no token: a position's own embedding stays."""
        model = self.engine.model

        def first_input() -> Tensor:
            return model.run(padded([self.tokens]), read=[EMBEDDING]).activations[EMBEDDING][0]

        whole = first_input()
        with model.network.get_input_embeddings().register_forward_hook(lambda _, __, rows: torch.zeros_like(rows)):
            return whole - first_input()
