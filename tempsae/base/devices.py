"""Where tensors live, and how a forward pass runs best there."""

import gc
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tempsae.base.errors import InputError

CPU = torch.device("cpu")


def choose(name: str | None) -> torch.device:
    """The device that --device names. Under torchrun, plain `cuda` is this process's own GPU.

    For `mps` it is the CPU: only the language model runs on Apple's GPU, which has no float64.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"--device must be cpu, cuda, cuda:N or mps, not {name!r}.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps needs a Mac with Apple's GPU, and PyTorch sees none. Use --device cpu.")
    if name in ("cpu", "mps"):
        return CPU
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"--device {name} needs GPU {index}, and PyTorch sees {torch.cuda.device_count()}. Use --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def for_language_model(name: str | None) -> torch.device:
    device = choose(name)
    return torch.device("mps") if name == "mps" else device


def for_results(device: torch.device) -> torch.device:
    """Of a language model that runs on this device. Their sums need float64, which Apple's GPU lacks."""
    return CPU if device.type == "mps" else device


def suitable_dtype(device: torch.device) -> str:
    """What --dtype auto tries first. bfloat16 halves its memory, and only a GPU is sure to be no slower in it."""
    return "bfloat16" if "bfloat16" in fast_precisions(device) else "float32"


@cache
def fast_precisions(device: torch.device) -> tuple[str, ...]:
    """Those in which this device has tensor cores for products, the fastest first."""
    if device.type != "cuda":
        return ()
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16", "tf32"
    return ("float16",) if torch.cuda.get_device_capability(device) >= (7, 0) else ()


@contextmanager
def products_in(precision: str, device: torch.device) -> Iterator[None]:
    """Within it, products of float32 matrices round their factors to this precision."""
    before, lowered = torch.get_float32_matmul_precision(), precision not in ("float32", "tf32")
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        with torch.autocast(device.type, getattr(torch, precision) if lowered else None, enabled=lowered):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def memory(device: torch.device) -> int | None:
    """What is free of a GPU's memory, with what PyTorch holds there unused. None for the CPU."""
    if device.type != "cuda":
        return None
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def collect() -> None:
    """Free what only reference cycles hold, as they do a traced model, and hand a GPU's memory back."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@cache
def working_bytes(device: torch.device) -> int:
    """What a GPU may spend on one piece of work, since it needs much to each launch. For the CPU, 0."""
    return (memory(device) or 0) // 16


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """From the CPU to a GPU it goes through pinned memory, so the host does not wait."""
    if tensor.is_cpu and device.type not in ("cpu", "mps"):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Empty host memory, from any thread, that can travel to or from the device with no further copy."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=CPU)
    with torch.cuda.device(device):  # or pinning would open a context on the first GPU
        return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=True)


def fetch_later(tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, np.ndarray]]:
    """Start to copy these tensors, as they are now, to the host. Call the result, in any thread, to wait for them."""
    copies = {name: buffer(one.shape, one.dtype, one.device).copy_(one.detach(), True) for name, one in tensors.items()}
    gpus = {one.device for one in tensors.values() if one.is_cuda}
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def arrived() -> dict[str, np.ndarray]:
        for event in events:
            event.synchronize()
        return {name: copy.numpy() for name, copy in copies.items()}

    return arrived


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, a GPU's dense products run in bfloat16. An older one keeps float32: gradients underflow float16."""
    lacks_it = device.type == "cpu" or (device.type == "cuda" and "bfloat16" not in fast_precisions(device))
    return nullcontext() if lacks_it else torch.autocast(device.type, torch.bfloat16)


def batch_tokens(device: torch.device) -> int:
    """For a forward pass. On a CPU larger batches are no faster, and their buffers fragment the heap."""
    return 1024 if device.type == "cpu" else 8192
