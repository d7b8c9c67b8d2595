"""The `extract` command: decide what to store and where, then hand over to a writer."""

from pathlib import Path

import torch

from tempsae import devices, progress
from tempsae.artifacts import folders
from tempsae.errors import InputError
from tempsae.lm import site as sites
from tempsae.lm.language_model import LanguageModel
from tempsae.ranks import Ranks
from tempsae.results import ExtractResult
from tempsae.saes import pretrained
from tempsae.settings.fitting import ExtractSettings, TrainSettings
from tempsae.store.from_array import ArrayFile
from tempsae.store.from_text import Extraction, choose_text
from tempsae.store.reader import read_parts


def extract(settings: ExtractSettings) -> ExtractResult:
    ranks = Ranks.join(devices.choose(settings.device))
    folder, rate = _from_array(settings, ranks) if settings.from_array else _from_text(settings, ranks)
    ranks.wait()
    parts, missing = read_parts(folder, folders.read_manifest(folder, folders.STORE))
    if missing:
        progress.note(f"This share is done. The store is unfinished until {len(missing)} more are.")
    elif rate is None:
        progress.note(f"{folder} is already finished.")
    documents, tokens = (sum(part[key] for part in parts) for key in ("documents", "tokens"))
    return ExtractResult(folder, documents, tokens, rate and rate * ranks.size, finished=not missing)


def _from_array(settings: ExtractSettings, ranks: Ranks) -> tuple[Path, float | None]:
    path = Path(str(settings.from_array))
    array = ArrayFile(path)
    folder = Path(settings.out or folders.default_name("stores", path.stem, array.settings))
    return folder, array.write(folder, settings.overwrite) if ranks.leads else None


def _from_text(settings: ExtractSettings, ranks: Ranks) -> tuple[Path, float | None]:
    text, limit = choose_text(settings.data, settings.text_field, settings.tokens)
    if text.from_stdin and ranks.size > 1:
        raise InputError("Several processes cannot share standard input. Save the text to a file.")
    if settings.sae:
        hook = None if settings.hook == "output" else settings.hook
        wanted = pretrained.describe(str(settings.sae)).wanted(settings.model, settings.layer, hook)
    else:
        wanted = sites.Wanted(str(settings.model), settings.layer, settings.hook)
    model = open_model(wanted, settings, devices.choose(settings.device))
    extraction = Extraction(model, text, settings.text_field, limit, settings.batch_size)
    stem = f"{Path(model.site.model).name}-L{model.site.layer}"
    folder = Path(settings.out or folders.default_name("stores", stem, extraction.settings))
    index, count = settings.share() or (0, 1)
    share = (index * ranks.size + ranks.rank, count * ranks.size)
    return folder, extraction.write(folder, share, settings.overwrite)


def open_model(wanted: sites.Wanted, settings: ExtractSettings | TrainSettings, device: torch.device) -> LanguageModel:
    site, tokenizer = sites.resolve(wanted, settings.context, settings.dtype, settings.trust_remote_code)
    model = LanguageModel(site, device, settings.trust_remote_code)
    model.tokenizer = tokenizer
    return model
