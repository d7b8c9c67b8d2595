"""Timing and peak memory, and the table that they go into."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch

import tempsae


class Measured(NamedTuple):
    value: Any
    peak_bytes: int  # the process's own memory, without mapped files, plus PyTorch's on a GPU


@dataclass(frozen=True)
class Row:
    what: str
    rate: float  # tokens a second
    against: str
    their_rate: float
    aim: float | None = None  # the least ratio that we hold ourselves to
    peak_bytes: int | None = None
    remark: str = ""


def verdict(aim: float, met: bool) -> str:
    return f"{aim:.3g} {'met' if met else 'MISSED'}"


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def rate(work: Callable[[], Any], amount: float, seconds: float = 2.0) -> float:
    """`amount` a second, over repeated calls after one to warm up."""
    work()
    started, calls = clock(), 0
    while clock() - started < seconds:
        work()
        calls += 1
    return calls * amount / (clock() - started)


def apart(function: Callable[..., Any], *arguments: Any) -> Measured:
    """Call it in a fresh process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, function, arguments).result()


def _watched(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Measured:
    tempsae.tune()
    process, peak, done = psutil.Process(), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))

    threading.Thread(target=watch, daemon=True).start()
    value = function(*arguments)
    done.set()
    return Measured(value, peak + (torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0))
