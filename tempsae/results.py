"""What each command returns. The fields are also the keys of `--json`; None means "does not apply"."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass
class ExtractResult:
    path: Path
    documents: int
    tokens: int
    tokens_per_second: float | None  # None when the work was already done
    finished: bool  # False while other shards are missing


@dataclass
class TrainResult:
    path: Path
    tokens: int
    tokens_per_second: float | None  # of stage 1
    steps: int
    resumed_from_step: int
    explained_variance: float  # held-out and masked
    dead_share: float


@dataclass
class Example:
    """A passage where an edge's source and target fire. Spans are character offsets into `text`."""

    text: str
    source_span: tuple[int, int]
    target_span: tuple[int, int]
    source_activation: float
    target_activation: float
    below_threshold: bool


@dataclass
class Edge:
    """Source -> target, `lag` tokens later, with whatever evidence has been gathered for it."""

    kind: Literal["delayed", "instantaneous"]
    source: int
    target: int
    lag: int
    weight: float
    strength: float  # weight x sd of source / sd of target
    support: int | None = None
    lift: float | None = None
    overlap: float | None = None  # cosine of the two features' decoder vectors
    # From probe.
    source_label: str | None = None
    target_label: str | None = None
    examples: list[Example] = field(default_factory=list)
    # From eval.
    lift_low: float | None = None  # a 95% interval, from resampling documents
    lift_high: float | None = None
    documents: int | None = None  # distinct held-out documents in the support
    partial_correlation: float | None = None  # given the source token's identity
    beyond_token: bool | None = None  # whether that correlation is significant
    recurs: int | None = None  # in how many of the --against runs
    # From intervene, for delayed edges.
    effect: float | None = None  # the target's mean activation when steered, less that under the controls
    effect_low: float | None = None  # an interval that holds for all the tested edges at once
    effect_high: float | None = None
    p_value: float | None = None  # corrected for the number of edges
    verdict: Literal["pass", "fail"] | None = None


@dataclass
class Context:
    """A passage where one feature fires, at the characters `span`."""

    text: str
    span: tuple[int, int]
    activation: float
    below_threshold: bool


@dataclass
class Feature:
    id: int
    label: str
    fired: int  # tokens at which it was active
    above_threshold: int  # tokens at which it passed the threshold; if 0, all else here is from below it
    max_activation: float
    top_tokens: list[tuple[str, int]]  # with their counts
    contexts: list[Context]


@dataclass
class AggregateResult:
    path: Path
    edges: list[Edge]  # the delayed ones and then the instantaneous ones, each strongest first
    direction: str  # how the direction of instantaneous edges was decided, as a sentence


@dataclass
class ProbeResult(AggregateResult):
    further: list[Edge]  # the top edges at longer lags, which the selection left out
    features: list[Feature]
    prompts: int
    threshold: float
    text: str  # what was read, as a phrase
    tokens_per_second: float


@dataclass
class Recurrence:
    run: str
    matched_share: float  # of the selected edges' features that have a counterpart there
    delayed: int  # selected edges that recur there
    instantaneous: int


@dataclass
class EvalResult(AggregateResult):
    tokens: int
    documents: int
    explained_variance: float
    explained_variance_unmasked: float
    l0: float
    dead_share: float
    ce_recovered: float | None
    r2: float  # of z_t from earlier tokens
    r2_with_m: float  # of the run's own B and M together
    r2_own_past: float
    r2_previous_token: float | None
    r2_baselines: float | None  # own past and previous token together
    r2_baselines_and_relations: float | None
    r2_added: float | None  # the difference of the last two
    split_half_overlap: int | None  # delayed edges in the top 100 of both halves
    split_half_overlap_m: int | None
    shuffled_max_strength: float | None
    weakest_top_strength: float | None  # of the 100th delayed edge, to set beside the shuffled one
    against: list[Recurrence]


@dataclass
class InterveneResult(AggregateResult):
    tested: int
    passed: int
    error_rate: float
    samples: int


@dataclass
class Written:
    """What `report` and `export` return."""

    path: Path


@dataclass
class InfoResult:
    path: Path
    kind: str
    format_version: int
    finished: bool
    details: dict[str, Any]


@dataclass
class SynthResult:
    path: Path | None
    mcc: float
    mcc_without_m: float | None  # of the solution with M = 0
    b_f1: float
    m_f1: float
    b_error: float
    m_error: float
    samples: int
    seconds: float
    min_mcc: float | None
    passed: bool  # False below min_mcc, when the command line exits with 1


@dataclass
class Point:
    """One point of a recipe's grid, or the whole of a recipe that has none."""

    values: dict[str, Any]  # the grid's keys and their values here
    steps: dict[str, Any]  # each command's name and its result, in the order run


@dataclass
class RunResult:
    path: Path
    points: list[Point]
