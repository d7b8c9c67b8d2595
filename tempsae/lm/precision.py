"""Whether a lower precision is accurate in a model, found by trying it beside float32 on some of the text.

There are two kinds. A float32 model may round only the factors of its products, on a GPU. With `--dtype`, the weights
and the residual stream have 16 bits too. Both must pass the same check.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tempsae.lm.site import HookPoint
from tempsae.lm.tracing import Tracer

TOLERANCE = 0.005  # of a vector's distance from the median one, which 19 tokens in 20 must keep within
WORST = 0.05  # and every one


class Deviation(NamedTuple):
    """From float32, as a share of each vector's distance from the median one."""

    usual: float  # 19 tokens in 20 keep within it
    worst: float

    @classmethod
    def between(cls, found: Tensor, exact: Tensor) -> "Deviation":
        """A large offset that all tokens share, or a few huge tokens, must not make an error look small."""
        distance = (exact - exact.median(0).values).norm(dim=1)
        error = (found - exact).norm(dim=1) / distance.clamp(min=distance.median()).clamp(min=1e-30)
        return cls(float(torch.quantile(error, 0.95)), float(error.max()))

    @property
    def passes(self) -> bool:
        return self.usual <= TOLERANCE and self.worst <= WORST  # a NaN is neither

    @property
    def recorded(self) -> float | None:
        """JSON has no NaN."""
        return self.usual if np.isfinite(self.usual) else None

    def __str__(self) -> str:
        if not np.isfinite(self.worst):
            return "it gives an inf or a NaN"
        return (
            f"1 token in 20 is off by {self.usual:.2%} or more, and the worst by {self.worst:.2%}, "
            f"where the limits are {TOLERANCE:.1%} and {WORST:.0%}"
        )


def outputs(
    tracer: Tracer, sample: Sequence[np.ndarray], points: Sequence[HookPoint], logits: bool = False
) -> list[Tensor]:
    """For the first tokens of these sequences, their vectors at each point in order, and their log probabilities."""
    most = 512 if logits else 4096  # tokens
    longest = min(most, max(map(len, sample)))
    rows = [torch.from_numpy(ids[:longest]).long() for ids in sample[: most // longest]]
    is_real = torch.arange(max(map(len, rows))) < torch.tensor([len(row) for row in rows])[:, None]
    found = tracer.run(nn.utils.rnn.pad_sequence(rows, batch_first=True), points, logits="all" if logits else "none")
    every = list(found.activations.values())
    if logits:
        every.append(found.logits.float().log_softmax(-1))
    return [values.cpu()[is_real] for values in every]


def fastest_accurate(
    tracer: Tracer, sample: Sequence[np.ndarray], points: Sequence[HookPoint], logits: bool, candidates: Sequence[str]
) -> str:
    """For a float32 model's products: the first candidate that is, or else float32."""

    def with_products_in(precision: str) -> list[Tensor]:
        tracer.precision = precision
        try:
            return outputs(tracer, sample, points, logits)
        finally:
            tracer.precision = "float32"

    exact = with_products_in("float32")
    for precision in candidates:
        if all(one.passes for one in map(Deviation.between, with_products_in(precision), exact)):
            return precision
    return "float32"
