"""Comparing an estimate with the planted truth, after matching the features' order, sign and scale."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


@dataclass(frozen=True)
class Match:
    """Estimated feature `index[i]` is about `scale[i]` times true feature i."""

    index: Tensor  # [n]
    scale: Tensor  # [n]
    correlation: Tensor  # [n, n]: of matched estimate i with true feature j, signed to be positive at i = j

    @property
    def mcc(self) -> float:
        """The mean correlation coefficient."""
        return min(1.0, float(self.correlation.diagonal().mean()))

    def relation(self, matrix: Tensor) -> Tensor:
        """An estimated B or M, [..., n, n], in the truth's order and units."""
        return matrix[..., self.index[:, None], self.index] * self.scale / self.scale[:, None]

    def estimate(self, mixing: Tensor, b: Tensor, m: Tensor) -> dict[str, Tensor]:
        """What is saved of an estimate, given its [d, n] mixing as found and its relations as matched."""
        return {
            "A": mixing[:, self.index] * self.scale,
            "B": b,
            "M": m,
            "feature": self.index,
            "scale": self.scale,
        }


def match(truth: Tensor, estimate: Tensor) -> Match:
    """Pair the columns of two [samples, n] arrays for the greatest total of absolute Pearson correlations."""
    truth, estimate = truth - truth.mean(0), estimate - estimate.mean(0)
    true_size, size = (x.square().sum(0).sqrt().clamp(min=1e-20) for x in (truth, estimate))
    correlation = (estimate / size).T @ (truth / true_size)
    pairing = linear_sum_assignment(correlation.T.abs().cpu().numpy(), maximize=True)[1]
    index = torch.from_numpy(pairing).to(truth.device)
    sign = torch.where(correlation[index].diagonal() < 0, -1.0, 1.0)
    return Match(index, sign * size[index] / true_size, sign[:, None] * correlation[index])


def f1(truth: Tensor, estimate: Tensor) -> float:
    """Of the set of non-zero entries. Two empty sets agree."""
    total = int(truth.count_nonzero() + estimate.count_nonzero())
    return 2 * int(((truth != 0) & (estimate != 0)).sum()) / total if total else 1.0


def largest_error(truth: Tensor, estimate: Tensor) -> float:
    return float((truth - estimate).abs().max())
