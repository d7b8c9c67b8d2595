"""`synth --world sparse`: the ordinary `extract --from-array` and `train`, scored against the planted world."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tempsae.artifacts import capacity
from tempsae.fit import checks
from tempsae.fit.job import TrainingJob
from tempsae.fit.training import fit_run
from tempsae.runs.folder import Run
from tempsae.settings.synth import SynthSettings
from tempsae.settings.training import TrainSettings
from tempsae.store.from_array import ArrayFile
from tempsae.store.reader import Store
from tempsae.synthetic import scores
from tempsae.synthetic.recovery import Figures, Recovery
from tempsae.synthetic.sparse import POSITIONS, TAU, SparseWorld

_TOPK = 8
_TOKENS_PER_DIMENSION = 1500
_FRESH_SEQUENCES = 512
_PRESENT = 0.2  # the lasso leaves faint entries beside the planted ones, which are 0.55 and more


def solve(settings: SynthSettings, device: torch.device, folder: Path, identity: dict[str, Any]) -> Recovery:
    """Train a run in `folder` on the observations alone."""
    started, n = time.perf_counter(), 2 * settings.dim
    sequences = math.ceil((settings.samples or _TOKENS_PER_DIMENSION * settings.dim) / POSITIONS)
    capacity.need_memory(8 * sequences * POSITIONS * n + 16 * (TAU + 1) * n * n, "Lower --dim or --samples.")
    generator = np.random.default_rng(settings.seed)
    world = SparseWorld.draw(settings.dim, generator)
    with tempfile.TemporaryDirectory() as name:
        array, store = Path(name) / "observed.npy", Path(name) / "store"
        np.save(array, world.codes(sequences, generator) @ world.directions)
        ArrayFile(array).write(store, overwrite=False)
        training = TrainSettings(store, latents=n, topk=min(_TOPK, n), tau=TAU, seed=settings.seed, settle=False)
        job = TrainingJob(training, Store(store), n, identity, folder, device)
        checks.check_data(job)
        fit_run(job)

    model, directions = Run(folder).model(), torch.from_numpy(world.directions).to(device)
    z = torch.from_numpy(world.codes(_FRESH_SEQUENCES, generator)).flatten(0, 1).to(device)
    match = scores.match(z, model.dictionary.to(device).encode(z @ directions))
    found = match.relation(torch.stack([model.relations.matrix(lag) for lag in range(TAU + 1)]).to(device))
    truth, present = world.matrices().to(device), found * (found.abs() > _PRESENT)
    # The direction of M is assumed from counts here, so a pair is right whichever way it runs.
    true_m, m = truth[0] + truth[0].T, present[0] + present[0].T
    figures = Figures(
        mcc=match.mcc,
        mcc_without_m=None,
        b_f1=scores.f1(truth[1:], present[1:]),
        m_f1=scores.f1(true_m, m),
        b_error=scores.largest_error(truth[1:], found[1:]),
        m_error=scores.largest_error(true_m, found[0] + found[0].T),
        samples=sequences * POSITIONS,
        seconds=time.perf_counter() - started,
    )
    mixing = model.dictionary.weights["W_dec"].T.to(device)
    planted = {"A": directions.T, "B": truth[1:], "M": truth[0]}
    return Recovery(figures, planted, match.estimate(mixing, found[1:], found[0]), [])
