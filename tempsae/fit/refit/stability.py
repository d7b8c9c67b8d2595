"""Keeping the refit's system from growing without bound.

A topic's features sustain each other through a whole document. So the system's long-run gain, the leading eigenvalue of
(I - M)^-1 (B_1 + ... + B_tau), is near 1. The lasso fits each target alone, and nothing keeps that gain under 1.

So B takes the shortest steps that bring that gain under 1. No strength moves by more than the penalty, by which the
lasso has moved it already, and none changes its sign. A system that needs more is left as it was fitted.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackError, LinearOperator, eigs, splu

from tempsae.model.relations import Entries, Relations
from tempsae.model.response import Response

_AIM, _ENOUGH = 0.985, 0.995  # gains. A step is straight, and so falls a little short
_MOST_STEPS = 50


def stabilised(relations: Relations, penalty: float, lag_means: np.ndarray) -> Relations:
    """The same object if its response is bounded, or cannot be made so. `lag_means` are those that centred it."""
    if relations.n < 3 or Response(relations).is_bounded:  # ARPACK needs three features
        return relations
    edges = relations.edges
    is_delayed, fitted = edges.lag > 0, relations.strength(edges)
    try:
        strength = _lowered(edges._replace(weight=fitted), relations.n, penalty * is_delayed)
    except ArpackError:
        return relations
    weight = edges.weight * np.divide(strength, fitted, out=np.ones_like(fitted), where=fitted != 0)
    found = relations.reweighted(weight, lag_means)
    return found if Response(found).is_bounded else relations


def _lowered(edges: Entries, n: int, room: np.ndarray) -> np.ndarray:
    """The strengths, each moved towards 0 by at most its `room`."""
    sign, size = np.sign(edges.weight), np.abs(edges.weight)
    least = np.maximum(size - room, 0)
    for _ in range(_MOST_STEPS):
        gain, slopes = _gain(edges._replace(weight=sign * size), n)
        slopes = (sign * slopes).clip(min=0) * (size > least)
        if gain < _ENOUGH or not slopes.any():
            break
        size = np.maximum(size - (gain - _AIM) * slopes / (slopes @ slopes), least)
    return sign * size


def _gain(edges: Entries, n: int) -> tuple[float, np.ndarray]:
    """The long-run gain, and its slope in each entry of B, from the left and right eigenvectors."""
    now, past = edges.take(edges.lag == 0), edges.take(edges.lag > 0)
    m, b = (sparse.csc_array((one.weight, (one.target, one.source)), (n, n)) for one in (now, past))
    settle = splu(sparse.eye_array(n, format="csc") - m).solve
    operators = (lambda x: settle(b @ x), lambda x: settle(b.T @ x, "T"))
    (gain, right), (_, left) = (
        eigs(LinearOperator((n, n), one, dtype=float), 1, which="LR", v0=np.ones(n), tol=1e-6) for one in operators
    )
    right, left = right[:, 0].real, left[:, 0].real
    overlap = left @ (right - m @ right)
    return float(gain[0].real), left[edges.target] * right[edges.source] / (overlap or np.inf)
