"""Time, the device's busy share and peak memory, over one stretch of work."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Self

import torch

from benchmarks.gpu.records import Speed

_INTERVAL = 0.05  # seconds between samples


class Meter:
    """Measures its `with` block, or the part of it from the last `restart` to the first `stop`."""

    def __init__(self, device: str) -> None:
        self._gpu = torch.device(device) if device != "cpu" and torch.cuda.is_available() else None
        self._utilisation = self._gpu and utilisation(f"GPU-{torch.cuda.get_device_properties(self._gpu).uuid}")
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        if self._gpu:
            torch.cuda.empty_cache()
        self.restart()
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._sampler.join()

    def restart(self) -> None:
        self._started = self._clocks()
        self._resident = [_resident()]
        self._shares: list[float] = []
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self._gpu)

    def stop(self) -> None:
        if not self._stopped.is_set():
            self._stopped.set()
            self._ended = self._clocks()
            self._resident.append(_resident())
            self._device_bytes = torch.cuda.max_memory_allocated(self._gpu) if self._gpu else None

    def speed(self, tokens: int) -> Speed:
        seconds, working = (end - start for start, end in zip(self._started, self._ended, strict=True))
        on_gpu = fmean(self._shares) if self._shares else None
        busy = on_gpu if self._gpu else working / seconds / torch.get_num_threads()
        return Speed(tokens, seconds, busy, self._device_bytes, max(self._resident))

    def _clocks(self) -> tuple[float, float]:
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
        return time.perf_counter(), time.process_time()

    def _sample(self) -> None:
        while not self._stopped.wait(_INTERVAL):
            self._resident.append(_resident())
            if self._utilisation and (share := self._utilisation()) is not None:
                self._shares.append(share)


def utilisation(uuid: str, library: str = "libnvidia-ml.so.1") -> Callable[[], float | None] | None:
    """A reader of the driver's own figure: the share of its last period in which any kernel ran.

    Unlike a profiler, it does not slow the work. It is not there for a MIG slice.
    """
    try:
        nvml = ctypes.CDLL(library)
    except OSError:
        return None
    handle, percents = ctypes.c_void_p(), (ctypes.c_uint * 2)()  # of kernels, and of memory
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
        return None
    return lambda: None if nvml.nvmlDeviceGetUtilizationRates(handle, percents) else percents[0] / 100


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
