"""Lagged second moments of codes: sums[j, delta, i] = sum over t of z_t[j] z_{t + delta}[i], within sequences.

Sparse codes cost k^2 (tau + 1) operations a token. With `direction` -1, the partner is delta tokens earlier.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tempsae import devices
from tempsae.codes import Codes
from tempsae.kernels.threads import kernel, spread

_CACHED_CELLS = 1 << 16
_GPU_DENSE = 0.03  # the share of non-zeros above which a GPU's dense product should cost less than scattering
_PAIRS = 1 << 24  # scattered at a time


def add_lag_sums(sums: Tensor, own: sparse.csr_array, codes: Codes, direction: int = 1) -> None:
    """Add these codes' share to `sums`, whose rows are the columns of `own`: some of z's, or any other series."""
    z = codes.z
    if codes.crowded or (not sums.is_cpu and z.nnz > _GPU_DENSE * z.shape[0] * z.shape[1]):
        add_lag_sums_plain(sums, own, codes, direction)
    elif not sums.is_cpu:
        add_lag_sums_scattered(sums, own, codes, direction)
    else:
        columns, reach = own.tocsc(), _reach(codes, direction)
        by_source = (columns.indptr.astype(z.indptr.dtype), columns.indices.astype(z.indices.dtype), columns.data)
        spread(_add, len(sums), *by_source, z.indptr, z.indices, z.data, reach, direction, sums, pieces=16)


def add_lag_sums_scattered(sums: Tensor, own: sparse.csr_array, codes: Codes, direction: int = 1) -> None:
    """List each pair of firings, and add it to its cell. Unlike the dense product's, the work does not grow with n."""
    z, entries, device = codes.z, own.tocoo(), sums.device
    rows, sources, reach, starts, counts, features = (
        devices.send(torch.from_numpy(part), device).long()
        for part in (*entries.coords, _reach(codes, direction), z.indptr, np.diff(z.indptr), z.indices)
    )
    own_values, values = (devices.send(torch.from_numpy(part), device) for part in (entries.data, z.data))
    step = max(1, _PAIRS // int(np.diff(z.indptr).max(initial=1)))
    for delta in range(sums.shape[1]):
        share = torch.zeros(len(sums) * z.shape[1], device=device)  # from zero, as in the kernel
        for row, source, value in zip(rows.split(step), sources.split(step), own_values.split(step), strict=True):
            other = (row + direction * delta).clamp(0, len(codes) - 1)
            partners = counts[other] * (reach[row] >= delta)
            entry = torch.repeat_interleave(partners)
            at = (starts[other] + partners - partners.cumsum(0))[entry] + torch.arange(len(entry), device=device)
            share.index_add_(0, (source * z.shape[1])[entry] + features[at], value[entry] * values[at])
        sums[:, delta] += share.view(len(sums), -1)


def add_topk_lag_sums(sums: Tensor, first: int, indices: Tensor, values: Tensor, position: Tensor) -> None:
    """The same for [N, k] codes on a device, and the sources from `first` on. With fixed shapes, it never waits."""
    (count, lags, n), source = sums.shape, indices - first
    own, starts = values * ((source >= 0) & (source < count)), source.remainder(count) * (lags * n)
    step = max(1, _PAIRS // indices.shape[1] ** 2)
    for delta in range(lags):
        later, partners = indices.roll(-delta, 0), (values * (position >= delta)[:, None]).roll(-delta, 0)
        for rows in (slice(start, start + step) for start in range(0, len(values), step)):
            cells = (starts[rows] + delta * n)[:, :, None] + later[rows, None]
            sums.view(-1).index_add_(0, cells.flatten(), (own[rows, :, None] * partners[rows, None]).flatten())


def add_lag_sums_plain(sums: Tensor, own: sparse.csr_array, codes: Codes, direction: int = 1) -> None:
    for piece, own_piece in zip(codes.pieces(4096), replace(codes, z=own).pieces(4096), strict=True):
        z, series = dense(piece, sums.device), dense(own_piece, sums.device)
        reach = devices.send(torch.from_numpy(_reach(piece, direction)), sums.device)
        for delta in range(sums.shape[1]):
            sums[:, delta] += (series * (reach >= delta)[:, None]).T @ z.roll(-direction * delta, 0)


def _reach(codes: Codes, direction: int) -> np.ndarray:
    return codes.remaining if direction > 0 else codes.position


def dense(codes: Codes, device: torch.device) -> Tensor:
    """[N, n], with only the non-zeros sent to the device."""
    entries = codes.z.tocoo()
    row, column, value = (devices.send(torch.from_numpy(part), device) for part in (*entries.coords, entries.data))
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
    lags, n = sums.shape[1:]
    share = np.zeros((max(1, min(lags, _CACHED_CELLS // n)), n), np.float32)
    for j in range(start, stop):
        for least in range(0, lags if own_starts[j] < own_starts[j + 1] else 0, len(share)):
            beyond = min(least + len(share), lags)
            for entry in range(own_starts[j], own_starts[j + 1]):
                t, value = own_rows[entry], own_values[entry]
                for delta in range(least, min(beyond, reach[t] + 1)):
                    row, other = share[delta - least], t + direction * delta
                    for at in range(np.uint64(starts[other]), np.uint64(starts[other + 1])):
                        row[np.uint32(features[at])] += value * values[at]
            for delta in range(least, beyond):
                total, row = sums[j, delta], share[delta - least]
                for i in range(n):
                    total[i] += row[i]
                    row[i] = 0
