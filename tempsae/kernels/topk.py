"""Products with a [N, n] matrix that has k entries a row, given as `indices` and `values`, both [N, k].

Each has a compiled form for the CPU and a plain PyTorch twin, which is also what runs on a GPU.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tempsae.base import devices
from tempsae.kernels import integer_product, matmul
from tempsae.kernels.rows import dot_rows
from tempsae.kernels.threads import kernel, spread

SHORTLISTS = ("float32", "bfloat16", "int8")  # a checkpoint keeps its place here
_LANES = 128


def top_indices(pre: Tensor, k: int) -> Tensor:
    """[N, k] columns of each row's k largest entries, in no order."""
    if not pre.is_cpu or 2 * k > _LANES or pre.shape[1] < 2 * _LANES:
        return top_indices_plain(pre, k)
    indices = torch.empty(len(pre), k, dtype=torch.int64)
    spread(_top_indices, len(pre), pre.contiguous(), indices)
    return indices


def top_indices_plain(pre: Tensor, k: int) -> Tensor:
    return pre.topk(k, sorted=False).indices


@kernel
def _top_indices(start: int, stop: int, pre: np.ndarray, out: np.ndarray) -> None:
    # The k-th largest of the lanes' maxima is a floor that few entries but the winners reach.
    n, k = pre.shape[1], out.shape[1]
    maxima = np.empty((2, _LANES), np.float32)  # in turn, since an update in place compiles to slow masked stores
    lanes, found = np.empty(_LANES, np.uint32), np.empty(n, np.uint32)
    for t in range(start, stop):
        row, turn = pre[t], 0
        maxima[0] = -np.inf
        for base in range(0, n, _LANES):
            part, old, new = row[base : base + _LANES], maxima[turn], maxima[1 - turn]
            for lane in range(len(part)):
                new[lane] = part[lane] if part[lane] > old[lane] else old[lane]
            for lane in range(len(part), _LANES):
                new[lane] = old[lane]
            turn = 1 - turn
        best = maxima[turn]
        floor, ceiling = np.float32(-np.inf), np.float32(np.inf)
        for level in best:
            if (level > floor) & (level < ceiling):
                floor, ceiling = (level, ceiling) if _at_least(best, level) >= k else (floor, level)
        high = count = 0
        for lane in range(_LANES):
            lanes[np.uint64(high)] = lane
            high += best[lane] >= floor
        for base in range(0, n, _LANES):
            for a in range(high):
                j = np.uint32(base + lanes[a])
                if j < n:
                    found[np.uint64(count)] = j
                    count += row[j] >= floor
        for a in range(k):
            out[t, a], best[a] = a, -np.inf  # stands only if NaNs leave fewer than k
        for a in range(count):
            value = row[found[a]]
            if value > best[k - 1]:
                place = min(a, k - 1)
                while place and value > best[place - 1]:
                    out[t, place], best[place] = out[t, place - 1], best[place - 1]
                    place -= 1
                out[t, place], best[place] = found[a], value


@kernel
def _at_least(values: np.ndarray, level: float) -> int:
    count = np.int32(0)
    for i in range(len(values)):
        count = np.int32(count + np.int32(values[i] >= level))
    return count  # type: ignore[return-value]


