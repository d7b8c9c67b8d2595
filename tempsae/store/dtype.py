"""Settling `--dtype` before a store is begun. 16 bits are used only if they agree with float32, or are allowed."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tempsae.artifacts import folders
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.lm.language_model import NoFloat32
from tempsae.lm.not_finite import located
from tempsae.lm.precision import Deviation
from tempsae.lm.site import Site
from tempsae.settings.model import SiteOptions
from tempsae.store.from_text import Extraction
from tempsae.store.manifest import read_manifest

Folders = Callable[[], Sequence[Path]]  # each extraction's store. A default name depends on the dtype that is set


def settle_dtype(extractions: Sequence[Extraction], stores: Folders, options: SiteOptions, overwrite: bool) -> None:
    """For one text at some blocks of one model, in their order. For `auto`, they come with the dtype to try first.

    A store that is begun or finished keeps its dtype, and is not checked again.
    """
    narrow = extractions[-1].model.site.dtype
    if narrow == "float32":
        return
    for dtype in () if overwrite else (narrow, "float32") if options.dtype == "auto" else (narrow,):
        _use(extractions, dtype)
        stored = list(map(_stored_site, extractions, stores()))
        if any(stored) and not any(site and _is_not_for_auto(site, options) for site in stored):
            break
    else:
        _use(extractions, narrow)
        stored = [None] * len(extractions)

    new = []
    for extraction, site in zip(extractions, stored, strict=True):
        if site:
            extraction.model.use_dtype(site.dtype, site.dtype_check, site.dtype_error)
        else:
            new.append(extraction)
    if new and extractions[-1].model.site.dtype != "float32" and not _checked(extractions[-1], new, options):
        _use(extractions, "float32")
    for doubt in dict.fromkeys(doubt for one in extractions for doubt in one.model.site.doubts):
        progress.warn(doubt)


def _use(extractions: Sequence[Extraction], dtype: str) -> None:
    for extraction in extractions:
        extraction.model.use_dtype(dtype)


def _stored_site(extraction: Extraction, folder: Path) -> Site | None:
    """If just this extraction was begun there."""
    if folders.kind_of(folder) != folders.STORE:
        return None
    header = folders.read_header(folder, folders.STORE)
    if header.cleared or folders.differences(header.settings, extraction.settings):
        return None
    return read_manifest(folder).site


def _is_not_for_auto(site: Site, options: SiteOptions) -> bool:
    """`auto` must not take up a store that has its dtype only because that was once allowed."""
    return options.dtype == "auto" and site.dtype_check == "allowed" and "dtype" not in options.allow


def _checked(last: Extraction, new: Sequence[Extraction], options: SiteOptions) -> bool:
    """Compare the dtype with float32, and record that in each new site. False if `auto` must take float32."""
    model, dtype, is_allowed = last.model, last.model.site.dtype, "dtype" in options.allow
    deviations: Sequence[Deviation | None]
    try:
        with located(model, last.head):
            deviations = model.deviations([one.ids for one in last.head], [one.model.site.point for one in new])
    except NoFloat32 as error:
        if not is_allowed:
            raise InputError(
                f"{dtype} cannot be checked, since {model.site.model} cannot be loaded in float32: {error}. Read an "
                f"earlier --layer, or use a larger machine. To run {dtype} unchecked, add --allow dtype."
            ) from error
        deviations = [None] * len(new)

    for extraction, deviation in zip(new, deviations, strict=True):
        if deviation is None or deviation.passes:
            continue
        cause = f"In {dtype}, block {extraction.model.site.layer} of {model.site.model} is too far from float32"
        if options.dtype == "auto":
            progress.note(f"{cause}: {deviation}. So --dtype auto takes float32.")
            return False
        if not is_allowed:
            raise InputError(f"{cause}: {deviation}. Leave --dtype out, or to go on anyway, add --allow dtype.")
    for extraction, deviation in zip(new, deviations, strict=True):
        extraction.model.use_dtype(dtype, "allowed" if is_allowed else "passed", deviation and deviation.recorded)
    if not is_allowed:
        progress.note(f"{dtype} agrees with float32 on this model.")
    return True
