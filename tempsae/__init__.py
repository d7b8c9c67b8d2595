"""Temporal and instantaneous relations between a language model's sparse features."""

from typing import TYPE_CHECKING

# isort: off
# The help lists the commands in this order, and a recipe runs them in it.
from tempsae.commands.run import run
from tempsae.commands.extract import extract
from tempsae.commands.train import train
from tempsae.commands.aggregate import aggregate
from tempsae.commands.probe import probe
from tempsae.commands.evaluate import evaluate
from tempsae.commands.intervene import intervene
from tempsae.commands.show import show
from tempsae.commands.trace import trace
from tempsae.commands.report import report
from tempsae.commands.export import export
from tempsae.commands.synth import synth
from tempsae.commands.info import info

# isort: on
from tempsae import results
from tempsae.errors import InputError, TempsaeError
from tempsae.kernels.process import tune
from tempsae.progress import listen
from tempsae.settings.base import Location
from tempsae.version import __version__

if TYPE_CHECKING:
    from tempsae.model.fitted import Model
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
    "results",
    "run",
    "show",
    "synth",
    "trace",
    "train",
    "tune",
]


def load(run: Location, device: str = "cpu") -> "Model":
    """The dictionary and relations of a finished run."""
    from tempsae.runs.folder import Run

    return Run(run).model(device)


def open_store(store: Location) -> "Store":
    """A finished store, which iterates over its sequences in order."""
    from tempsae.store.reader import Store

    return Store(store)
