"""Gram matrices of chosen columns, added up row by row over the regression's border rows.

The product z_{t-l}[j] z_{t-l'}[j'] is in the lag sums for every t that follows both, but the regression has a
row t only where that token exists and is used. The others are border rows: masked tokens, and the tau
positions after each sequence's end. They are few, and taking them off makes a gathered Gram matrix exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tempsae import devices
from tempsae.codes import Codes
from tempsae.kernels.lag_sums import dense
from tempsae.kernels.threads import kernel, spread

_CELLS = 1 << 24  # of gathered columns at a time


@dataclass(frozen=True)
class Columns:
    """For each of some targets, W columns of the regression. Both tensors are [targets, W]."""

    source: Tensor
    lag: Tensor


def add_row_products(grams: Sequence[Tensor], groups: Sequence[Columns], codes: Codes, tau: int) -> None:
    """Add these codes' share to each group's [targets, W, W] Gram matrices."""
    if not grams[0].is_cpu or codes.crowded:
        add_row_products_plain(grams, groups, codes, tau)
        return
    by_column = _by_column(codes, tau)
    for gram, group in zip(grams, groups, strict=True):
        spread(_add, len(gram), *by_column, group.source, group.lag, gram, pieces=8)


def add_row_products_plain(grams: Sequence[Tensor], groups: Sequence[Columns], codes: Codes, tau: int) -> None:
    device = grams[0].device
    cells = max(_CELLS, devices.working_bytes(device) // 24)  # a cell's value, and its indices
    for piece in codes.pieces(8192):
        rows = _rows(piece, tau)
        lags, tokens = np.nonzero(rows >= 0)
        before = np.full((tau + 1, rows.max(initial=-1) + 1), len(piece))  # a last row of zeros
        before[lags, rows[lags, tokens]] = tokens
        z = torch.nn.functional.pad(dense(piece, device), (0, 0, 0, 1)).T.contiguous()
        token = devices.send(torch.from_numpy(before), device)
        for gram, group in zip(grams, groups, strict=True):
            step = max(1, cells // (gram.shape[1] * max(1, before.shape[1])))
            for part, source, lag in zip(
                gram.split(step), group.source.split(step), group.lag.split(step), strict=True
            ):
                columns = z[source[:, :, None], token[lag]]
                part.baddbmm_(columns, columns.mT)


def _by_column(codes: Codes, tau: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """These rows' matrix by column, as starts [lag, feature], rows and values, and its height."""
    z, rows = codes.z, _rows(codes, tau)
    ends = np.cumsum((rows >= 0) @ np.diff(z.indptr).astype(np.int64))
    starts = np.zeros((len(rows), z.shape[1] + 1), np.int64)
    starts[1:, 0] = ends[:-1]
    found, values = np.empty(ends[-1], np.uint32), np.empty(ends[-1], np.float32)
    spread(_sort, len(rows), z.indptr, z.indices, z.data, rows, starts, found, values)
    return starts, found, values, int(rows.max()) + 1


def _rows(codes: Codes, tau: int) -> np.ndarray:
    """[tau + 1, N]: the number of the border row that lies l after each used token, or -1 if that is no border."""
    place = np.arange(len(codes)) + tau * (np.cumsum(codes.position == 0) - 1)  # with tau blanks after each sequence
    wanted = np.ones(place[-1] + tau + 1, bool)
    wanted[place[codes.mask]] = False
    number = np.where(wanted, np.cumsum(wanted) - 1, -1).astype(np.int32)
    return np.where(codes.mask, number[place + np.arange(tau + 1)[:, None]], np.int32(-1))


@kernel
def _sort(
    start: int,
    stop: int,
    token_starts: np.ndarray,
    features: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    found: np.ndarray,
    values: np.ndarray,
) -> None:
    for lag in range(start, stop):
        place = np.zeros(starts.shape[1] - 1, np.int64)
        for t in range(rows.shape[1]):
            if rows[lag, t] >= 0:
                for entry in range(token_starts[t], token_starts[t + 1]):
                    place[features[entry]] += 1
        for j in range(len(place)):
            starts[lag, j + 1], place[j] = starts[lag, j] + place[j], starts[lag, j]
        for t in range(rows.shape[1]):
            if rows[lag, t] >= 0:
                for entry in range(token_starts[t], token_starts[t + 1]):
                    j = features[entry]
                    found[place[j]], values[place[j]] = rows[lag, t], data[entry]
                    place[j] += 1


@kernel
def _add(
    start: int,
    stop: int,
    starts: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    height: int,
    source: np.ndarray,
    lag: np.ndarray,
    gram: np.ndarray,
) -> None:
    # Each row keeps a list of the columns seen so far that are non-zero in it.
    width = source.shape[1]
    filled = np.empty(height, np.uint16)
    slots, seen = np.empty((width, height), np.uint16), np.empty((width, height), np.float32)
    share = np.empty(width, np.float32)
    for target in range(start, stop):
        filled[:] = 0
        for a in range(width):
            j, column_starts = source[target, a], starts[lag[target, a]]
            share[:a] = 0
            square = np.float32(0)
            for entry in range(np.uint64(column_starts[j]), np.uint64(column_starts[j + 1])):
                row, value = rows[entry], values[entry]
                size = filled[row]
                for b in range(np.uint64(size)):
                    share[slots[b, row]] += value * seen[b, row]
                slots[size, row], seen[size, row] = a, value
                filled[row] = size + 1
                square += value * value
            gram[target, a, a] += square
            for b in range(a):
                gram[target, a, b] += share[b]
                gram[target, b, a] += share[b]
