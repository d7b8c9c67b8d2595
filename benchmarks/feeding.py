"""Whether the host could keep a fast device busy: feeding stage 1, and writing behind `extract`."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import tempsae
from benchmarks.findings import Row
from benchmarks.measuring import apart, clock
from tempsae.artifacts import files
from tempsae.base import devices
from tempsae.base.ranks import ALONE
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.loop import run_stage1
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.trainer import Trainer
from tempsae.model.objective import LossTerms
from tempsae.sequences.batch import Batch
from tempsae.settings.training import TrainSettings
from tempsae.store.from_text import SHARD_TOKENS
from tempsae.store.reader import Store
from tempsae.store.split import split

META = torch.device("meta")  # takes every call, checks its shapes, and computes nothing
BATCH = 8192
ENOUGH = 2_000_000  # tokens a second, for an H100 by our estimate
SHARDS, SLOW = 8, 0.8  # that are extracted, and the time that a slow disk takes for one, against its forward passes


def measure(store: Path, data: list[str], tokens: int, scratch: Path, device: torch.device) -> Iterator[Row]:
    (fed, read), peak = apart(_feed, store, tokens, scratch)
    yield Row("feeding stage 1", fed, "a plain read of the shards", read, min(0.8, ENOUGH / read), peak)
    quick, slow = apart(_extract, data, scratch, device).value
    remark = f"{1 / (1 + SLOW):.2f} if writes did not overlap"
    yield Row("extract to a slow disk", slow, "to this one", quick, 0.8, remark=remark)


class _Idle(Trainer):
    """The device's work is left out. The host still reads the samples for recycling, logs, and writes checkpoints."""

    def __init__(self, plan: Plan, width: int, loader: Loader) -> None:
        super().__init__(plan, width, loader, META, ALONE)
        self.step = 1  # past the start, which reads values
        self._saved = {name: torch.zeros_like(one, device="cpu") for name, one in super().state().items()}

    def state(self) -> dict[str, Tensor]:
        return self._saved

    def _renew(self, batches: Iterator[Batch], generator: torch.Generator, recycles: bool, last: bool) -> None:
        deque(batches, 0)

    def take_step(self, batch: Batch) -> LossTerms:
        self.step += 1
        return LossTerms(*torch.zeros(len(LossTerms._fields)))


def _fetch_later(tensors: dict[str, Tensor], fetch: Any = devices.fetch_later) -> Any:
    return fetch({name: torch.zeros_like(one, device="cpu") if one.is_meta else one for name, one in tensors.items()})


def _feed(path: Path, tokens: int, scratch: Path) -> tuple[float, float]:
    """Tokens a second of stage 1's loop, with its log and checkpoints, and of a plain read just before it."""
    store, room = Store(path), memoryview(bytearray(BATCH * 2048))
    store.check()

    def train(tokens: int, folder: Path) -> float:
        folder.mkdir()
        plan = Plan.decided(
            TrainSettings(path, tokens=tokens, batch_size=BATCH), 4 * store.width, store.width, store.tokens
        )
        trainer = _Idle(plan, store.width, Loader(store, split(store).training, plan, META, ALONE))
        return run_stage1(trainer, store, folder, ALONE, TrainSettings.checkpoint_every, None)[1] or 0.0

    as_a_gpu: dict[str, Any] = {"send": Tensor.to, "working_bytes": lambda _: 5 << 30, "autocast": nullcontext}
    with patch.multiple(devices, **as_a_gpu, fetch_later=_fetch_later):
        train(200 * BATCH, scratch / "warm")
        started, rounds = clock(), max(1, tokens // store.tokens // 4)
        for shard in sorted(path.glob("shard-*")) * rounds:
            with shard.open("rb", buffering=0) as file:
                while file.readinto(room):
                    pass
        read = rounds * store.tokens / (clock() - started)
        return train(tokens, scratch / "fed"), read


def _extract(data: list[str], scratch: Path, device: torch.device) -> tuple[float, float]:
    def rate(shards: int) -> float:
        options: dict[str, Any] = {"data": data, "out": scratch / "written", "overwrite": True, "device": str(device)}
        return tempsae.extract(model="pythia-14m", tokens=shards * SHARD_TOKENS, **options).tokens_per_second or 0.0

    def slowly(*arguments: Any, write: Any = files.write_arrays) -> Any:
        time.sleep(SLOW * SHARD_TOKENS / quick)
        return write(*arguments)

    rate(1)
    quick = rate(SHARDS)
    with patch.object(files, "write_arrays", slowly):
        return quick, rate(SHARDS)
