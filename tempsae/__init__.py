"""Temporal and instantaneous relations between a language model's sparse features."""

from typing import TYPE_CHECKING

from tempsae.commands import (
    aggregate,
    evaluate,
    export,
    extract,
    info,
    intervene,
    probe,
    report,
    synth,
    train,
)
from tempsae.errors import InputError, TempsaeError
from tempsae.pipeline import run
from tempsae.progress import listen
from tempsae.settings.base import Location
from tempsae.version import __version__

if TYPE_CHECKING:
    from tempsae.runs.folder import Model
    from tempsae.store.reader import Store

__all__ = [
    "InputError",
    "TempsaeError",
    "__version__",
    "aggregate",
    "evaluate",
    "export",
    "extract",
    "info",
    "intervene",
    "listen",
    "load",
    "open_store",
    "probe",
    "report",
    "run",
    "synth",
    "train",
]


def load(run: Location, device: str = "cpu") -> "Model":
    """The dictionary and relations of a finished run."""
    from tempsae.runs.folder import Run

    return Run(run).model(device)


def open_store(store: Location) -> "Store":
    """A finished store, which iterates over its sequences in order."""
    from tempsae.store.reader import Store

    return Store(store)
