"""What a run's relations predict on held-out text, beside the baselines."""

from dataclasses import asdict
from typing import Any

import torch

from tempsae.artifacts import capacity
from tempsae.base import devices
from tempsae.evidence import prediction
from tempsae.fit.refit.moments import Moments, memory_needed
from tempsae.fit.refit.solver import refit
from tempsae.model.relations import Relations
from tempsae.runs.folder import Run


def require_room(run: Run, device: torch.device) -> None:
    needed = memory_needed(len(run.relations.kept), run.weights.tau, device)
    capacity.need_memory(needed, "Train with fewer --latents or a lower --tau.", devices.memory(device))


def run_scores(run: Run, device: torch.device, seed: int) -> dict[str, Any]:
    """Named as the fields of `eval`'s result."""
    full, penalty = run.relations.narrowed(), run.manifest.settings["refit_penalty"]
    training, held_out = (codes.only(run.relations.kept) for codes in (run.training_codes, run.held_out_codes))
    moments = Moments(training, full.n, full.tau, device)
    own = refit(moments, penalty, "own")
    if run.manifest.relations == "joint":
        past = Relations.centred(full.edges.take(full.edges.lag > 0), full.tau, moments.usage, full.order)
    else:  # B was fitted beside M, and would be judged unfairly without it
        past = refit(moments, penalty, "delayed", full.edges)
    del moments
    scores = prediction.score(training, held_out, full, past, own, run.site is not None, seed, device)
    fresh = sum(int(codes.fresh.sum()) for codes in run.held_out_codes)
    return asdict(scores) | {"repeated_share": 1 - fresh / run.manifest.quality.tokens if run.site else None}
