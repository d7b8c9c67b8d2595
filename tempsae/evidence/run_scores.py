"""The figures about a run as a whole: what its relations predict, and the controls on their ranking."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tempsae import progress
from tempsae.codes import CodeFiles
from tempsae.evidence import controls, prediction
from tempsae.fit.refit.moments import Moments
from tempsae.fit.refit.solver import refit
from tempsae.graph.ranking import top_edges
from tempsae.model.relations import Edges, Relations
from tempsae.runs.folder import Run
from tempsae.settings.common import TOP
from tempsae.settings.selection import SelectionOptions


def run_scores(run: Run, selection: SelectionOptions, device: torch.device, seed: int) -> dict[str, Any]:
    """Named as the fields of `eval`'s result."""
    relations, ranking = run.relations, replace(selection, top=TOP, source=(), target=(), edge=())
    training, penalty = run.training_codes.only(relations.kept), run.manifest.settings["refit_penalty"]
    scores = _predict(run, training, penalty, device, seed)
    overlaps: tuple[int | None, int | None] = (None, None)
    shuffled = None
    if run.manifest.relations == "refit":  # the controls must be fitted as the run's own edges were

        def refitted(codes: CodeFiles, guess: Edges | None = None) -> Relations:
            return refit(Moments(codes, len(relations.kept), relations.tau, device), penalty, guess=guess)

        progress.note("Refitting on two halves of the training documents, and on shuffled codes.")
        edges = relations.narrowed().edges
        overlaps = controls.split_half_overlap(training, partial(refitted, guess=edges), ranking, seed)
        shuffled = controls.shuffled_max_strength(training, refitted, ranking, seed)
    strengths = np.abs(relations.strength(top_edges(relations, ranking)[0]))
    fresh = sum(int(codes.fresh.sum()) for codes in run.held_out_codes)
    return asdict(scores) | {
        "repeated_share": 1 - fresh / run.manifest.quality.tokens if run.site else None,
        "split_half_overlap": overlaps[0],
        "split_half_overlap_m": overlaps[1],
        "shuffled_max_strength": shuffled,
        "weakest_top_strength": float(strengths.min()) if len(strengths) else None,
    }


def _predict(
    run: Run, training: CodeFiles, penalty: float | None, device: torch.device, seed: int
) -> prediction.Scores:
    full = run.relations.narrowed()
    moments = Moments(training, full.n, full.tau, device)
    own = refit(moments, penalty, "own")
    if run.manifest.relations == "joint":
        past = Relations.of(full.edges.take(full.edges.lag > 0), full.tau, moments.usage, full.order)
    else:  # B was fitted beside M, and would be judged unfairly without it
        past = refit(moments, penalty, "delayed", full.edges)
    del moments
    held_out = run.held_out_codes.only(run.relations.kept)
    return prediction.score(training, held_out, full, past, own, run.site is not None, seed, device)
