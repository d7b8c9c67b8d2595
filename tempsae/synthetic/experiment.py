"""`synth`: plant a system, solve it from its observations alone, and score the answer on fresh samples."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tempsae import progress
from tempsae.activations.batch import Batch
from tempsae.artifacts import files, folders, room
from tempsae.errors import InputError
from tempsae.fit.square import solver
from tempsae.fit.square.products import one_torch_thread
from tempsae.fit.square.solver import SquareFit
from tempsae.results import SynthResult
from tempsae.settings.synth import SynthSettings
from tempsae.synthetic import adam, scores
from tempsae.synthetic.worlds import World, plant

MIN_MCC = 0.99
_FRESH_SAMPLES = 2**15
_SAVED_SAMPLES = 2**12
_CACHE_BYTES = 2.2e9
# The streams of random numbers under one seed. The world itself takes 0.
_TRAINING, _FRESH = 1, 2
_SCORES = ("mcc", "mcc_without_m", "b_f1", "m_f1", "b_error", "m_error", "samples", "seconds")


@dataclass(frozen=True)
class _Outcome:
    fit: SquareFit
    match: scores.Match
    fresh: Tensor  # [sequences, positions, d] observations that the solver never saw
    result: SynthResult


def synth(settings: SynthSettings) -> SynthResult:
    if settings.world == "sparse":
        from tempsae.synthetic.sparse import sparse_experiment

        return sparse_experiment(settings)
    d, lags = settings.dim, settings.lags
    kept = solver.samples_needed(d, lags) if settings.solver == "ica" else 0
    sampling = 64 * d * (settings.length or 0)
    room.need_memory(solver.memory_needed(d, d, lags, kept) + sampling, "Lower --dim, --lags or --length.")
    world = plant(settings)
    result = _saved(world, settings, Path(settings.out)) if settings.out else _run(world, settings).result
    least = MIN_MCC if settings.min_mcc is None and settings.solver == "ica" else settings.min_mcc
    return replace(result, min_mcc=least, passed=least is None or result.mcc >= least)


def default_samples(dim: int) -> int:
    """Small systems are cheap, and have few entries to tell M by. ICA needs about dim^2 samples."""
    return max(dim**2, 4_000_000 if dim <= 16 else 1_000_000 if dim <= 128 else 500_000)


@one_torch_thread()
def _run(world: World, settings: SynthSettings) -> _Outcome:
    started = time.perf_counter()
    fit, samples = _by_ica(world, settings) if settings.solver == "ica" else _by_adam(world, settings)
    z = torch.cat(list(world.states(_FRESH_SAMPLES, (settings.seed, _FRESH))))
    fresh = world.observe(z)
    # The starting states are not the system's work, so they are not scored.
    truth, x = (array[:, settings.lags :].flatten(0, 1) for array in (z, fresh - fit.mean))
    match = scores.match(truth, x @ fit.unmixing.T)
    b, m = match.relation(fit.lagged), match.relation(fit.instantaneous)
    result = SynthResult(
        path=None,
        mcc=match.mcc,
        mcc_without_m=scores.match(truth, x @ fit.unmixing_without_m.T).mcc,
        b_f1=scores.f1(world.lagged, b),
        m_f1=scores.f1(world.instantaneous, m),
        b_error=scores.largest_error(world.lagged, b),
        m_error=scores.largest_error(world.instantaneous, m),
        samples=samples,
        seconds=time.perf_counter() - started,
        min_mcc=None,
        passed=True,
    )
    return _Outcome(fit, match, fresh, result)


def _by_ica(world: World, settings: SynthSettings) -> tuple[SquareFit, int]:
    sequences = math.ceil((settings.samples or default_samples(settings.dim)) / world.steps)
    samples = sequences * world.steps
    if samples < (needed := solver.samples_needed(settings.dim, settings.lags)):
        raise InputError(
            f"--dim {settings.dim} needs at least {needed:,} samples, not {samples:,}. Raise --samples."
        )

    def drawn() -> Iterator[Batch]:
        return (Batch.of_array(world.observe(z)) for z in world.states(samples, (settings.seed, _TRAINING)))

    # The solver reads the samples twice. Where they are too many to keep, they are drawn again.
    kept: list[Batch] = []
    if sequences * world.length * (4 * settings.dim + 25) <= min(_CACHE_BYTES, room.memory() / 4):
        for batch in drawn():
            kept.append(batch)
            progress.step("Sampling", sum(map(len, kept)) // world.length, sequences)
    fit = solver.solve(
        lambda: kept or drawn(),
        tau=settings.lags,
        latents=settings.dim,
        seed=settings.seed,
        device=torch.device("cpu"),
    )
    return fit, samples


def _by_adam(world: World, settings: SynthSettings) -> tuple[SquareFit, int]:
    samples = settings.steps * math.ceil(adam.BATCH / world.steps) * world.steps
    states = world.states(samples, (settings.seed, _TRAINING), adam.BATCH)
    return adam.train(map(world.observe, states), settings), samples


def _saved(world: World, settings: SynthSettings, out: Path) -> SynthResult:
    """The scores of the run in `out`, which is made first unless it is already finished."""
    from tempsae.fit.from_square import save_square_run
    from tempsae.synthetic.picture import draw

    essential = settings.essential()
    with folders.locked(out):
        manifest = folders.existing(out, folders.RUN, essential, settings.overwrite)
        if manifest and manifest.get("finished"):
            progress.note(f"{out} is already finished, so these are its saved scores.")
            saved = files.read_json(files.inside(out, "synth.json"))
            return SynthResult(out, **{name: saved[name] for name in _SCORES}, min_mcc=None, passed=True)
        folders.sweep_partials(out)
        folders.write_manifest(out, folders.RUN, {"settings": essential, "finished": False})
        outcome = _run(world, settings)
        fit, match, result = outcome.fit, outcome.match, outcome.result
        b, m = match.relation(fit.lagged), match.relation(fit.instantaneous)
        truth = {"A": world.mixing, "offset": world.offset, "B": world.lagged, "M": world.instantaneous}
        a = fit.mixing[:, match.index] * match.scale
        estimate = {"A": a, "B": b, "M": m, "feature": match.index, "scale": match.scale}
        for name, arrays in (("truth", truth), ("estimate", estimate)):
            files.write_arrays(out / f"{name}.safetensors", {key: x.numpy() for key, x in arrays.items()})
        figures = {name: getattr(result, name) for name in _SCORES}
        files.write_json(out / "synth.json", figures | {"doubts": fit.doubts})
        title = (
            f"--solver {settings.solver}, {result.samples:,} samples: MCC {result.mcc:.4f} "
            f"({result.mcc_without_m:.3f} with M = 0), F1 of M {result.m_f1:.3f}, F1 of B {result.b_f1:.3f}"
        )
        files.write_bytes(out / "synth.png", draw(title, world.lagged, world.instantaneous, b, m))
        held_out = Batch.of_array(outcome.fresh[: math.ceil(_SAVED_SAMPLES / world.steps)])
        save_square_run(out, fit, held_out, essential)
    return replace(result, path=out)
