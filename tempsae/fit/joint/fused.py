"""Stage 1's step for TopK codes on a CPU, where all but the encoder's product is bound by memory.

The gradient of each [n, d] matrix is a sparse product. So one of its rows is summed, used by Adam and dropped
while it is in the cache. The plain twin is autograd with PyTorch's AdamW, which a GPU and dense codes use.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tempsae.batch import Batch
from tempsae.kernels import topk
from tempsae.kernels.threads import kernel, spread
from tempsae.model.objective import Objective, Terms
from tempsae.ranks import Ranks


class Gradient(NamedTuple):
    """Not yet added up: row j is the sum of weights[e] table[tokens[e]] for e from starts[j] to starts[j + 1]."""

    starts: Tensor
    tokens: Tensor
    weights: Tensor
    table: Tensor

    def summed(self, ranks: Ranks) -> Self:
        if ranks.size == 1:
            return self
        n = len(self.starts) - 1
        total = embedding_bag(self.tokens, self.table, self.starts[:-1], mode="sum", per_sample_weights=self.weights)
        return type(self)(torch.arange(n + 1), torch.arange(n), torch.ones(n), ranks.sum(total))


def backward(
    model: Objective, batch: Batch, used: Tensor, share: float, weights: tuple[float, float, float]
) -> tuple[Terms, Gradient, Gradient]:
    """The loss's terms, and the gradients of W_enc and W_dec. The other parameters get theirs as `grad`."""
    with torch.no_grad():
        u = torch.empty(batch.activations.shape)
        spread(_normalise, len(u), batch.activations.contiguous(), model.mean, batch.mask / model.scale, u)
        values, indices = topk.TopK.apply(u, model.W_enc, model.b_enc, model.k)
        z = values.relu() * batch.mask[:, None]
        error, squares, pull = torch.empty_like(u), torch.empty(len(u)), torch.empty_like(z)
        spread(_reconstruct, len(u), indices, z, u, batch.mask, model.W_dec, model.b_dec, error, squares, pull)
    terms = model.terms(batch, indices, z.requires_grad_(), squares.sum(), used, share)
    terms.total(*weights).backward(inputs=[z, model.relations] if model.relates else [z])
    with torch.no_grad():
        entries = (indices, z.detach(), pull * (2 / used) + z.grad)
        starts, tokens, values, slopes, model.b_enc.grad = map(
            torch.from_numpy, _by_feature(*(entry.numpy() for entry in entries), len(model.W_dec))
        )
        model.b_dec.grad = error.sum(0) * (2 / used)
    return terms, Gradient(starts, tokens, slopes, u), Gradient(starts, tokens, values * (2 / used), error)


def update(weight: Tensor, gradient: Gradient, state: dict[str, Tensor], group: dict[str, Any], unit: bool) -> None:
    """An AdamW step, on PyTorch's own `state` and `group`. `unit` rows only turn, and keep a length of 1."""
    step, lr, (beta1, beta2) = float(state["step"].add_(1)), group["lr"], group["betas"]
    correction = (1 - beta2**step) ** 0.5
    rate, eps, kept = lr * correction / (1 - beta1**step), group["eps"] * correction, 1 - lr * group["weight_decay"]
    constants = np.array([beta1, 1 - beta1, beta2, 1 - beta2, rate, eps, kept], np.float32)
    spread(_update, len(weight), *gradient, weight, state["exp_avg"], state["exp_avg_sq"], constants, unit)


@kernel
def _normalise(start: int, stop: int, x: np.ndarray, mean: np.ndarray, factor: np.ndarray, u: np.ndarray) -> None:
    for t in range(start, stop):
        row, out, by = x[t], u[t], factor[t]
        for c in range(len(mean)):
            out[c] = (row[c] - mean[c]) * by


