"""A rough x weight^T + bias from 8-bit integers, which x86 processors multiply up to twice as fast as floats.

Each column of x is scaled to 7 bits, and that scale moves into the weights, each of whose rows is then scaled to 8.
With more bits the sums would saturate on AVX2. The result is off by about 2% of its spread, which is enough for a
shortlist. Its plain twin is `matmul.in_pieces`.
"""

import platform
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tempsae.kernels.threads import kernel, spread

_ROWS = 1024  # at a time. With fewer, a second thread can make it slower than one
_MULTIPLE = 32  # of rows, since oneDNN compiles code for each shape
_ZERO = 64  # x is unsigned


def is_available() -> bool:
    on_x86 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_x86 and hasattr(torch.ops.onednn, "qlinear_pointwise")


def in_pieces(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    """For [N, d], some rows at a time and with no gradient."""
    x, weight = x.detach().contiguous(), weight.detach()
    step = torch.maximum(x.amax(0), -x.amin(0)).clamp(min=1e-20) / (_ZERO - 1)
    rounded = torch.zeros(-(-len(x) // _MULTIPLE) * _MULTIPLE, x.shape[1], dtype=torch.uint8)
    spread(_round_inputs, len(x), x, 1 / step, rounded)
    weights, scales, offsets = (
        torch.empty(weight.shape, dtype=torch.int8),
        torch.empty(len(weight)),
        bias.detach().clone(),
    )
    spread(_round_weights, len(weight), weight, step, weights, scales, offsets)
    packed = torch.ops.onednn.qlinear_prepack(weights, [_ROWS, x.shape[1]])
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    for first in range(0, len(x), _ROWS):
        piece = rounded[first : first + _ROWS]
        inputs = (piece, 1.0, 0, packed, scales, zeros, offsets)
        yield torch.ops.onednn.qlinear_pointwise(*inputs, 1.0, 0, torch.float32, "none", [], "")[: len(x) - first]


@kernel
def _round_inputs(start: int, stop: int, x: np.ndarray, factor: np.ndarray, out: np.ndarray) -> None:
    for t in range(start, stop):
        row, rounded = x[t], out[t]
        for c in range(len(row)):
            rounded[c] = np.int32(row[c] * factor[c] + np.float32(_ZERO + 0.5))


@kernel
def _round_weights(
    start: int, stop: int, weight: np.ndarray, step: np.ndarray, out: np.ndarray, scales: np.ndarray, bias: np.ndarray
) -> None:
    """Also takes from `bias` what the inputs' zero adds to each product."""
    scaled = np.empty(len(step), np.float32)
    bits = scaled.view(np.int32)  # the sizes of floats are in the order of their bits, whose maximum vectorises
    for j in range(start, stop):
        row, rounded, most = weight[j], out[j], np.int32(0)
        for c in range(len(row)):
            scaled[c] = row[c] * step[c]
        for c in range(len(row)):
            most = max(most, np.int32(bits[c] & 0x7FFFFFFF))
        scales[j] = (np.int32(most).view(np.float32) + 1e-30) / 127
        factor, total = np.float32(1 / scales[j]), np.int32(0)
        for c in range(len(row)):
            value = np.int32(np.rint(scaled[c] * factor))
            rounded[c], total = value, np.int32(total + value)
        bias[j] -= _ZERO * total * scales[j]
