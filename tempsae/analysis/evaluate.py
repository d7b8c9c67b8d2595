"""The `eval` command: the dictionary, the relations and each top edge, on held-out documents."""

from dataclasses import asdict, replace

import numpy as np
import torch

from tempsae import devices, progress
from tempsae.analysis import evidence
from tempsae.analysis.aggregate import selected
from tempsae.artifacts import capacity
from tempsae.codes import CodeFiles
from tempsae.errors import InputError
from tempsae.evidence import controls, prediction
from tempsae.evidence.splicing import ce_recovered
from tempsae.fit.refit.moments import Moments, memory_needed
from tempsae.fit.refit.solver import refit
from tempsae.graph.ranking import top_edges
from tempsae.lm.language_model import LanguageModel
from tempsae.model.relations import Relations
from tempsae.results import EvalResult
from tempsae.runs import saved
from tempsae.runs.folder import Run
from tempsae.settings.common import TOP
from tempsae.settings.reading import AggregateSettings, EvalSettings


@devices.full_precision()
def evaluate(settings: EvalSettings) -> EvalResult:
    run, device = Run(settings.run), devices.choose(settings.device)
    others = [Run(path) for path in settings.against]  # type: ignore[union-attr]
    for other in others:
        evidence.require_comparable(run, other)
    if not run.supports("eval"):
        raise InputError(f"{run.path} came from `synth`, which scores it against the truth. Read its synth.json.")
    relations = run.relations
    needed = memory_needed(len(relations.kept), relations.tau, device)
    capacity.need_memory(needed, "Train with fewer --latents or a lower --tau.", devices.memory(device))
    selection, chosen = selected(run)
    edges, ranking = chosen.edges, replace(AggregateSettings(run.path, **selection), top=TOP)

    recovered = None
    if run.site and settings.splice_tokens:
        model = LanguageModel(run.site, device, settings.trust_remote_code)
        recovered = ce_recovered(model, run.dictionary.to(device), run.held_out_codes, settings.splice_tokens)
        del model
    if not run.dictionary.dense:
        evidence.add_lift_intervals(edges, run.held_out_codes, settings.seed)
    if run.site:
        evidence.add_token_control(edges, run.held_out_codes)
    against = [evidence.add_recurrence(edges, run, other, ranking.min_lag) for other in others]

    training, penalty = run.training_codes.only(relations.kept), run.manifest["settings"]["refit_penalty"]
    scores = _predict(run, training, penalty, device, settings.seed)
    overlaps: tuple[int | None, int | None] = (None, None)
    shuffled = None
    if run.manifest["relations"] == "refit":  # the controls must be fitted as the run's own edges were

        def refitted(codes: CodeFiles) -> Relations:
            return refit(Moments(codes, len(relations.kept), relations.tau, device), penalty)

        progress.note("Refitting on two halves of the training documents, and on shuffled codes.")
        overlaps = controls.split_half_overlap(training, refitted, ranking, settings.seed)
        shuffled = controls.shuffled_max_strength(training, refitted, ranking, settings.seed)
    strengths = np.abs(relations.strength(top_edges(relations, ranking)[0]))

    result = EvalResult(
        run.path,
        edges,
        chosen.direction,
        **run.manifest["quality"],
        ce_recovered=recovered,
        **asdict(scores),
        split_half_overlap=overlaps[0],
        split_half_overlap_m=overlaps[1],
        shuffled_max_strength=shuffled,
        weakest_top_strength=float(strengths.min()) if len(strengths) else None,
        against=against,
    )
    return saved.save(run, "eval", settings, selection, result)


def _predict(
    run: Run, training: CodeFiles, penalty: float | None, device: torch.device, seed: int
) -> prediction.Scores:
    full = run.relations.narrowed()
    moments = Moments(training, full.n, full.tau, device)
    own = refit(moments, penalty, "own")
    if run.manifest["relations"] == "joint":
        past = Relations.of(full.edges.take(full.edges.lag > 0), full.tau, moments.usage, full.order)
    else:  # B was fitted beside M, and would be judged unfairly without it
        past = refit(moments, penalty, "delayed")
    del moments
    held_out = run.held_out_codes.only(run.relations.kept)
    return prediction.score(training, held_out, full, past, own, run.site is not None, seed)
