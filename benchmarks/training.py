"""Stage 1 at the paper's shape, beside the dense ceiling, the encoder's product and the peers."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import twins
from benchmarks.findings import Row, verdict
from benchmarks.measuring import apart, clock, rate
from benchmarks.peers import PEERS
from tempsae.base import devices
from tempsae.base.ranks import ALONE
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.trainer import Trainer
from tempsae.kernels import matmul, shortlist
from tempsae.sequences.batch import Batch
from tempsae.settings.training import TrainSettings
from tempsae.store.reader import Store
from tempsae.store.split import first_tokens, split

LATENTS, BATCH = 3072, 2048
DEFAULT_BATCH = 1024  # of a default run on a store of a few million tokens
DENSE_FLOP = 1.19e9  # a token, forward and backward, with dense B and M at the paper's shape
EXPLAINED_SLACK = 0.005
_FLOOR_SECONDS = 1.5  # of training between two timings of the floor


class Trained(NamedTuple):
    rate: float  # tokens a second, with the set-up and the reading of the store
    explained: float  # variance, held out
    floors: dict[str, list[float]]  # tokens a second of the encoder's product alone, by each call, during the run


def measure(store: Path, tokens: int, device: torch.device) -> Iterator[Row]:
    joint, peak = apart(_train, "tempsae", store, tokens, 0.1, device)
    flops = max(map(fmean, joint.floors.values())) * 2 * Store(store).width * LATENTS
    remark = f"{flops / 1e9:.0f} GFLOP/s"
    yield Row("stage 1, alpha 0.1", joint.rate, "the dense ceiling", flops / DENSE_FLOP, 80, peak, remark)
    alone, peak = apart(_train, "tempsae", store, tokens, 0.0, device)
    for call, rates in alone.floors.items():
        yield Row("stage 1, alpha 0", alone.rate, f"the encoder's product, by {call}", fmean(rates), 0.75, peak)
    for alpha in (0.1, 0.0):
        small, peak = apart(_train, "tempsae", store, tokens // 2, alpha, device, DEFAULT_BATCH)
        what, product = f"stage 1, alpha {alpha:g}, batch {DEFAULT_BATCH}", max(map(fmean, small.floors.values()))
        yield Row(what, small.rate, "the encoder's product", product, None if alpha else 0.75, peak)
    if device.type == "cpu":
        yield from apart(twins.measure, store, LATENTS, DEFAULT_BATCH).value
    for name in PEERS:
        peer, peak = apart(_train, name, store, tokens, 0.0, device)
        quality = verdict(-EXPLAINED_SLACK, alone.explained >= peer.explained - EXPLAINED_SLACK)
        remark = (
            f"explained variance {alone.explained:.3f} against {peer.explained:.3f} ({quality}); {peak / 1e9:.1f} GB"
        )
        yield Row("stage 1, alpha 0", alone.rate, name, peer.rate, 3, remark=remark)


class _Floor:
    """Times the encoder's product between steps, since a shared machine's speed drifts from minute to minute."""

    def __init__(self, width: int, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        x, weight, out = (
            torch.randn(shape, dtype=dtype, device=device)
            for shape in ((BATCH, width), (LATENTS, width), (BATCH, LATENTS))
        )
        self._repeats = 1 if device.type == "cpu" else 200  # a GPU's product takes less time than a wait for it
        self._calls: dict[str, Callable[[], object]] = {
            "torch.mm": lambda: [torch.mm(x, weight.T, out=out) for _ in range(self._repeats)]
        }
        if x.is_cpu and matmul.ONEDNN:
            self._calls["oneDNN"] = lambda: [len(piece) for piece in matmul.in_pieces(x, weight, out[0])]
        self.rates: dict[str, list[float]] = {name: [] for name in self._calls}
        self._due = self.seconds = 0.0

    @torch.no_grad()
    def sample(self) -> None:
        if time.perf_counter() >= self._due:
            started = clock()
            for name, call in self._calls.items():
                self.rates[name].append(rate(call, self._repeats * BATCH, seconds=0.1))
            self.seconds += clock() - started
            self._due = clock() + _FLOOR_SECONDS


def _used(batch: Batch) -> Tensor:
    """The peers take no mask. Dropping rows would make a GPU wait, so there used rows replace the masked ones."""
    if batch.mask.is_cpu:
        return batch.activations[batch.mask]
    rows = torch.arange(len(batch), device=batch.mask.device) * batch.mask
    return batch.activations[rows.cummax(0).values.maximum(batch.mask.int().argmax())]


def _train(who: str, path: Path, tokens: int, alpha: float, device: torch.device, batch: int = BATCH) -> Trained:
    devices.choose(str(device))  # so that this process's clock waits for that GPU
    store = Store(path)
    parts = split(store)

    def train(tokens: int, floor: _Floor) -> Callable[[Tensor], Tensor]:
        settings = TrainSettings(path, alpha=alpha, tokens=tokens, batch_size=batch)
        plan = Plan.decided(settings, LATENTS, store.width, store.tokens).settled()
        plan = replace(plan, lead_in=0) if alpha else plan
        loader = Loader(store, parts.training, plan, device, ALONE)
        if who != "tempsae":
            torch.manual_seed(0)
            return PEERS[who](map(_used, loader.batches(0)), plan, store.width, device)
        trainer = Trainer(plan, store.width, loader, device, ALONE)
        trainer.model.shortlist = shortlist.fastest(trainer.model.W_enc, plan.topk, batch)
        for _ in trainer.run():
            floor.sample()
        dictionary = trainer.model.dictionary()
        return lambda x: dictionary.decode(dictionary.encode(x))

    train(2 * BATCH, _Floor(store.width, device))  # imports and compiles
    floor, started = _Floor(store.width, device), clock()
    reconstruct = train(tokens, floor)
    seconds = clock() - started - floor.seconds
    held_out = store.read(first_tokens(store, parts.held_out, 8192), device)
    with torch.no_grad():
        x = held_out.activations[held_out.mask]
        explained = 1 - (x - reconstruct(x)).square().sum() / (x - x.mean(0)).square().sum()
    return Trained(tokens / seconds, float(explained), floor.rates)
