"""Where tensors live, and how a forward pass runs best there."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from tempsae.errors import InputError

CPU = torch.device("cpu")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def choose(name: str | None) -> torch.device:
    """The device that --device names. Under torchrun, plain `cuda` is this process's own GPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu":
        return CPU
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


def working_bytes(device: torch.device) -> int:
    """What a GPU may spend on one piece of work, since it needs much to each launch. For the CPU, 0."""
    return (memory(device) or 0) // 16


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """From the CPU to a GPU it goes through pinned memory, so the host does not wait."""
    if tensor.is_cpu and device.type != "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, a GPU's dense products run in bfloat16."""
    return nullcontext() if device.type == "cpu" else torch.autocast(device.type, torch.bfloat16)


@contextmanager
def full_precision() -> Iterator[None]:
    """Within it, float32 products keep all their bits, which covariances need.

    Notebooks, other trainers and some containers switch them to TF32 or bfloat16 for the whole process.
    """
    with ExitStack() as restore:
        for switch in (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)):
            if precision := getattr(switch, "fp32_precision", None):  # from PyTorch 2.9
                restore.callback(setattr, switch, "fp32_precision", precision)
        with suppress(RuntimeError):  # raised once those switches have been used
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def batch_tokens(device: torch.device) -> int:
    """For a forward pass. On a CPU larger batches are no faster, and their buffers fragment the heap."""
    return 1024 if device.type == "cpu" else 8192


def keep_freed_memory() -> None:
    """Have glibc reuse a forward pass's buffers. Returning them after each block costs a tenth of a CPU's speed."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
