"""The classes that the commands return, gathered for Python users. Their fields are the keys of `--json`."""

from tempsae.commands.aggregate import SelectionResult
from tempsae.commands.circuit import CircuitResult
from tempsae.commands.compare import CompareResult
from tempsae.commands.evaluate import EvalResult
from tempsae.commands.explain import ExplainResult
from tempsae.commands.extract import ExtractResult
from tempsae.commands.info import InfoResult
from tempsae.commands.intervene import InterveneResult
from tempsae.commands.probe import ProbeResult
from tempsae.commands.run import Point, RunResult
from tempsae.commands.show import ShowResult
from tempsae.commands.synth import SynthResult
from tempsae.commands.trace import TraceResult
from tempsae.commands.train import TrainResult
from tempsae.graph.edge import Counterpart, Edge, Example, Head, Recurrence, Relay
from tempsae.graph.features import Context, Feature, Partner
from tempsae.reporting.attribution_result import AttributeResult
from tempsae.reporting.results import AggregateResult, Written
