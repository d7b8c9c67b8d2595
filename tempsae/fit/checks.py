"""Refusing, before any long work, a training that cannot work or cannot fit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from tempsae.artifacts import capacity, folders
from tempsae.base import devices, progress
from tempsae.base.errors import InputError
from tempsae.fit import encoding
from tempsae.fit.job import TrainingJob
from tempsae.fit.joint.plan import Plan
from tempsae.fit.refit import moments
from tempsae.runs.folder import CHECKPOINT
from tempsae.saes.description import mismatch
from tempsae.store.split import first_tokens
from tempsae.store.stream import Stream

LEAST_EXPLAINED = 0.5  # of the variance, by a pretrained SAE
_SAMPLE_TOKENS = 8192


@contextmanager
def claimed(job: TrainingJob) -> Iterator[bool]:
    """Make every check, and hold the run's folder. Yields whether the run was finished before."""
    folder, overwrite, source = job.folder, job.settings.overwrite, job.source
    check_shape(job)
    with ExitStack() as held:
        if overwrite or not folders.finished(folder, folders.RUN):
            if not isinstance(source, Stream):
                held.enter_context(source.checking())  # in the background, while it trains
                if overwrite and folder.exists():
                    source.check()  # a run is replaced only for a store known to be whole
                check_data(job)
            check_sae(job)
        if job.ranks.leads:
            held.enter_context(folders.claimed(folder, folders.RUN, job.identity, overwrite))
            if isinstance(source, Stream):
                source.write(folder)
        job.ranks.wait()
        if is_finished := folders.finished(folder, folders.RUN):
            if job.ranks.leads and (folder / CHECKPOINT).exists():  # left by a kill at the very end
                (folder / CHECKPOINT).unlink()
            progress.note(f"{folder} is already finished.")
        elif isinstance(source, Stream):  # its tokens are known only now
            check_data(job)
        yield is_finished


def check_shape(job: TrainingJob) -> None:
    """What is ruled out whatever the data."""
    settings, latents, width, device = job.settings, job.latents, job.source.width, job.device
    if settings.wandb and find_spec("wandb") is None:
        raise InputError("--wandb needs the wandb package. Install it with `pip install wandb`.")
    if settings.solver == "ica":
        if job.ranks.size > 1:
            raise InputError("--solver ica runs in one process. Start it without torchrun.")
        if latents > width:
            raise InputError(f"ICA finds at most {width} features here, one for each dimension. Lower --latents.")
        return
    needed = moments.memory_needed(min(latents, settings.keep or latents), settings.tau, device) * settings.refit
    remedy = "Lower --tau, or relate fewer features with --keep."
    if not settings.sae:
        if settings.topk > latents:
            raise InputError(f"--topk {settings.topk} is above the {latents} features. Lower it, or raise --latents.")
        needed = max(needed, Plan.decided(settings, latents, width, 1).memory(width, fused=device.type == "cpu"))
        remedy = "Lower --latents, --tau or --batch-size" + ("." if settings.topk else ", or use a --topk above 0.")
    capacity.need_memory(needed + (1 << 29), remedy, devices.memory(device))


def check_sae(job: TrainingJob) -> None:
    """An SAE that cannot reconstruct a sample of the activations was not trained on such as these."""
    if not job.frozen or job.frozen.transcodes:
        return
    if isinstance(job.source, Stream):
        sample = job.source.sample()
    else:
        sample = job.store.read(first_tokens(job.store, job.split.held_out, _SAMPLE_TOKENS))
    explained = encoding.explained_variance(job.frozen.to(job.device), sample.to(job.device))
    if explained < LEAST_EXPLAINED:
        cause = f"The SAE explains {explained:.1%} of the variance of these activations, which is under half."
        job.doubts.append(mismatch("variance", cause, "Check its model and hook", job.settings.allowed))


def check_data(job: TrainingJob) -> None:
    """What this store or the disk rules out."""
    settings, length = job.settings, job.store.index.length
    if settings.tau >= (longest := length.max()):
        raise InputError(
            f"--tau {settings.tau} is not below the length of the longest sequence, {longest}. "
            f"Use --tau {longest - 1} or less, or extract longer sequences."
        )
    if job.store.site and not (length[job.split.training] > 2).any():
        raise InputError(
            "0 pairs of used tokens lie within --tau, so there is no relation to learn: no sequence has more than two "
            "tokens, and the first is always masked. Use longer documents, or a longer --context."
        )
    if job.store.site and (length[job.split.held_out] - 1).sum() < 2:
        raise InputError("The held-out documents have fewer than two used tokens. Extract more, or longer, text.")
    if settings.solver == "adam" and not settings.sae:
        check_disk(job, settings.topk or job.latents, 0.6 * job.plan.memory(job.source.width))


def check_disk(job: TrainingJob, l0: float, besides: float) -> None:
    """For the codes, with `l0` features active at a token, and for this many bytes besides."""
    tokens = sum(job.store.index.length[ids].sum() for ids in job.kept_sequences(l0))
    written = sum(path.stat().st_size for path in job.folder.glob("codes/*.safetensors"))
    needed = tokens * (8 * l0 + 17) + besides - written
    capacity.need_disk(job.folder, needed, "Lower --refit-tokens, or choose another --out.")
