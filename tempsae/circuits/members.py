"""The runs that a circuit joins, and which may be joined."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tempsae.base.errors import InputError
from tempsae.runs.folder import Run


def in_order(runs: Sequence[Run]) -> list[Run]:
    """The runs from the earliest block to the latest, if they can make a circuit."""
    if len(runs) < 2:
        raise InputError("A circuit joins runs at two or more blocks. Name another run of the same model.")
    for run in runs:
        run.require_one_block()
    sites = [run.require_site("circuit") for run in runs]
    first = sites[0]
    for run, site in zip(runs, sites, strict=True):
        if site.tokenizer != first.tokenizer and site.model == first.model:
            raise InputError(f"{runs[0].path} and {run.path} were made with different tokenizers. {_ONE_MODEL}")
        if not first.reads_as(replace(site, layer=first.layer, hook=first.hook, centred=first.centred)):
            cause = f"different weights of {site.model}"
            if site.model != first.model:
                cause = f"different models, {first.model} and {site.model}"
            raise InputError(f"{runs[0].path} and {run.path} read {cause}. {_ONE_MODEL}")
        if run.dense:
            raise InputError(f"The features of {run.path} are active at every token. Train it with --topk.")
    ordered = sorted(zip(sites, runs, strict=True), key=lambda pair: pair[0].layer)
    for (site, run), (next_site, next_run) in pairwise(ordered):
        if site.layer == next_site.layer:
            raise InputError(
                f"{run.path} and {next_run.path} both read block {site.layer}, and a circuit joins different blocks. "
                "Leave one out."
            )
    for run in runs:
        run.dictionary.require_autoencoder(f"A circuit with {run.path}")
    return [run for _, run in ordered]


_ONE_MODEL = "A circuit joins blocks of one model: extract them together, with --layer twice."
