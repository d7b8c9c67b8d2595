"""What can be read from an edited model. Each reading gives a tensor whose first axis is its positions."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.editing.states import AtPoint, OfBlock, States


@dataclass
class Activation(OfBlock):
    """Of a feature. It is 0 at a masked token."""

    feature: int | np.ndarray  # or one for each position
    positions: np.ndarray

    @classmethod
    def read(cls, readings: Sequence[Self], states: States) -> Tensor:
        return states.activations(readings[0].block, states.each([one.feature for one in readings]))[0]


@dataclass
class AllActivations(OfBlock):
    """[positions, features]"""

    positions: np.ndarray

    @classmethod
    def read(cls, readings: Sequence[Self], states: States) -> Tensor:
        return states.activations(readings[0].block)[0]


@dataclass
class Hidden(AtPoint):
    """[positions, d]: the model's own activations."""

    positions: np.ndarray

    @classmethod
    def read(cls, readings: Sequence[Self], states: States) -> Tensor:
        return states.vectors


@dataclass
class Attention:
    """[positions, heads, the run's context]: how much each head of a block attends to each position."""

    layer: int
    positions: np.ndarray

    @property
    def kind(self) -> Hashable:
        return Attention, self.layer


@dataclass
class NextToken:
    """[positions, vocabulary] log probabilities of the token that follows."""

    positions: np.ndarray
    kind = "next token"


@dataclass
class Logit:
    """Of one following token for each position. Only their differences mean anything, and they cost far less."""

    tokens: np.ndarray
    positions: np.ndarray
    kind = "logit"


@dataclass
class LogOdds:
    """[positions, tokens]: log(p / (1 - p)) of each of a few different tokens. It stays exact where p rounds to 1."""

    tokens: tuple[int, ...]
    positions: np.ndarray

    @property
    def kind(self) -> Hashable:
        return LogOdds, self.tokens

    def from_logits(self, logits: Tensor) -> Tensor:
        """From [rows, vocabulary]."""
        tokens = devices.send(torch.tensor(self.tokens), logits.device)
        own, rest = logits[:, tokens], logits.index_fill(1, tokens, -torch.inf).logsumexp(1)
        is_self = torch.eye(len(tokens), dtype=torch.bool, device=logits.device)
        return own - torch.where(is_self, rest[:, None, None], own[:, None]).logsumexp(2)


OfOutput = NextToken | Logit | LogOdds
Reading = Activation | AllActivations | Hidden | Attention | OfOutput
