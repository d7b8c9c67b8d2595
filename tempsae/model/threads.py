"""Compiling the CPU kernels, and running them on as many threads as PyTorch uses.

A kernel takes a range of work as its first two arguments and writes only to that range's outputs, so its
result does not depend on the number of threads.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    # Sums may be reordered so that they vectorise, but infs and NaNs keep their meaning.
    options = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nowhere to keep compiled code, as in a read-only container
        return numba.njit(**options)(function)


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def spread(function: Callable[..., None], count: int, *arguments: Any, pieces: int = 4) -> None:
    """Call `function(start, stop, *arguments)` over range(count), in `pieces` parts for each thread."""
    plain = [a.detach().numpy() if isinstance(a, torch.Tensor) else a for a in arguments]
    threads = torch.get_num_threads()
    if threads == 1:
        function(0, count, *plain)
        return
    bounds = np.linspace(0, count, min(count, threads * pieces) + 1).astype(int).tolist()
    pool = _pool(os.getpid(), threads)
    for call in [pool.submit(function, start, stop, *plain) for start, stop in pairwise(bounds)]:
        call.result()
