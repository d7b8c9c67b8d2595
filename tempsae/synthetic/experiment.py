"""Choosing the synthetic experiment, and keeping it if asked."""

import tempfile
from pathlib import Path

import torch

from tempsae.artifacts import files, folders
from tempsae.base import devices, progress
from tempsae.settings.synth import SynthSettings
from tempsae.synthetic import square_experiment
from tempsae.synthetic.recovery import SCORES, Figures, Recovery
from tempsae.synthetic.worlds import World


def scores(settings: SynthSettings) -> Figures:
    device = devices.choose(settings.device)
    world = square_experiment.planted(settings).to(device) if settings.world == "square" else None
    if settings.out:
        return _saved(world, settings, device, Path(settings.out))
    return _solve(world, settings, device, None).figures


def _solve(world: World | None, settings: SynthSettings, device: torch.device, out: Path | None) -> Recovery:
    if world:
        return square_experiment.solve(world, settings, out, settings.essential())
    from tempsae.synthetic import sparse_experiment

    with tempfile.TemporaryDirectory() as scratch:
        return sparse_experiment.solve(settings, device, out or Path(scratch), settings.essential())


def _saved(world: World | None, settings: SynthSettings, device: torch.device, out: Path) -> Figures:
    """The scores of the run in `out`, which is made first unless it is already finished."""
    with folders.claimed(out, folders.RUN, settings.essential(), settings.overwrite):
        if (out / SCORES).exists():
            progress.note(f"{out} is already finished, so these are its saved scores.")
        else:
            solver = f"--solver {settings.solver}" if world else "The TopK trainer"
            _solve(world, settings, device, out).save(out, solver)
        return files.read_record(files.inside(out, SCORES), Figures)
