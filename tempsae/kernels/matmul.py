"""The dense product that the language model, the encoder and the square solver spend their time in.

PyTorch gives float32 products to MKL. On AMD processors with AVX-512 its other library, oneDNN, is twice as fast.
The choice follows from the processor and never from a timing, so that a resumed run rounds as before.
"""

import threading
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tempsae.base import devices
from tempsae.kernels.process import amd_with_avx512

_LARGE = 1 << 24  # multiplications, from which a product repays compiling code for its shape
_CELLS, _CACHED_CELLS = 8 << 20, 1 << 20  # of output at a time
_kept = threading.local()

ONEDNN = amd_with_avx512() and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, which is its plain twin."""
    suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() * len(weight) >= _LARGE
    if ONEDNN and suits and not torch.is_grad_enabled():
        return _by_onednn(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


@torch.no_grad()
def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without gradients."""
    return linear(left, right.T)


def chunk_rows(width: int) -> int:
    """How many rows to handle at once: few enough to stay in cache, or enough for a large product."""
    return max(2**19 // width, min(16 * width, 2**23 // width), 1024)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias if bias is None else bias.contiguous(), "none", [], "")


def in_pieces(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    """The same for [N, d], some rows at a time and with no gradient. A piece lasts only until the next is asked for."""
    n = len(weight)
    if not x.is_cpu:
        with devices.autocast(x.device):
            whole = linear(x, weight, bias)
        yield whole
    elif ONEDNN:
        yield from (linear(piece, weight, bias) for piece in x.split(max(128, _CACHED_CELLS // n)))
    else:  # MKL wants large pieces. They share one buffer, since fresh pages are slow to touch.
        if len(getattr(_kept, "buffer", ())) < max(n, _CELLS):
            _kept.buffer = torch.empty(max(n, _CELLS))
        for piece in x.split(max(1, _CELLS // n)):
            yield torch.addmm(bias, piece, weight.T, out=_kept.buffer[: len(piece) * n].view(len(piece), n))


def has_rough() -> bool:
    """Whether `in_rough_pieces` can run."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def in_rough_pieces(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    """`in_pieces` in bfloat16."""
    weight, bias = weight.bfloat16(), bias.bfloat16()
    for piece in x.split(max(128, 2 * _CACHED_CELLS // len(weight))):
        yield _by_onednn(piece.bfloat16(), weight, bias)
