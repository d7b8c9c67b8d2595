"""An edge, and one small record for each kind of evidence about it. They are joined only for output.

The fields are also the keys of `--json`. None means "not measured" or "does not apply".
"""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

T = TypeVar("T")


@dataclass
class Link:
    """Source -> target, `lag` tokens later."""

    kind: Literal["delayed", "instantaneous"]
    source: int
    target: int
    lag: int
    weight: float
    strength: float  # weight x sd of source / sd of target

    @property
    def key(self) -> tuple[int, int, int]:
        return self.source, self.target, self.lag


@dataclass
class Counts:
    support: int | None = None
    lift: float | None = None


@dataclass
class Overlap:
    overlap: float | None = None  # cosine of the two features' decoder vectors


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
class Passages:
    source_label: str | None = None
    target_label: str | None = None
    examples: list[Example] = field(default_factory=list)


@dataclass
class LiftInterval:
    lift_low: float | None = None  # a 95% interval, from resampling documents
    lift_high: float | None = None
    documents: int | None = None  # distinct held-out documents in the support


@dataclass
class TokenControl:
    partial_correlation: float | None = None  # given the source token's identity
    beyond_token: bool | None = None  # whether that correlation is significant


@dataclass
class Recurs:
    recurs: int | None = None  # in how many of the --against runs


@dataclass
class Recurrence:
    """The whole selection in one other run."""

    run: str
    matched_share: float  # of the selected edges' features that have a counterpart there
    delayed: int  # selected edges that recur there
    instantaneous: int


@dataclass
class CausalTest:
    effect: float | None = None  # the target's mean activation when steered, less that under the controls
    effect_low: float | None = None  # an interval that holds for all the tested edges at once
    effect_high: float | None = None
    p_value: float | None = None  # corrected for the number of edges
    verdict: Literal["pass", "fail"] | None = None


@dataclass
class Edge(CausalTest, Recurs, TokenControl, LiftInterval, Passages, Overlap, Counts, Link):
    """A link joined with all of its evidence. A new record goes first in the list, and so its fields come last."""

    def joined(self, *records: Any) -> "Edge":
        return replace(self, **{name: value for record in records for name, value in vars(record).items()})

    def part(self, record: type[T]) -> T:
        return record(**{one.name: getattr(self, one.name) for one in fields(record)})  # type: ignore[arg-type]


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
    """What every analysis returns, with its own fields after these."""

    path: Path
    edges: list[Edge]  # the delayed ones and then the instantaneous ones, each in order of rank
    direction: str  # how the direction of instantaneous edges was decided, as a sentence

    def summary(self) -> str:
        delayed = sum(edge.kind == "delayed" for edge in self.edges)
        return f"{delayed:,} delayed and {len(self.edges) - delayed:,} instantaneous edges"
