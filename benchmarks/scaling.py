"""Time and memory at ten times the tokens, on a small model so that the data and not the weights show."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import Row, apart, clock
from benchmarks.reading import call

MODEL = "pythia-14m"
MEMORY_AIM = 1.2


def measure(data: list[str], tokens: int, scratch: Path, device: torch.device) -> Iterator[Row]:
    counts = (tokens, 10 * tokens)
    stores, runs = ({count: scratch / f"{kind}-{count}" for count in counts} for kind in ("store", "run"))
    sizes: dict[str, list[dict[str, Any]]] = {
        "extract": [{"model": MODEL, "data": data, "tokens": n, "out": stores[n]} for n in counts],
        "train": [{"store": stores[n], "tokens": n, "batch_size": 1024, "out": runs[n]} for n in counts],
        "probe": [{"run": runs[tokens], "store": stores[10 * tokens], "prompts": n // 128} for n in counts],
    }
    for command, both in sizes.items():
        (short, small), (long, large) = (apart(_timed, command, one | {"device": str(device)}) for one in both)
        verdict = "met" if large <= MEMORY_AIM * small else "MISSED"
        remark = f"{long / short:.1f} times the time, {large / small:.2f} times the memory ({MEMORY_AIM} {verdict})"
        yield Row(
            f"{command}, {10 * tokens:,} tokens",
            10 * tokens / long,
            "a tenth of them",
            tokens / short,
            10 / 11,
            large,
            remark,
        )


def _timed(command: str, options: dict[str, Any]) -> float:
    warnings.simplefilter("ignore")
    started = clock()
    call(command, options)
    return clock() - started
