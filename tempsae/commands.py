"""Every command as one typed function, whose parameters are the fields of its settings class.

Each imports its implementation when called, so that importing tempsae does not import torch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from tempsae import results
from tempsae.settings.fitting import ExtractSettings, TrainSettings
from tempsae.settings.reading import (
    AggregateSettings,
    EvalSettings,
    ExportSettings,
    InfoSettings,
    InterveneSettings,
    ProbeSettings,
    ReportSettings,
)
from tempsae.settings.synth import SynthSettings

P = ParamSpec("P")
S = TypeVar("S")
R = TypeVar("R")


@dataclass(frozen=True)
class Command:
    settings: Any  # the settings class
    function: Callable[..., Any]


COMMANDS: dict[str, Command] = {}


def command(name: str, settings: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    def declare(body: Callable[[S], R]) -> Callable[P, R]:
        def function(*args: P.args, **kwargs: P.kwargs) -> R:
            return body(settings(*args, **kwargs))

        returned = inspect.signature(body).return_annotation
        function.__signature__ = inspect.signature(settings).replace(return_annotation=returned)  # type: ignore[attr-defined]
        function.__annotations__ = {**settings.__annotations__, "return": returned}
        function.__annotations__.pop("_")
        function.__name__ = function.__qualname__ = body.__name__
        function.__doc__ = body.__doc__
        COMMANDS[name] = Command(settings, function)
        return function

    return declare


@command("extract", ExtractSettings)
def extract(settings: ExtractSettings) -> results.ExtractResult:
    """Store a language model's activations on some text."""
    from tempsae.steps.extracting import extract as implementation

    return implementation(settings)


@command("train", TrainSettings)
def train(settings: TrainSettings) -> results.TrainResult:
    """Learn features and their relations B and M."""
    from tempsae.steps.training import train as implementation

    return implementation(settings)


@command("aggregate", AggregateSettings)
def aggregate(settings: AggregateSettings) -> results.AggregateResult:
    """Max-pool the lags into aggB, and rank the top edges of aggB and M."""
    from tempsae.analysis.aggregate import aggregate as implementation

    return implementation(settings)


@command("probe", ProbeSettings)
def probe(settings: ProbeSettings) -> results.ProbeResult:
    """Label the top edges' features, and find examples of each edge."""
    from tempsae.analysis.probe import probe as implementation

    return implementation(settings)


@command("eval", EvalSettings)
def evaluate(settings: EvalSettings) -> results.EvalResult:
    """Measure the dictionary, the relations and each top edge on held-out documents."""
    from tempsae.analysis.evaluate import evaluate as implementation

    return implementation(settings)


@command("intervene", InterveneSettings)
def intervene(settings: InterveneSettings) -> results.InterveneResult:
    """Steer each top delayed edge's source, and test whether its target follows."""
    from tempsae.analysis.intervene import intervene as implementation

    return implementation(settings)


@command("report", ReportSettings)
def report(settings: ReportSettings) -> results.Written:
    """Write one HTML file to explore the edges and their evidence."""
    from tempsae.reporting.report import report as implementation

    return implementation(settings)


@command("export", ExportSettings)
def export(settings: ExportSettings) -> results.Written:
    """Write the dictionary for SAELens, or the edges as CSV or GraphML."""
    from tempsae.reporting.export import export as implementation

    return implementation(settings)


@command("synth", SynthSettings)
def synth(settings: SynthSettings) -> results.SynthResult:
    """Plant a known system, solve it from observations alone, and score the answer."""
    from tempsae.synthetic.experiment import synth as implementation

    return implementation(settings)


@command("info", InfoSettings)
def info(settings: InfoSettings) -> results.InfoResult:
    """Describe a store or a run."""
    from tempsae.steps.describing import info as implementation

    return implementation(settings)
