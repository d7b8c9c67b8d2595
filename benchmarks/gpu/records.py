"""What a job is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Setting:
    folder: Path  # temporary. Jobs pass their work on through it
    device: str
    scale: float = 1.0  # of the timed inputs
    tiny: bool = False  # a toy model and dictionary, in place of pythia-160m's shape and the paper's

    def scaled(self, tokens: int, least: int) -> int:
        return max(least, round(tokens * self.scale))


@dataclass(frozen=True)
class Difference:
    what: str
    found: float
    tolerance: float

    @classmethod
    def relative(cls, what: str, device: Any, cpu: Any, tolerance: float) -> "Difference":
        """|device - cpu| / |cpu|, over numbers or arrays. With nothing to compare it is not finite, and so fails."""
        device, cpu = np.asarray(device, float), np.asarray(cpu, float)
        with np.errstate(all="ignore"):
            found = np.linalg.norm(device - cpu) / np.linalg.norm(cpu) if device.shape == cpu.shape else np.inf
        return cls(what, float(found), tolerance)

    @property
    def within(self) -> bool:
        return self.found <= self.tolerance  # a NaN is not


@dataclass(frozen=True)
class Speed:
    tokens: int
    seconds: float
    busy: float | None  # the share of the time that the device worked. None if it does not say
    device_bytes: int | None  # the peak of PyTorch's allocations. None on a CPU
    host_bytes: int  # the peak of the process's resident memory

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[Setting], list[Difference] | Speed | str]
    after: str | None = None  # the job whose files it needs
    needs: str | None = None  # a package that the machine may lack


@dataclass
class Outcome:
    name: str
    status: Literal["passed", "failed", "skipped"]
    remark: str = ""
    differences: list[Difference] = field(default_factory=list)
    speed: Speed | None = None


class Skip(Exception):
    """The job cannot run on this machine, for the reason given."""
