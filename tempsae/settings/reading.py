"""Settings of the commands that read a run."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from tempsae.errors import InputError
from tempsae.settings import common
from tempsae.settings.base import About, Location, Settings

SelectedTop = Annotated[
    int | None, About("Edges of each kind. By default those that aggregate last selected, or 100.", least=1)
]


@dataclass
class AggregateSettings(Settings):
    run: common.Run
    _: KW_ONLY
    top: Annotated[int, About("Edges of each kind to select.", least=1)] = common.TOP
    min_lag: Annotated[int, About("Pool over lags of this many tokens and more.", least=1)] = 1
    self_edges: Annotated[bool, About("Also rank a feature following itself.")] = False
    rank: Annotated[
        Literal["standardised", "raw"], About("Rank by weight x sd of source / sd of target, or by weight.")
    ] = "standardised"
    min_count: Annotated[int, About("Rank only features that fired this often in the training codes.", least=0)] = 100
    dense: Annotated[bool, About("Also save aggB as an [n, n] matrix.", incidental=True)] = False


@dataclass
class ProbeSettings(Settings):
    run: common.Run
    _: KW_ONLY
    top: SelectedTop = None
    prompts: Annotated[int, About("The most sequences to read.", least=1)] = 10_000
    threshold: Annotated[float, About("The activation, in the model's units, that an example must pass.", least=0)] = (
        3.0
    )
    data: common.Data = ()
    text_field: common.TextField = None
    store: Annotated[Location | None, About("Read this store instead of the run's held-out text.")] = None
    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False

    def check(self) -> None:
        if self.data and self.store:
            raise InputError("--data and --store both name the text to read. Give one of them.")
        if not self.data:
            self.refuse_changed(("text_field",), "without --data")


@dataclass
class EvalSettings(Settings):
    run: common.Run
    _: KW_ONLY
    against: Annotated[common.Locations, About("Report which edges recur in this run. May be repeated.")] = ()
    splice_tokens: Annotated[
        int,
        About("The most held-out tokens for cross-entropy recovered. 0 leaves the model unloaded.", least=0),
    ] = 8000
    seed: common.Seed = common.SEED
    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False


@dataclass
class InterveneSettings(Settings):
    run: common.Run
    _: KW_ONLY
    top: SelectedTop = None
    samples: Annotated[int, About("Prompts for each edge, each steered once and controlled once.", least=4)] = 64
    strength: Annotated[
        float,
        About("The steering length, as a multiple of the source's largest activation.", least=1e-6),
    ] = 1.5
    error_rate: Annotated[float, About("The chance of passing any edge that has no effect.", least=1e-6, most=0.5)] = (
        0.05
    )
    seed: common.Seed = common.SEED
    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False


@dataclass
class ReportSettings(Settings):
    runs: Annotated[common.Locations, About("Runs' folders, or -. Later runs add their training curves.")]
    _: KW_ONLY
    out: Annotated[Location | None, About("The HTML file. By default report.html in the first run.")] = None
    labels: common.Labels = None

    def check(self) -> None:
        if not self.runs:
            raise InputError("Nothing to report on. Give at least one RUN.")


@dataclass
class ExportSettings(Settings):
    run: common.Run
    _: KW_ONLY
    out: Annotated[Location, About("The folder to write into.")]
    format: Annotated[
        Literal["saelens", "csv", "graphml"], About("A dictionary for SAELens, or the selected edges.")
    ] = "saelens"
    labels: common.Labels = None
    overwrite: common.Overwrite = False

    def check(self) -> None:
        if self.labels and self.format == "saelens":
            raise InputError("SAELens keeps no labels. Leave out --labels, or give --format csv or graphml.")


@dataclass
class InfoSettings(Settings):
    path: Annotated[Location, About("A store or a run, or - to read its path from standard input.")]
    _: KW_ONLY
    verify: Annotated[bool, About("Read every file and compare it with its checksum.")] = False
