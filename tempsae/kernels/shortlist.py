"""Choosing the numbers in which `topk.top` draws up its shortlist.

Whether bfloat16 or 8-bit integers beat float32 depends on the processor, the threads and the shape, and no list of
processors stays right. So they are timed. A run keeps its choice, since each rounds in its own way.
"""

import time

import torch
from torch import Tensor

from tempsae.kernels import topk

_LEAST_CELLS = 1 << 19  # of the weight, up to which the conversions cost what they save
_MOST_ROWS = 2048
_ROUNDS = 4
_MARGIN = 0.9  # of float32's time, so that a near tie always goes to float32


@torch.no_grad()
def fastest(like: Tensor, k: int, rows: int) -> str:
    """The quickest of `topk.shortlists`, for a weight `like` this one and batches of `rows`."""
    if len(choices := topk.shortlists(like, k)) == 1 or like.numel() <= _LEAST_CELLS:
        return "float32"
    (n, width), generator = like.shape, torch.Generator().manual_seed(0)
    x, weight = (torch.randn(count, width, generator=generator) for count in (min(rows, _MOST_ROWS), n))
    seconds: dict[str, list[float]] = {choice: [] for choice in choices}
    # One thread's own time is not swayed by other programs. With several, waiting for each other is part of the cost.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    for _ in range(_ROUNDS):  # in turn, since a shared machine's speed drifts
        for choice in choices:
            started = clock()
            topk.top(x, weight, torch.zeros(n), k, choice)
            seconds[choice].append(clock() - started)
    return min(choices, key=lambda choice: min(seconds[choice]) * (_MARGIN if choice == "float32" else 1))