def combine(indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """Z @ table: [N, d]."""
    return embedding_bag(indices, table, per_sample_weights=values, mode="sum")


def combine_transposed(indices: Tensor, values: Tensor, x: Tensor, n: int) -> Tensor:
    """Z^T @ x: [n, d]."""
    features, order = indices.flatten().int().sort(stable=True)
    starts = torch.searchsorted(features, torch.arange(n, device=x.device, dtype=torch.int32))
    weights = values.flatten()[order]
    return embedding_bag(order // indices.shape[1], x, starts, per_sample_weights=weights, mode="sum")


def sample(indices: Tensor, x: Tensor, table: Tensor) -> Tensor:
    """The entries `indices` of x @ table^T: [N, k]."""
    if not x.is_cpu:
        return sample_plain(indices, x, table)
    out = torch.empty(indices.shape)
    spread(_sample, len(x), indices, x.contiguous(), table, out)
    return out


def sample_plain(indices: Tensor, x: Tensor, table: Tensor) -> Tensor:
    with devices.autocast(x.device):
        return (x @ table.T).gather(1, indices).float()


@kernel
def _sample(start: int, stop: int, indices: np.ndarray, x: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for t in range(start, stop):
        dot_rows(out[t], table, indices[t], x[t])


def _places(k: int) -> int:
    return k + 4 + k // 8


def shortlists(weight: Tensor, k: int) -> list[str]:
    """The numbers in which `top` can shortlist here. With float32 it needs no shortlist."""
    if not (weight.is_cpu and k and 2 * _places(k) <= _LANES <= len(weight) // 2):
        return ["float32"]
    return ["float32", *["bfloat16"] * matmul.has_rough(), *["int8"] * integer_product.is_available()]


def top(x: Tensor, weight: Tensor, bias: Tensor, k: int, shortlist: str = "float32") -> tuple[Tensor, Tensor]:
    """The values and indices of the k largest of x weight^T + bias.

    bfloat16 or 8-bit integers may draw up a `shortlist`, from which float32 chooses. The result is `top_plain`'s
    unless the entries within their rounding of the k-th outnumber the shortlist's spare places.
    """
    if shortlist == "float32":
        return top_plain(x, weight, bias, k)
    if shortlist == "bfloat16":
        rough: Iterator[Tensor] = map(_as_ranks, matmul.in_rough_pieces(x, weight, bias))
    else:
        rough = integer_product.in_pieces(x, weight, bias)
    indices = torch.cat([top_indices(pre, _places(k)) for pre in rough])
    values = sample(indices, x, weight) + bias[indices]
    spread(_move_largest_first, len(x), values, indices, k)
    return values[:, :k].contiguous(), indices[:, :k].contiguous()


def top_plain(x: Tensor, weight: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = [], []
    for pre in matmul.in_pieces(x, weight, bias):
        indices.append(top_indices(pre, k))
        values.append(pre.gather(1, indices[-1]).float())
    return torch.cat(values), torch.cat(indices)


def _as_ranks(pre: Tensor) -> Tensor:
    """Overwrites bfloat16 values with integers in the same order, which is quicker than a float32 copy."""
    bits = pre.view(torch.int16)
    spread(_reverse_negatives, len(bits), bits)
    return bits


@kernel
def _reverse_negatives(start: int, stop: int, bits: np.ndarray) -> None:
    for t in range(start, stop):
        row = bits[t]
        for j in range(len(row)):
            row[j] ^= (row[j] >> 15) & 0x7FFF


@kernel
def _move_largest_first(start: int, stop: int, values: np.ndarray, indices: np.ndarray, k: int) -> None:
    for t in range(start, stop):
        for last in range(values.shape[1] - 1, k - 1, -1):
            least = values[t, : last + 1].argmin()
            values[t, least], indices[t, least] = values[t, last], indices[t, last]


class TopK(torch.autograd.Function):
    """`top`, with gradients for the weight and the bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, k: int, shortlist: str) -> tuple[Tensor, Tensor]:
        values, indices = top(x, weight, bias, k, shortlist)
        ctx.save_for_backward(x, indices)
        ctx.n = len(weight)
        ctx.mark_non_differentiable(indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[None, Tensor, Tensor, None, None]:
        x, indices = ctx.saved_tensors
        bias = grad.new_zeros(ctx.n).index_add_(0, indices.flatten(), grad.flatten())
        return None, combine_transposed(indices, grad, x, ctx.n), bias, None, None


class Decode(torch.autograd.Function):
    """(indices, values, weight) -> Z @ weight."""

    @staticmethod
    def forward(ctx: Any, indices: Tensor, values: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(indices, values, weight)
        return combine(indices, values.detach(), weight.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        indices, values, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            None,
            sample(indices, grad, weight),
            combine_transposed(indices, values.detach(), grad, len(weight)),
        )
