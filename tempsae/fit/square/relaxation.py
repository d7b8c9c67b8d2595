"""A first guess at M, by gradient descent over all its entries at once.

    minimise  sum_j log mean_r sqrt(B[r, j]^2 + s_j^2) - log |det(I - M)| + penalty |M|_1,   B = K (I - M)

K is the stacked lag matrices [rows, n] and s_j the standard error of its column j. The first term is low
when a column is sparse. The determinant is 1 for an acyclic M, and stops two columns from both shrinking to
the same sparse vector. That is what orients the edges, which regressing one column at a time cannot do.
"""

import numpy as np

from tempsae import progress

_STEPS = 300
_RATE = 0.05
_PENALTY = 0.5


def relax(stacked: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """A nearly sparse M [n, n], which may have cycles."""
    rows, n = stacked.shape
    stacked = stacked.astype(np.float32)
    smoothing = (noise**2).astype(np.float32)
    penalty = np.float32(_PENALTY * np.sqrt(np.log(n) / rows))
    identity = np.eye(n, dtype=np.float32)
    m, momentum = np.zeros_like(identity), np.zeros_like(identity)
    for step in range(_STEPS):
        b = stacked @ (identity - m)
        size = np.sqrt(b * b + smoothing)
        weight = 1 / size / size.sum(0)
        gradient = np.linalg.inv(identity - m).T - stacked.T @ (b * weight)
        momentum += 0.2 * (gradient.clip(-2, 2) - momentum)
        if step % 10 == 0:
            curvature = (stacked**2).T @ weight
        # A nearly empty column makes the loss so steep that a common step would overshoot.
        rate = min(1.0, 2 * (1 - step / _STEPS)) / np.maximum(1 / _RATE, curvature)
        m -= rate * momentum
        m -= np.clip(m, -rate * penalty, rate * penalty)
        np.fill_diagonal(m, 0)
        progress.step("Sparse factorisation", step + 1, _STEPS)
    return m
