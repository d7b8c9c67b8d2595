"""From a store to a finished run: fit the dictionary, encode, refit, save."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tempsae.artifacts import files, folders
from tempsae.base import progress
from tempsae.fit import checks, encoding
from tempsae.fit.job import TrainingJob
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.loop import run_stage1
from tempsae.fit.joint.trainer import Trainer
from tempsae.fit.refit.moments import Moments
from tempsae.fit.refit.solver import default_penalty, refit
from tempsae.fit.refit.stability import stabilised
from tempsae.kernels import shortlist, topk
from tempsae.lm import vocabulary
from tempsae.model.dictionary import Dictionary
from tempsae.model.fitted import Model
from tempsae.model.objective import Objective
from tempsae.model.relations import Relations
from tempsae.model.usage import Usage
from tempsae.runs.folder import CHECKPOINT, GROUPS, finish_run
from tempsae.sequences.codes import CodeFiles
from tempsae.store.split import first_tokens
from tempsae.store.stream import Stream


@dataclass(frozen=True)
class _Fitted:
    dictionary: Dictionary
    facts: dict[str, Any]  # for the manifest
    relations: Callable[[Usage], Relations] | None = None  # the solver's own, where there is to be no refit
    resumed_from_step: int = 0


def fit_run(job: TrainingJob) -> int:
    """Returns the step from which stage 1 resumed."""
    if job.frozen:
        fitted = _Fitted(job.frozen, job.about_sae)
    else:
        fitted = _by_ica(job) if job.settings.solver == "ica" else _by_adam(job)
    job.store.check()

    training, held_out = _encode(job, fitted.dictionary.to(job.device))
    if isinstance(job.source, Stream):
        job.source.model.unload()
    lags = range(1, job.settings.tau + 1)
    if not any((codes.mask & codes.used_at(lag)).any() for codes in training for lag in lags):
        progress.warn("0 pairs of used tokens lie within --tau, since so many are masked. The run has no delayed edge.")
    quality = encoding.quality(held_out, fitted.dictionary)
    facts = {"quality": quality} | fitted.facts
    if job.frozen:
        _report_fit(quality.explained_variance)

    if fitted.relations:
        relations = fitted.relations(Usage.counted(training, training.n))
    else:
        relations, about_refit = _refit(job, training)
        facts = about_refit | facts

    if job.ranks.leads:
        _save(job, Model(fitted.dictionary, relations), [training, held_out], facts)
    job.ranks.wait()
    return fitted.resumed_from_step


def _by_adam(job: TrainingJob) -> _Fitted:
    plan, settings = job.plan, job.settings
    progress.note(
        f"Training {plan.latents:,} features on {plan.tokens:,} tokens: {plan.tokens / job.training_tokens:.3g} epochs "
        f"of the {job.training_tokens:,} not held out, in {plan.steps:,} steps of {plan.batch_size:,}."
    )
    if not (job.folder / CHECKPOINT).exists():
        _drop_codes(job)
    if plan.batch_size < job.store.index.length.max() <= plan.tokens:
        progress.warn("A step takes at least one whole sequence, so longer ones repeat. Raise --batch-size.")
    loader = Loader(job.store, job.split.training, plan, job.device, job.ranks)
    trainer = Trainer(plan, job.source.width, loader, job.device, job.ranks)
    trainer.model.shortlist = _shortlist(job, trainer.model)
    resumed, rate = run_stage1(trainer, job.store, job.folder, job.ranks, settings.checkpoint_every, settings.wandb)
    model = trainer.model
    chosen = asdict(plan) | {"shortlist": model.shortlist}
    facts = {"plan": chosen, "steps": plan.steps, "tokens": plan.tokens, "tokens_per_second": rate}
    if settings.refit:
        return _Fitted(model.dictionary(), facts, None, resumed)
    own = partial(Relations.centred, model.edges(), plan.tau, order=model.order.cpu().numpy())
    return _Fitted(model.dictionary(), facts | {"relations": "joint"}, own, resumed)


def _shortlist(job: TrainingJob, model: Objective) -> str:
    """The leader's choice, unless a checkpoint then brings its own."""
    wanted: str = job.settings.shortlist
    if wanted == "fastest":
        wanted = shortlist.fastest(model.W_enc, model.k, max(1, job.plan.batch_size // job.ranks.size))
    job.ranks.agree(place := torch.tensor(topk.SHORTLISTS.index(wanted), device=job.device))
    chosen = topk.SHORTLISTS[int(place)]
    if chosen in topk.shortlists(model.W_enc, model.k):
        return chosen
    progress.warn(f"There is no {chosen} shortlist for this device and shape, so training uses none.")
    return "float32"


def _by_ica(job: TrainingJob) -> _Fitted:
    from tempsae.fit.square.as_model import dictionary_of, relations_of
    from tempsae.fit.square.solver import solve

    settings, store = job.settings, job.store
    ids = first_tokens(store, job.split.training, settings.tokens or store.tokens)
    groups = store.grouped(ids, max(1024, (1 << 22) // store.width))
    options: dict[str, Any] = {"tau": settings.tau, "latents": job.latents, "seed": settings.seed, "device": job.device}
    fit = solve(lambda: store.batches(groups, job.device), **options)
    _drop_codes(job)
    job.doubts += fit.doubts
    facts = {"relations": "square", "tokens": int(store.index.length[ids].sum())}
    return _Fitted(dictionary_of(fit), facts, partial(relations_of, fit))


def _drop_codes(job: TrainingJob) -> None:
    """An earlier attempt's codes suit only the dictionary that it had reached."""
    for stale in job.folder.glob("codes/*.safetensors") if job.ranks.leads else ():
        if folders.RUN.owns(f"codes/{stale.name}"):
            stale.unlink()


def _encode(job: TrainingJob, dictionary: Dictionary) -> tuple[CodeFiles, CodeFiles]:
    """The codes of the training and the held-out text, written into the run."""
    l0: float = dictionary.features if dictionary.dense else dictionary.k
    if not l0:
        sample = job.store.read(first_tokens(job.store, job.split.held_out, 1024), dictionary.device)
        active = int(sample.mask[dictionary.active(sample.activations)[0]].sum())
        l0 = min(2 ** np.ceil(np.log2(1 + active / len(sample))), dictionary.features - 1)
    checks.check_disk(job, l0, 8 * dictionary.features * dictionary.width)
    training, held_out = (
        encoding.write_codes(job.folder, part, dictionary, job.store, ids, l0, job.ranks)
        for part, ids in zip(("training", "held-out"), job.kept_sequences(l0), strict=True)
    )
    return training, held_out


def _report_fit(explained: float | None) -> None:
    if explained is None:
        progress.note("A transcoder predicts another site than the store's, so it has no explained variance here.")
    else:
        progress.note(f"The SAE explains {explained:.1%} of the variance of this store's held-out tokens.")


def _refit(job: TrainingJob, training: CodeFiles) -> tuple[Relations, dict[str, Any]]:
    """The relations, and what the manifest records of them."""
    settings, ranks = job.settings, job.ranks
    mine = CodeFiles(training.paths[ranks.rank :: ranks.size], training.n)
    usage = Usage.counted(mine, mine.n, ranks, job.device)
    kept = np.sort(np.argsort(-usage.order())[: settings.keep])
    penalty = settings.refit_penalty or default_penalty(usage.tokens)
    progress.note(f"Refitting B and M for {len(kept):,} features on {usage.tokens:,} tokens, at penalty {penalty:.3g}.")
    of_kept = Usage(usage.tokens, usage.count[kept], usage.mean[kept], usage.sd[kept], usage.effective_count[kept])
    moments = Moments(mine.only(kept), len(kept), settings.tau, job.device, ranks, of_kept)
    facts = {"relations": "refit", "refit_penalty": penalty, "tokens": usage.tokens}

    def record(doubt: str) -> None:
        progress.warn(doubt)
        job.doubts.append(doubt)

    relations = stabilised(refit(moments, penalty, on_doubt=record), penalty, moments.lag_means.cpu().numpy())
    return relations.widened(kept, usage), facts


def _save(job: TrainingJob, model: Model, codes: list[CodeFiles], facts: dict[str, Any]) -> None:
    store, written = job.store, [path for part in codes for path in part.paths]
    if (tokenizer := files.inside(store.path, vocabulary.FILE)).exists():
        written.append(job.folder / vocabulary.FILE)
        files.write_bytes(written[-1], tokenizer.read_bytes())
    if groups := store.groups:
        written.append(job.folder / GROUPS)
        files.write_arrays(written[-1], {"group": groups.of_document})
        facts["groups"] = groups.names
    facts |= {"site": store.site, "outlier_cutoff": store.cutoff, "data": store.manifest.settings.get("data")}
    facts["doubts"] = job.doubts
    finish_run(
        job.folder, model, written, settings=job.identity, documents=int(store.index.document.max()) + 1, **facts
    )
