"""Gaussian noise on what the encoder reads in training. The decoder must still rebuild the clean activation.

Drawing every number afresh would take a tenth of a step. So each token gets a window of one long row of draws. Its
place follows from the seed, the step and the token, so it is the same on any device and with any number of ranks.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempsae.sequences.batch import Batch

_WINDOWS = 65_521  # a prime, so that tokens that differ seldom share one


class Jitter(NamedTuple):
    """Token t gets draws[starts[t]:][:width], times its own length."""

    draws: Tensor
    starts: Tensor

    def added_to(self, u: Tensor) -> Tensor:
        windows = self.draws.unfold(0, u.shape[1], 1)
        return u.addcmul(windows[self.starts], u.norm(dim=1, keepdim=True))


class JitterSource:
    def __init__(self, size: float, width: int, seed: int, steps: int, device: torch.device) -> None:
        """`size` is the noise's length, as a share of the activation's."""
        generator = np.random.default_rng([seed, 2])
        draws = generator.standard_normal(_WINDOWS + width, np.float32) * (size / width**0.5)
        self._draws = torch.from_numpy(draws).to(device)
        self._factors = generator.integers(1, _WINDOWS, (steps, 4), np.int32)

    def at(self, step: int, batch: Batch) -> Jitter:
        first, by_document, by_position, by_token = self._factors[step].tolist()
        starts = (batch.document * by_document).add_(batch.position, alpha=by_position)
        starts.add_(batch.tokens, alpha=by_token).add_(first)
        return Jitter(self._draws, starts.remainder_(_WINDOWS))
