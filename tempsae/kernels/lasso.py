"""Many small lassos at once, from their Gram matrices.

Each minimises u^T G u / 2 + sum_a penalty[a] |u[a]| with u[0] fixed at -1: column 0 is the target, and the
rest of u are its weights. An infinite penalty holds a weight at 0.

A CPU runs coordinate descent. That would launch a GPU kernel for each coordinate, so the plain twin moves them all
at once, by proximal gradient steps with momentum.
"""

import numpy as np
import torch
from torch import Tensor

from tempsae.kernels.threads import kernel, spread

SWEEPS = 2000
TOLERANCE = 1e-3  # on a sweep's largest change of gradient, as a share of the penalty
_ROUNDING = 2.0**-22  # of a float32 weight, under which its change says nothing
_STEPS = 10  # of the plain twin, count as a sweep


def descend(gram: Tensor, penalty: Tensor, u: Tensor) -> None:
    """Improve u [problems, W] in place."""
    if u.is_cpu:
        spread(_descend, len(u), gram, penalty, u, pieces=8)
    else:
        descend_plain(gram, penalty, u)


def descend_plain(gram: Tensor, penalty: Tensor, u: Tensor) -> None:
    # At unit curvature, a row's sum of sizes bounds the curvature of any joint move, so its inverse is a safe step.
    free = penalty.isfinite()
    free[:, 0] = False
    scale = gram.diagonal(dim1=1, dim2=2).clamp(min=1e-30).rsqrt()
    bound = (gram.abs() @ (scale * free)[:, :, None])[:, :, 0] / scale
    step = torch.where(free, 1 / bound.clamp(min=1e-30), 0)
    high = torch.where(free, penalty * step, 0)
    u[:, 1:] *= free[:, 1:]
    low, ahead, age = -high, u.clone(), torch.zeros_like(u[:, :1])
    for _ in range(SWEEPS):
        for _ in range(_STEPS):
            moved = ahead.addcmul(step, correlations(gram, ahead))
            new = moved - moved.clamp(low, high)
            descent, travel = new - ahead, new - u
            # A problem loses its momentum when that carries it uphill.
            age = (age + 1) * ((descent * bound * travel).sum(1, keepdim=True) > 0)
            ahead = new.addcmul(age / (age + 3), travel)
            u.copy_(new)
        if (descent.abs() <= TOLERANCE * high + _ROUNDING * u.abs()).all():
            return


def correlations(gram: Tensor, u: Tensor) -> Tensor:
    """Each column's product with the residual. At the optimum, none exceeds its penalty in size."""
    return -(gram @ u[:, :, None])[:, :, 0]


@kernel
def _descend(start: int, stop: int, gram: np.ndarray, penalty: np.ndarray, u: np.ndarray) -> None:
    width = u.shape[1]
    for p in range(start, stop):
        gradient = np.zeros(width)
        for a in range(width):
            for b in range(width):
                gradient[b] -= np.float64(gram[p, a, b]) * u[p, a]
        for _ in range(SWEEPS):
            moved = 0.0
            for a in range(1, width):
                curvature = max(np.float64(gram[p, a, a]), 1e-30)
                free = gradient[a] + curvature * u[p, a]
                new = np.float32(np.sign(free) * max(abs(free) - penalty[p, a], 0.0) / curvature)
                change = np.float64(new) - u[p, a]
                if change != 0:
                    for b in range(width):
                        gradient[b] -= gram[p, a, b] * change
                    u[p, a] = new
                    moved = max(moved, abs(change) * curvature / penalty[p, a])
            if moved < TOLERANCE:
                break
