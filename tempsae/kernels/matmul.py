"""The dense product that the language model and the encoder spend their time in.

PyTorch gives float32 products to MKL. On AMD processors with AVX-512 its other library, oneDNN, is twice as fast.
The choice follows from the processor and never from a timing, so that a resumed run rounds as before.
"""

import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from tempsae import devices

_LARGE = 1 << 24  # multiplications, from which a product repays compiling code for its shape
_WIDE = 512  # inputs, from which bfloat16 saves more than its conversions cost
_CELLS, _CACHED_CELLS = 8 << 20, 1 << 20  # of output at a time
_kept = threading.local()


def _onednn_is_faster() -> bool:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    processors = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and processors.exists() and "AuthenticAMD" in processors.read_text()


ONEDNN = _onednn_is_faster()
if ONEDNN:  # batches vary in length, and code kept for each shape fragments the heap; a model needs about 5 at once
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, which is its plain twin."""
    suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() * len(weight) >= _LARGE
    if ONEDNN and suits and not torch.is_grad_enabled():
        return _by_onednn(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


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


def has_rough(weight: Tensor) -> bool:
    """Whether `in_rough_pieces` can run, and is about twice as fast as `in_pieces`."""
    suits = weight.is_cpu and weight.dtype == torch.float32 and weight.shape[-1] >= _WIDE
    return ONEDNN and suits and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def in_rough_pieces(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    """`in_pieces` in bfloat16."""
    weight, bias = weight.bfloat16(), bias.bfloat16()
    for piece in x.split(max(128, 2 * _CACHED_CELLS // len(weight))):
        yield _by_onednn(piece.bfloat16(), weight, bias)


def use_in(network: nn.Module) -> None:
    """Have the network's plain linear layers call `linear`."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
