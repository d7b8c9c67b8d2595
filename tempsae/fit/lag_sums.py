"""Lagged second moments of codes: sums[j, delta, i] = sum over t of z_t[j] z_{t + delta}[i], within sequences.

Sparse codes cost k^2 (tau + 1) operations a token. With `direction` -1, the partner is delta tokens earlier.
"""

import numpy as np
import torch
from torch import Tensor

from tempsae.model.codes import Codes
from tempsae.model.threads import kernel, spread


def add_lag_sums(sums: Tensor, codes: Codes, first: int, direction: int = 1) -> None:
    """Add these codes' share to `sums`, whose rows are the features from `first` on."""
    if not sums.is_cpu or codes.crowded:
        add_lag_sums_plain(sums, codes, first, direction)
        return
    z = codes.z
    own = z[:, first : first + len(sums)].tocsc()
    reach = codes.remaining if direction > 0 else codes.position
    by_source = (own.indptr, own.indices, own.data)
    spread(_add, len(sums), *by_source, z.indptr, z.indices, z.data, reach, direction, sums, pieces=16)


def add_lag_sums_plain(sums: Tensor, codes: Codes, first: int, direction: int = 1) -> None:
    for piece in codes.pieces(4096):
        z = dense(piece, sums.device)
        reach = torch.from_numpy(piece.remaining if direction > 0 else piece.position).to(sums.device)
        for delta in range(sums.shape[1]):
            own = z[:, first : first + len(sums)] * (reach >= delta)[:, None]
            sums[:, delta] += own.T @ z.roll(-direction * delta, 0)


def dense(codes: Codes, device: torch.device) -> Tensor:
    """[N, n], with only the non-zeros sent to the device."""
    entries = codes.z.tocoo()
    row, column, value = (torch.from_numpy(part).to(device) for part in (entries.row, entries.col, entries.data))
    return torch.zeros(codes.z.shape, device=device).index_put_((row, column), value)


@kernel
def _add(
    start: int,
    stop: int,
    own_starts: np.ndarray,
    own_rows: np.ndarray,
    own_values: np.ndarray,
    starts: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    reach: np.ndarray,
    direction: int,
    sums: np.ndarray,
) -> None:
    # One source at a time, so that the scattered additions stay in the cache. Each chunk's share is summed
    # from zero, which keeps float32's rounding small however many tokens have gone before.
    share = np.zeros(sums.shape[1:], np.float32)
    for j in range(start, stop):
        if own_starts[j] == own_starts[j + 1]:
            continue
        for entry in range(own_starts[j], own_starts[j + 1]):
            t, value = own_rows[entry], own_values[entry]
            for delta in range(min(len(share), reach[t] + 1)):
                row, other = share[delta], t + direction * delta
                for at in range(np.uint64(starts[other]), np.uint64(starts[other + 1])):
                    row[np.uint32(features[at])] += value * values[at]
        for delta in range(len(share)):
            total, row = sums[j, delta], share[delta]
            for i in range(len(row)):
                total[i] += row[i]
                row[i] = 0