@kernel
def _reconstruct(
    start: int,
    stop: int,
    indices: np.ndarray,
    z: np.ndarray,
    u: np.ndarray,
    mask: np.ndarray,
    decoder: np.ndarray,
    bias: np.ndarray,
    errors: np.ndarray,
    squares: np.ndarray,
    pull: np.ndarray,
) -> None:
    """Each token's error, its square, and its product with each of the token's decoder rows."""
    for t in range(start, stop):
        error, target = errors[t], u[t]
        if not mask[t]:
            error[:], squares[t], pull[t] = 0, 0, 0
            continue
        for c in range(len(error)):
            error[c] = bias[c] - target[c]
        _add_rows(error, decoder, indices[t], z[t])
        squares[t] = _dot(error, error)
        for a in range(indices.shape[1]):
            pull[t, a] = _dot(error, decoder[indices[t, a]])


@kernel
def _by_feature(indices: np.ndarray, z: np.ndarray, slope: np.ndarray, n: int) -> tuple[np.ndarray, ...]:
    """A counting sort of the firings: each feature's start, their tokens, values and slopes, and its slopes' sum."""
    counts = np.zeros(n + 1, np.int64)
    for t in range(len(z)):
        for a in range(z.shape[1]):
            counts[indices[t, a] + 1] += z[t, a] != 0
    starts = counts.cumsum()
    free, tokens, totals = starts.copy(), np.empty(starts[n], np.int64), np.zeros(n, np.float32)
    values, slopes = np.empty(starts[n], np.float32), np.empty(starts[n], np.float32)
    for t in range(len(z)):
        for a in range(z.shape[1]):
            if z[t, a] != 0:
                j = indices[t, a]
                place, free[j] = free[j], free[j] + 1
                tokens[place], values[place], slopes[place] = t, z[t, a], slope[t, a]
                totals[j] += slope[t, a]
    return starts, tokens, values, slopes, totals


@kernel
def _update(
    start: int,
    stop: int,
    starts: np.ndarray,
    tokens: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    matrix: np.ndarray,
    firsts: np.ndarray,
    seconds: np.ndarray,
    constants: np.ndarray,
    unit: bool,
) -> None:
    beta1, new1, beta2, new2, rate, eps, kept = constants
    slope = np.empty(matrix.shape[1], np.float32)
    for j in range(start, stop):
        row, first, second = matrix[j], firsts[j], seconds[j]
        slope[:] = 0
        _add_rows(slope, table, tokens[starts[j] : starts[j + 1]], weights[starts[j] : starts[j + 1]])
        along = _dot(slope, row) if unit else np.float32(0)
        for c in range(len(row)):
            turn = slope[c] - along * row[c]
            mean, square = beta1 * first[c] + new1 * turn, beta2 * second[c] + new2 * turn * turn
            first[c], second[c], row[c] = mean, square, kept * row[c] - rate * mean / (np.sqrt(square) + eps)
        if unit:
            shrink = np.float32(1) / np.sqrt(_dot(row, row))
            for c in range(len(row)):
                row[c] *= shrink


@kernel
def _add_rows(out: np.ndarray, table: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> None:
    """out += weights @ table[chosen], four rows at a time so that their reads overlap."""
    whole = len(chosen) - len(chosen) % 4
    for a in range(0, whole, 4):
        r0, r1, r2, r3 = table[chosen[a]], table[chosen[a + 1]], table[chosen[a + 2]], table[chosen[a + 3]]
        w0, w1, w2, w3 = weights[a], weights[a + 1], weights[a + 2], weights[a + 3]
        for c in range(len(out)):
            out[c] += w0 * r0[c] + w1 * r1[c] + w2 * r2[c] + w3 * r3[c]
    for a in range(whole, len(chosen)):
        r0, w0 = table[chosen[a]], weights[a]
        for c in range(len(out)):
            out[c] += w0 * r0[c]


@kernel
def _dot(one: np.ndarray, other: np.ndarray) -> np.float32:
    total = np.float32(0)
    for c in range(len(one)):
        total += one[c] * other[c]
    return total
