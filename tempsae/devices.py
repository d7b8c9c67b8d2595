"""Where tensors live, and the dense product that the language model and the encoder spend their time in."""

import os
import platform
import re

import torch
from torch import Tensor

from tempsae.errors import InputError

# PyTorch sends float32 products to MKL, which is about a third slower than oneDNN on AMD processors.
_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
# It compiles code for each shape, and two caches would keep 1,024 of them: 0.1 GB or more, as batches vary in length.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def choose(name: str | None) -> torch.device:
    """The device that --device names. Under torchrun, plain `cuda` is this process's own GPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"--device {name} needs GPU {index}, and PyTorch sees {torch.cuda.device_count()}. Use --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def memory(device: torch.device) -> int | None:
    """A GPU's memory, or None for the CPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def batch_tokens(device: torch.device) -> int:
    """For a forward pass. On a CPU larger batches are no faster, and their buffers fragment the heap."""
    return 1024 if device.type == "cpu" else 8192


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, through oneDNN for float32 on an x86 CPU when no gradient is wanted."""
    if _ONEDNN and x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
