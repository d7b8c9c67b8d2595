"""Stage 1's settings, with those left open decided from the size of the data."""

import math
from dataclasses import dataclass
from typing import Self

from tempsae.model.objective import SLOTS
from tempsae.settings.training import TrainSettings

FEATURES_PER_DIMENSION = 4
_LEAST_TOKENS = 2_000_000  # a small store is repeated to reach this,
_MOST_EPOCHS = 12  # but no more often than this
_LEAST_STEPS = 1500  # a short run takes smaller batches to reach this


@dataclass(frozen=True)
class Plan:
    latents: int
    topk: int
    tau: int
    alpha: float
    beta: float
    gamma: float
    lr: float
    weight_decay: float
    tokens: int
    batch_size: int
    seed: int

    @classmethod
    def of(cls, settings: TrainSettings, latents: int, width: int, training_tokens: int, longest: int = 1) -> Self:
        """`longest` is the length of the longest sequence."""
        usual = max(training_tokens, min(_LEAST_TOKENS, _MOST_EPOCHS * training_tokens))
        tokens = settings.tokens or usual
        batch_size = settings.batch_size or max(256, longest, min(8192, 2 ** round(math.log2(tokens / _LEAST_STEPS))))
        return cls(
            latents=latents,
            topk=settings.topk,
            tau=settings.tau,
            alpha=settings.alpha,
            beta=settings.beta,
            gamma=(0.0 if settings.topk else 0.01) if settings.gamma is None else settings.gamma,
            lr=settings.lr or 0.1 / width**0.5,
            weight_decay=settings.weight_decay,
            tokens=tokens,
            batch_size=min(batch_size, tokens),
            seed=settings.seed,
        )

    @property
    def steps(self) -> int:
        return math.ceil(self.tokens / self.batch_size)

    @property
    def weights(self) -> tuple[float, float, float]:
        """Of the loss's terms."""
        return self.alpha, self.beta, self.gamma

    def rate(self, step: int) -> float:
        """The share of the peak learning rate: a short warm-up, then a straight decay over the second half."""
        return min(1.0, (step + 1) / min(100, 0.05 * self.steps + 1), 2 * (self.steps - step) / self.steps)

    def memory(self, width: int, fused: bool = True) -> int:
        """Bytes, roughly: weights with their gradients, Adam's state and a checkpoint's copies, and one batch."""
        relations = (self.tau + 1) * self.latents * (SLOTS if self.topk else self.latents) * (self.alpha > 0)
        per_token = self.latents * (8 if self.topk else 8 * (self.tau + 3)) + 32 * width
        if self.alpha and not fused:  # the plain noise term holds every slot of every lag, and a dense e
            per_token += 32 * (self.tau + 1) * self.topk * SLOTS + 16 * self.latents
        return 40 * (2 * self.latents * width + relations) + self.batch_size * per_token
