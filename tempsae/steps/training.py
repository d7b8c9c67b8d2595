"""The `train` command: find the data, claim the run's folder, and hand over to a solver."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import xxhash

from tempsae import devices, progress
from tempsae.artifacts import folders
from tempsae.errors import InputError
from tempsae.fit.joint.loop import require_wandb
from tempsae.fit.joint.plan import FEATURES_PER_DIMENSION
from tempsae.fit.solvers import Fitting, check_shape
from tempsae.lm import site as sites
from tempsae.model.dictionary import Dictionary
from tempsae.ranks import Ranks
from tempsae.results import TrainResult
from tempsae.runs.folder import CHECKPOINT, Run
from tempsae.saes import pretrained
from tempsae.settings.fitting import TEXT_OPTIONS, TrainSettings
from tempsae.steps.extracting import open_model
from tempsae.store.from_text import Extraction, choose_text
from tempsae.store.reader import LiveStore, Store
from tempsae.store.split import HELD_OUT_SHARE, HELD_OUT_TOKENS


@devices.full_precision()
def train(settings: TrainSettings) -> TrainResult:
    device = devices.choose(settings.device)
    ranks = Ranks.join(device)
    if settings.wandb:
        require_wandb()
    sae = pretrained.describe(str(settings.sae)) if settings.sae else None
    source = Store(settings.store) if settings.store else _stream(settings, sae, device, ranks)
    site, width = (
        (source.site, source.width) if isinstance(source, Store) else (source.model.site, source.model.site.width)
    )
    if sae:
        sae.check(site, width, settings.trust_remote_code)
    frozen = pretrained.load(sae.name) if sae else None
    usual = width if settings.solver == "ica" else FEATURES_PER_DIMENSION * width
    latents = frozen.features if frozen else settings.latents or usual
    check_shape(settings, latents, width, device, ranks)
    identity = _identity(settings, source, latents, frozen)
    stem = f"{Path(site.model).name}-L{site.layer}" if site else "array"
    folder = Path(settings.out or folders.default_name("runs", f"{stem}-n{latents}-tau{settings.tau}", identity))

    with ExitStack() as held:
        if isinstance(source, Store):
            fitting = Fitting(settings, source, latents, folder, device, ranks)
            if settings.overwrite or not folders.finished(folder, folders.RUN):
                fitting.check()
        if ranks.leads:
            if held.enter_context(folders.claimed(folder, folders.RUN, identity, settings.overwrite))["finished"]:
                (folder / CHECKPOINT).unlink(missing_ok=True)  # left by a kill at the very end
            if isinstance(source, Extraction):
                source.write(folder / "text", (0, 1), overwrite=False)
        ranks.wait()
        if folders.finished(folder, folders.RUN):
            progress.note(f"{folder} is already finished.")
            return _result(folder, None)
        if isinstance(source, Extraction):
            fitting = Fitting(settings, LiveStore(folder / "text", source.model), latents, folder, device, ranks)
            fitting.check()
        if sae and frozen:
            fitting.frozen(identity, frozen, sae.neuronpedia)
        elif settings.solver == "ica":
            fitting.square(identity)
        else:
            return _result(folder, fitting.joint(identity).resumed_from_step)
        return _result(folder, 0)


def _stream(
    settings: TrainSettings, sae: pretrained.Description | None, device: torch.device, ranks: Ranks
) -> Extraction:
    """Enough text for --tokens in one epoch after some is held out. The run keeps only its token ids."""
    wanted = settings.tokens
    text, limit = choose_text(
        settings.data,
        settings.text_field,
        wanted and wanted + min(HELD_OUT_TOKENS, round(wanted * HELD_OUT_SHARE / (1 - HELD_OUT_SHARE))),
    )
    if text.from_stdin:
        if ranks.size > 1:
            raise InputError("Several processes cannot share standard input. Save the text to a file.")
        progress.note(
            "Standard input cannot be read twice, so this run resumes only if the same text is piped in again."
        )
    request = (
        sae.wanted(settings.model, settings.layer, None) if sae else sites.Wanted(str(settings.model), settings.layer)
    )
    return Extraction(open_model(request, settings, device), text, settings.text_field, limit, ids_only=True)


def _identity(
    settings: TrainSettings, source: Store | Extraction, latents: int, frozen: Dictionary | None
) -> dict[str, Any]:
    """All that decides the result, with the store and the SAE known by their content and not their place."""
    identity = {name: value for name, value in settings.essential().items() if name not in (*TEXT_OPTIONS, "model")}
    identity["latents"] = latents
    if isinstance(source, Store):
        identity["store"] = source.identity
    else:
        identity |= {f"stream.{name}": value for name, value in source.settings.items()}
    if frozen:
        digest = xxhash.xxh3_64(f"{frozen.activation} {frozen.k}".encode())
        for array in frozen.arrays().values():
            digest.update(array.data)
        identity["sae"] = digest.hexdigest()
    return identity


def _result(folder: Path, resumed_from_step: int | None) -> TrainResult:
    manifest = Run(folder).manifest
    steps, quality = manifest.get("steps", 0), manifest["quality"]
    return TrainResult(
        path=folder,
        tokens=manifest["tokens"],
        tokens_per_second=manifest.get("tokens_per_second"),
        steps=steps,
        resumed_from_step=steps if resumed_from_step is None else resumed_from_step,
        explained_variance=quality["explained_variance"],
        dead_share=quality["dead_share"],
    )
