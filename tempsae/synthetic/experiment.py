"""The `synth` command: choose the experiment, keep it if asked, and judge its MCC."""

import tempfile
from pathlib import Path
from typing import Any

from tempsae import devices, progress
from tempsae.artifacts import files, folders
from tempsae.results import SynthResult
from tempsae.settings.synth import SynthSettings
from tempsae.synthetic import square_experiment
from tempsae.synthetic.outcome import SCORES, Outcome
from tempsae.synthetic.worlds import World

MIN_MCC = 0.99
SPARSE_MIN_MCC = 0.9  # a linear encoder cannot quite separate more features than dimensions


@devices.full_precision()
def synth(settings: SynthSettings) -> SynthResult:
    world = square_experiment.planted(settings) if settings.world == "square" else None
    out = Path(settings.out) if settings.out else None
    figures = _saved(world, settings, out) if out else _solve(world, settings, None).figures
    least = settings.min_mcc
    if least is None and settings.solver == "ica":
        least = MIN_MCC if world else SPARSE_MIN_MCC
    return SynthResult(out, **figures, min_mcc=least, passed=least is None or figures["mcc"] >= least)


def _solve(world: World | None, settings: SynthSettings, out: Path | None) -> Outcome:
    if world:
        return square_experiment.solve(world, settings, out, settings.essential())
    from tempsae.synthetic import sparse_experiment

    with tempfile.TemporaryDirectory() as scratch:
        return sparse_experiment.solve(settings, out or Path(scratch), settings.essential())


def _saved(world: World | None, settings: SynthSettings, out: Path) -> dict[str, Any]:
    """The scores of the run in `out`, which is made first unless it is already finished."""
    with folders.claimed(out, folders.RUN, settings.essential(), settings.overwrite):
        if (out / SCORES).exists():
            progress.note(f"{out} is already finished, so these are its saved scores.")
        else:
            _solve(world, settings, out).save(out, f"--solver {settings.solver}" if world else "The TopK trainer")
        return {name: value for name, value in files.read_json(files.inside(out, SCORES)).items() if name != "doubts"}
