"""A world with more features than dimensions, few of them active at once, for the TopK trainer.

Each feature fires by itself now and then, with a size between 0.5 and 1.5. A planted edge is a trigger: when its
source fires, then with some chance its target fires `lag` tokens later, at the source's size times another such
draw. So the edge's weight in the model is that chance.
"""

from dataclasses import dataclass

import numpy as np
import torch

POSITIONS = 64
TAU = 12
_ACTIVE = 2.5  # features that fire by themselves at an average token


@dataclass(frozen=True)
class SparseWorld:
    directions: np.ndarray  # [n, d] unit rows
    triggers: list[tuple[int, int, int, float]]  # source, target, lag, chance; no two share a feature

    @classmethod
    def draw(cls, width: int, generator: np.random.Generator) -> "SparseWorld":
        """Two features for each dimension: half in delayed edges, a quarter in same-token pairs, the rest alone."""
        n = 2 * width
        directions = generator.standard_normal((n, width))
        lags = [1 + number % TAU for number in range(n // 4)] + [0] * (n // 8)
        ends = generator.permutation(n)[: 2 * len(lags)].reshape(-1, 2).tolist()
        chances = generator.uniform(0.55, 0.9, len(lags)).tolist()
        triggers = [(one, other, lag, chance) for (one, other), lag, chance in zip(ends, lags, chances, strict=True)]
        return cls((directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype(np.float32), triggers)

    def codes(self, sequences: int, generator: np.random.Generator) -> np.ndarray:
        """[sequences, POSITIONS, n]."""
        n = len(self.directions)
        z = np.zeros((sequences, POSITIONS, n), np.float32)
        cells = generator.choice(z.size, generator.binomial(z.size, min(_ACTIVE / n, 0.05)), replace=False)
        z.flat[cells] = generator.uniform(0.5, 1.5, len(cells))
        for source, target, lag, chance in self.triggers:
            cause = z[:, : POSITIONS - lag, source]
            z[:, lag:, target] += (
                cause * (generator.random(cause.shape) < chance) * generator.uniform(0.5, 1.5, cause.shape)
            )
        return z

    def matrices(self) -> torch.Tensor:
        """[TAU + 1, n, n], with M first."""
        n = len(self.directions)
        weights = torch.zeros(TAU + 1, n, n)
        for source, target, lag, chance in self.triggers:
            weights[lag, target, source] = chance
        return weights
