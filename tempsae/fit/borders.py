"""The part of the lag sums that belongs to no row of the regression.

The product z_{t-l}[j] z_{t-l'}[j'] is in the lag sums for every t that follows both, but the regression has a
row t only where that token exists and is used. The others are border rows: masked tokens, and the tau
positions after each sequence's end. Subtracting their Gram matrix makes the gathered one exact.
"""

from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tempsae.fit.lag_sums import dense
from tempsae.model.codes import Codes
from tempsae.model.threads import kernel, spread


class Borders:
    def __init__(self, codes: Codes, tau: int) -> None:
        self._codes = codes
        self._tau = tau

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, sparse.csc_array]:
        """[lag, token] border rows, and the codes by feature, both for just the tokens that reach one."""
        rows = _border_rows(self._codes, self._tau)
        near = np.flatnonzero((rows >= 0).any(0))
        return np.ascontiguousarray(rows[:, near]), self._codes.z[near].tocsc()

    def subtract(self, gram: Tensor, source: Tensor, lag: Tensor) -> None:
        """Correct [targets, W, W] Gram matrices of the columns (source, lag), where both are [targets, W]."""
        if not gram.is_cpu or self._codes.crowded:
            self.subtract_plain(gram, source, lag)
            return
        rows, z = self._lookup
        count = rows.max(initial=-1) + 1
        spread(_subtract, len(gram), z.indptr, z.indices, z.data, rows, count, source, lag, gram, pieces=8)

    def subtract_plain(self, gram: Tensor, source: Tensor, lag: Tensor) -> None:
        for piece in self._codes.pieces(8192):
            rows = _border_rows(piece, self._tau)
            lags, tokens = np.nonzero(rows >= 0)
            before = np.full((self._tau + 1, rows.max(initial=-1) + 1), len(piece))  # a last row of zeros
            before[lags, rows[lags, tokens]] = tokens
            z = torch.nn.functional.pad(dense(piece, gram.device), (0, 0, 0, 1)).T.contiguous()
            token = torch.from_numpy(before).to(gram.device)
            step = max(1, (1 << 24) // (source.shape[1] * max(1, before.shape[1])))
            for first in range(0, len(gram), step):
                part = slice(first, first + step)
                columns = z[source[part, :, None], token[lag[part]]]
                gram[part] -= columns @ columns.mT


def _border_rows(codes: Codes, tau: int) -> np.ndarray:
    """[tau + 1, N]: the number of the border row that lies l after each used token, or -1."""
    place = np.arange(len(codes)) + tau * (
        np.cumsum(codes.position == 0) - 1
    )  # with tau blanks after each sequence
    border = np.ones(place[-1] + tau + 1, bool)
    border[place[codes.mask]] = False
    number = np.where(border, np.cumsum(border) - 1, -1).astype(np.int32)
    return np.where(codes.mask, number[place + np.arange(tau + 1)[:, None]], np.int32(-1))


@kernel
def _subtract(
    start: int,
    stop: int,
    starts: np.ndarray,
    tokens: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    count: int,
    source: np.ndarray,
    lag: np.ndarray,
    gram: np.ndarray,
) -> None:
    # Each border row keeps a list of the columns seen so far that are non-zero in it.
    width = source.shape[1]
    filled = np.empty(count, np.int32)
    slots, seen = np.empty((count, width), np.uint16), np.empty((count, width), np.float32)
    share = np.empty(width, np.float32)
    for target in range(start, stop):
        filled[:] = 0
        for a in range(width):
            if lag[target, a] == 0:  # a border row has no codes of its own
                continue
            j, row_of = source[target, a], rows[lag[target, a]]
            share[: a + 1] = 0
            for entry in range(np.uint64(starts[j]), np.uint64(starts[j + 1])):
                row = row_of[np.uint32(tokens[entry])]
                if row >= 0:
                    value, size = values[entry], filled[row]
                    slots[row, size], seen[row, size] = a, value
                    filled[row] = size + 1
                    for b in range(size + 1):
                        share[slots[row, b]] += value * seen[row, b]
            gram[target, a, a] -= share[a]
            for b in range(a):
                gram[target, a, b] -= share[b]
                gram[target, b, a] -= share[b]
