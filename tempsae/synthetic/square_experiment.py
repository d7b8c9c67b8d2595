"""`synth` in a square world: solve it from its observations alone, and score the answer on fresh samples."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tempsae.artifacts import capacity
from tempsae.base import devices, progress
from tempsae.base.errors import InputError
from tempsae.fit.square import solver
from tempsae.fit.square.solver import SquareFit
from tempsae.sequences.batch import Batch
from tempsae.settings.synth import SynthSettings
from tempsae.synthetic import adam, scores
from tempsae.synthetic.recovery import Figures, Recovery
from tempsae.synthetic.worlds import World, plant

_FRESH_SAMPLES = 2**15
_SAVED_SAMPLES = 2**12
_CACHE_BYTES = 2.2e9
# The streams of random numbers under one seed. The world itself takes 0.
_TRAINING, _FRESH = 1, 2


def planted(settings: SynthSettings) -> World:
    """The world, or a refusal if it is unstable or too large."""
    d, lags = settings.dim, settings.lags
    kept = solver.samples_needed(d, lags) if settings.solver == "ica" else 0
    sampling = 64 * d * (settings.length or 0)
    capacity.need_memory(solver.memory_needed(d, d, lags, kept) + sampling, "Lower --dim, --lags or --length.")
    return plant(settings)


def default_samples(dim: int) -> int:
    """Small systems are cheap, and have few entries to tell M by. ICA needs about dim^2 samples."""
    return max(dim**2, 4_000_000 if dim <= 16 else 1_000_000 if dim <= 128 else 500_000)


def solve(world: World, settings: SynthSettings, folder: Path | None, identity: dict[str, Any]) -> Recovery:
    """On the world's device. Also saves the answer as a run, if given a folder."""
    started = time.perf_counter()
    solved, samples = _by_ica(world, settings) if settings.solver == "ica" else _by_adam(world, settings)
    fit = solved.to(world.device)
    z = torch.cat(list(world.states(_FRESH_SAMPLES, (settings.seed, _FRESH))))
    fresh = world.observe(z)
    # The starting states are not the system's work, so they are not scored.
    truth, x = (array[:, settings.lags :].flatten(0, 1) for array in (z, fresh - fit.mean))
    match = scores.match(truth, x @ fit.unmixing.T)
    b, m = match.relation(fit.lagged), match.relation(fit.instantaneous)
    figures = Figures(
        mcc=match.mcc,
        mcc_without_m=scores.match(truth, x @ fit.unmixing_without_m.T).mcc,
        b_f1=scores.f1(world.lagged, b),
        m_f1=scores.f1(world.instantaneous, m),
        b_error=scores.largest_error(world.lagged, b),
        m_error=scores.largest_error(world.instantaneous, m),
        samples=samples,
        seconds=time.perf_counter() - started,
    )
    if folder:
        from tempsae.fit.square.as_model import save_square_run

        save_square_run(
            folder, solved, Batch.of_array(fresh[: math.ceil(_SAVED_SAMPLES / world.steps)].cpu()), identity
        )
    known = {"A": world.mixing, "offset": world.offset, "B": world.lagged, "M": world.instantaneous}
    return Recovery(figures, known, match.estimate(fit.mixing, b, m), fit.doubts)


def _by_ica(world: World, settings: SynthSettings) -> tuple[SquareFit, int]:
    sequences = math.ceil((settings.samples or default_samples(settings.dim)) / world.steps)
    samples = sequences * world.steps
    if samples < (needed := solver.samples_needed(settings.dim, settings.lags)):
        raise InputError(f"--dim {settings.dim} needs at least {needed:,} samples, not {samples:,}. Raise --samples.")

    def drawn() -> Iterator[Batch]:
        for z in world.states(samples, (settings.seed, _TRAINING)):
            yield Batch.of_array(world.observe(z)).to(world.device)

    # The solver reads the samples twice. Where they are too many to keep, they are drawn again.
    kept: list[Batch] = []
    memory = devices.memory(world.device) or capacity.memory()
    if sequences * world.length * (4 * settings.dim + 25) <= min(_CACHE_BYTES, memory / 4):
        for batch in drawn():
            kept.append(batch)
            progress.step("Sampling", sum(map(len, kept)) // world.length, sequences)
    fit = solver.solve(
        lambda: kept or drawn(),
        tau=settings.lags,
        latents=settings.dim,
        seed=settings.seed,
        device=world.device,
    )
    return fit, samples


def _by_adam(world: World, settings: SynthSettings) -> tuple[SquareFit, int]:
    samples = settings.steps * math.ceil(adam.BATCH / world.steps) * world.steps
    states = world.states(samples, (settings.seed, _TRAINING), adam.BATCH)
    return adam.train(map(world.observe, states), settings, world.device), samples
