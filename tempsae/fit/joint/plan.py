"""Stage 1's settings, with those left open decided from the size of the data."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tempsae.model.objective import SLOTS
from tempsae.settings.training import TrainSettings

FEATURES_PER_DIMENSION = 4
_LEAST_TOKENS = 2_000_000  # a small store is repeated to reach this,
_MOST_EPOCHS = 12  # but no more often than this
_LEAST_STEPS = 1500  # a short run takes smaller batches to reach this

# Features go on settling long after the loss has stopped falling. docs/results.md has the measurements.
_SETTLING_TOKENS = 3_000_000  # a shorter run trains plainly
_TOKENS_PER_FEATURE, _AMPLE_TOKENS = 4000, 16_000_000
_SETTLING_STEPS, _SETTLING_BATCH = 8000, 1024  # batches grow beyond this size only to stay near that many steps
_JITTER, _PULL, _DECAY = 0.4, 5.0, 0.8
_RATE, _SETTLING_RATE = 0.1, 0.2  # the peak learning rate, times the root of the width
_JOINT_SHARE, _LEAST_JOINT_STEPS = 0.2, 1200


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
    jitter: float = 0.0  # the length of the lead-in's noise on the encoder's input, as a share of the activation's
    pull: float = 0.0  # of each encoder row towards its decoder row, as a multiple of the learning rate
    lead_in: int = 0  # the first steps, which train the dictionary alone and so need no whole sequences
    decay: float = 0.5  # the last share of the steps, over which the learning rate falls to 0

    @classmethod
    def decided(cls, settings: TrainSettings, latents: int, width: int, training_tokens: int, longest: int = 1) -> Self:
        """`longest` is the length of the longest sequence."""
        may_settle = settings.settle and settings.topk > 0
        wanted = max(_LEAST_TOKENS, min(_AMPLE_TOKENS, _TOKENS_PER_FEATURE * latents) * may_settle)
        tokens = settings.tokens or max(training_tokens, min(wanted, _MOST_EPOCHS * training_tokens))
        settles = may_settle and tokens >= _SETTLING_TOKENS
        if settles:
            usual = max(_SETTLING_BATCH, _power_of_two(tokens / _SETTLING_STEPS))
        else:
            usual = max(256, _power_of_two(tokens / _LEAST_STEPS))
        batch_size = settings.batch_size or max(longest, min(8192, usual))
        plan = cls(
            latents=latents,
            topk=settings.topk,
            tau=settings.tau,
            alpha=settings.alpha,
            beta=settings.beta,
            gamma=(0.0 if settings.topk else 0.01) if settings.gamma is None else settings.gamma,
            lr=settings.lr or (_SETTLING_RATE if settles else _RATE) / width**0.5,
            weight_decay=settings.weight_decay,
            tokens=tokens,
            batch_size=min(batch_size, tokens),
            seed=settings.seed,
        )
        return plan.settled() if settles else plan

    def settled(self) -> Self:
        """With the noise, the pull, the decay and the lead-in of a long run."""
        joint_steps = max(_LEAST_JOINT_STEPS, round(_JOINT_SHARE * self.steps)) if self.alpha else 0
        return replace(self, jitter=_JITTER, pull=_PULL, decay=_DECAY, lead_in=max(0, self.steps - joint_steps))

    @property
    def steps(self) -> int:
        return math.ceil(self.tokens / self.batch_size)

    @property
    def weights(self) -> tuple[float, float, float]:
        """Of the loss's terms."""
        return self.alpha, self.beta, self.gamma

    def weights_at(self, step: int) -> tuple[float, float, float]:
        return (0.0, 0.0, self.gamma) if step < self.lead_in else self.weights

    def rate(self, step: int, first: int = 0) -> float:
        """The share of the peak learning rate: a short warm-up, and in the end a straight decay.

        That is for weights whose training starts at step `first`.
        """
        step, steps = step - first, self.steps - first
        return min(1.0, (step + 1) / min(100, 0.05 * steps + 1), (steps - step) / steps / self.decay)

    def pull_at(self, step: int) -> float:
        """The share that an encoder row loses, in this step, of its part off its decoder row."""
        return min(1.0, self.pull * self.lr * self.rate(step))

    def memory(self, width: int, fused: bool = True) -> int:
        """Bytes, roughly: weights with their gradients, Adam's state and a checkpoint's copies, and one batch."""
        relations = (self.tau + 1) * self.latents * (SLOTS if self.topk else self.latents) * (self.alpha > 0)
        per_token = self.latents * (8 if self.topk else 8 * (self.tau + 3)) + 32 * width
        if self.alpha and not fused:  # the plain noise term holds every slot of every lag, and a dense e
            per_token += 32 * (self.tau + 1) * self.topk * SLOTS + 16 * self.latents
        return 40 * (2 * self.latents * width + relations) + self.batch_size * per_token


def _power_of_two(near: float) -> int:
    return 2 ** round(math.log2(near))
