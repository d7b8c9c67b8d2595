"""The loops of stage 1's CPU step, `fit/joint/fused.py`. Their plain twin is autograd with PyTorch's AdamW."""

import numpy as np

from tempsae.kernels.rows import add_rows, dot, dot_rows
from tempsae.kernels.threads import kernel


@kernel
def normalise(start: int, stop: int, x: np.ndarray, mean: np.ndarray, factor: np.ndarray, u: np.ndarray) -> None:
    for t in range(start, stop):
        row, out, by = x[t], u[t], factor[t]
        for c in range(len(mean)):
            out[c] = (row[c] - mean[c]) * by


@kernel
def jitter(start: int, stop: int, u: np.ndarray, draws: np.ndarray, starts: np.ndarray, read: np.ndarray) -> None:
    for t in range(start, stop):
        row, out, window = u[t], read[t], draws[starts[t] :]
        length = np.sqrt(dot(row, row))
        for c in range(len(row)):
            out[c] = row[c] + length * window[c]


@kernel
def reconstruct(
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
    along: np.ndarray,
) -> None:
    """Each token's error, its square, and its product with each of the token's decoder rows."""
    for t in range(start, stop):
        error, target = errors[t], u[t]
        if not mask[t]:
            error[:], squares[t], along[t] = 0, 0, 0
            continue
        for c in range(len(error)):
            error[c] = bias[c] - target[c]
        add_rows(error, decoder, indices[t], z[t])
        squares[t] = dot(error, error)
        dot_rows(along[t], decoder, indices[t], error)


@kernel
def by_feature(indices: np.ndarray, z: np.ndarray, slope: np.ndarray, n: int) -> tuple[np.ndarray, ...]:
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
def update(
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
    decoder: np.ndarray,
    unit: bool,
) -> None:
    """Rows of the decoder are `unit`. The encoder's lose `pull` of the part that is not along their decoder row."""
    beta1, new1, beta2, new2, rate, eps, kept, pull = constants
    slope = np.empty(matrix.shape[1], np.float32)
    for j in range(start, stop):
        row, first, second = matrix[j], firsts[j], seconds[j]
        slope[:] = 0
        add_rows(slope, table, tokens[starts[j] : starts[j + 1]], weights[starts[j] : starts[j + 1]])
        along = dot(slope, row) if unit else np.float32(0)
        for c in range(len(row)):
            turn = slope[c] - along * row[c]
            mean, square = beta1 * first[c] + new1 * turn, beta2 * second[c] + new2 * turn * turn
            first[c], second[c], row[c] = mean, square, kept * row[c] - rate * mean / (np.sqrt(square) + eps)
        if unit:
            shrink = np.float32(1) / np.sqrt(dot(row, row))
            for c in range(len(row)):
                row[c] *= shrink
        elif pull:
            partner = decoder[j]
            along = dot(row, partner)
            for c in range(len(row)):
                row[c] += pull * (along * partner[c] - row[c])
