"""From the lag matrices K_l of the independent components to a sparse B and M, with B_l = K_l (I - M).

The search starts from a guess at M, found by gradient descent over all its entries at once:

    minimise  sum_j log mean_r sqrt(B[r, j]^2 + s_j^2) - log |det(I - M)| + penalty |M|_1,   B = K (I - M)

K is the stacked lag matrices [rows, n] and s_j the standard error of its column j. The first term is low
when a column is sparse. The determinant is 1 for an acyclic M, and stops two columns from both shrinking to
the same sparse vector. That is what orients the edges, which regressing one column at a time cannot do.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import erfc
from torch import Tensor

from tempsae.base import progress
from tempsae.base.devices import CPU
from tempsae.fit.square.evidence import Evidence
from tempsae.fit.square.search import AcyclicGraph, margin, search
from tempsae.kernels.matmul import product

_FALSE_DISCOVERIES = 0.01  # the expected share of B's kept entries that are really zero
_DECISIVE = 5.0  # nats
_DENSE = 0.5
_STEPS, _RATE, _PENALTY = 300, 0.05, 0.5  # of the first guess


@dataclass(frozen=True)
class Factors:
    lagged: np.ndarray  # [tau, n, n], pruned
    instantaneous: np.ndarray  # [n, n]
    order: list[int]
    doubts: list[str]


def factorise(lagged: np.ndarray, error: np.ndarray, rotation_variance: float, device: torch.device = CPU) -> Factors:
    """`error` [tau, n, n] is the covariance of a row of each K_l that least squares alone leaves.

    The first guess is made on the device. The search is a long series of small steps, and stays on the host.
    """
    tau, n, _ = lagged.shape
    identity = np.eye(n)
    # An error E in the rotation adds E K - K E to K.
    gram = lagged.mT @ lagged
    error = error + rotation_variance * (gram + np.einsum("lii->l", gram)[:, None, None] / n * identity)
    # Lags that hold only noise say nothing about M.
    live = [lag for lag in range(tau) if _discoveries(lagged[lag], error[lag], identity, 0.01 / tau).any()]
    if not live:
        doubt = "No feature depends on the past, so M is not identified and is left empty."
        return Factors(np.zeros_like(lagged), np.zeros((n, n)), list(range(n)), [doubt])
    evidence = Evidence(lagged[live], error[live])
    noise = evidence.noise.mean(0)
    stacked = (lagged[live] / noise[:, None, None]).reshape(-1, n)
    guess = _first_guess(*(torch.from_numpy(x).float().to(device) for x in (stacked, (evidence.noise / noise).mean(1))))
    graph = search(evidence, guess.cpu().numpy())
    m = graph.matrix()
    b = np.zeros_like(lagged)
    for lag in live:
        kept = _discoveries(lagged[lag], error[lag], identity - m, _FALSE_DISCOVERIES)
        b[lag] = np.where(kept, lagged[lag] @ (identity - m), 0.0)
    return Factors(b, m, graph.order(), _doubts(graph, b[live]))


def _first_guess(stacked: Tensor, noise: Tensor) -> Tensor:
    """A nearly sparse M [n, n], which may have cycles."""
    rows, n = stacked.shape
    smoothing = noise.square()
    penalty = _PENALTY * math.sqrt(math.log(n) / rows)
    identity = torch.eye(n, device=stacked.device)
    m, momentum = torch.zeros_like(identity), torch.zeros_like(identity)
    for step in range(_STEPS):
        b = product(stacked, identity - m)
        size = (b * b + smoothing).sqrt()
        weight = 1 / size / size.sum(0)
        gradient = torch.linalg.inv(identity - m).T - product(stacked.T, b * weight)
        momentum += 0.2 * (gradient.clamp(-2, 2) - momentum)
        if step % 10 == 0:
            curvature = product(stacked.square().T, weight)
        # A nearly empty column makes the loss so steep that a common step would overshoot.
        rate = min(1.0, 2 * (1 - step / _STEPS)) / curvature.clamp(min=1 / _RATE)
        m -= rate * momentum
        m -= m.clamp(-rate * penalty, rate * penalty)
        m.fill_diagonal_(0)
        progress.step("Sparse factorisation", step + 1, _STEPS)
    return m


def _discoveries(lagged: np.ndarray, error: np.ndarray, combination: np.ndarray, rate: float) -> np.ndarray:
    """Which entries of `lagged @ combination` are not zero, by Benjamini and Hochberg's rule."""
    spread = np.sqrt(((error @ combination) * combination).sum(0))
    chances = erfc(np.abs(lagged @ combination) / spread / np.sqrt(2))
    ranked = np.sort(chances, axis=None)
    passing = ranked[ranked <= rate * np.arange(1, ranked.size + 1) / ranked.size]
    return chances <= passing.max(initial=-1.0)


def _doubts(graph: AcyclicGraph, b: np.ndarray) -> list[str]:
    n = len(graph.columns)
    doubts = []
    share = (b != 0).mean((0, 1))
    if (dense := int((share > _DENSE).sum())) > max(1, n // 10):
        doubts.append(
            f"B is not sparse: {dense} of {n} features affect most of the others. Only sparsity identifies "
            "M, so do not trust M, nor the features and B, which depend on it."
        )
    if silent := int((share == 0).sum()):
        doubts.append(
            f"{silent} of {n} features have no delayed effect, so instantaneous edges into them may be "
            "missing or misplaced."
        )
    margins = [gain for source in range(n) for gain in margin(graph, source)]
    if close := sum(gain < _DECISIVE for gain in margins):
        doubts.append(
            f"{close} of {len(margins)} instantaneous edges are close calls: the data is explained almost as "
            "simply without them."
        )
    return doubts
