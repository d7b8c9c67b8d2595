"""An edge as users see it: one row, joined from every table of evidence. Nothing is computed from it.

The fields are the keys of `--json`, and docs/evidence.md defines them. None means "not measured" or "does not apply".
"""

from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

from tempsae.graph.keys import NamedEnds, lags_name

Mode = Literal["patch", "ablate", "steer"]
Verdict = Literal["pass", "fail", "inconclusive"]
MODES: tuple[Mode, ...] = ("patch", "ablate", "steer")  # the most telling first

CARRIED, WRITTEN, OF_THE_TEXT = "model carries it", "model writes it", "text regularity"
TOO_LITTLE = "not enough evidence"
FINDINGS = {
    CARRIED: "With the text fixed, removing the source in the model changes the target.",
    WRITTEN: "Editing the source changes the tokens that the model writes, and so the target.",
    OF_THE_TEXT: "It holds in held-out text, as it may under random weights. No test shows that the model carries it.",
    "not supported": "Held-out text does not bear it out.",
    TOO_LITTLE: "Held-out text has too little of it to judge.",
    "predicted": "Gradients on training text predict it. `intervene` tests it by ablation on held-out text.",
    "not weighed": "The run did not weigh this pair, so its having no weight says nothing.",
    "not confirmed": "The training text suggests it, and a causal test on held-out text does not confirm it.",
    "untested": "It is a regularity of the training text. `eval` tests it on other text, and `intervene` in the model.",
}


@dataclass
class Example:
    """A passage where an edge's source and target fire. Spans are character offsets into `text`."""

    text: str
    source_span: tuple[int, int]
    target_span: tuple[int, int]
    source_activation: float
    target_activation: float
    below_threshold: bool
    origin: str = "held-out text"  # or "new text", or "the store NAME"


@dataclass
class Edited:
    """One passage of a causal test, without the edit and with it."""

    before: Example
    after: Example


@dataclass
class GroupCounts:
    support: int
    documents: int
    lift_within: float | None


@dataclass
class Recurrence:
    """The whole selection in one other run."""

    run: str
    matched_share: float  # of the selected edges' features that have a counterpart there
    delayed: int  # selected edges that recur there
    instantaneous: int
    delayed_by_chance: float | None = None  # that would, with the targets of other edges
    instantaneous_by_chance: float | None = None
    delayed_supported: int | None = None  # whose counterparts hold in that run's held-out text, with a weight or not
    instantaneous_supported: int | None = None
    delayed_compared: int | None = None  # the edges that the counts above are out of
    instantaneous_compared: int | None = None
    not_weighed: int | None = None  # the others
    judged_by: Literal["total effect", "weight"] = "weight"  # the delayed ones
    delayed_by_weight: int | None = None  # that recur by their direct weight
    matched_correlation: float | None = None  # of the two whole dictionaries, paired one to one
    matched_on: Literal["held-out text", "shared text"] | None = None
    outdated: bool = False  # as a counterpart's


@dataclass
class Counterpart:
    """One edge in one other run. docs/evidence.md defines the fields."""

    run: str  # its folder's name
    recurs: bool | None  # None if it was not weighed
    reason: str | None  # why it does not
    strength_ratio: float | None  # its strength there, over its strength here
    chance: float
    _: KW_ONLY
    key: str | None = None
    source: int | None = None
    source_layer: int | None = None
    source_label: str | None = None
    source_correlation: float
    target: int | None = None
    target_layer: int | None = None
    target_label: str | None = None
    target_correlation: float
    lift: float | None = None
    supported: bool | None = None
    context_share: float | None = None
    verdict: Verdict | None = None
    recurs_by_weight: bool | None = None
    total_effect_ratio: float | None = None  # where it is judged by that
    outdated: bool = False  # that run has been replaced since, or an earlier release may have misjudged it


@dataclass
class Relay:
    """A feature through which an edge's source reaches its target."""

    feature: str
    label: str | None
    share: float  # of the total effect: that of the paths on which it comes last before the target


@dataclass
class Head:
    """An attention head that carries an edge from the source's token to later ones."""

    layer: int
    head: int
    via: Literal["query", "key", "value"]
    share: float  # of the edit's effect on the target
    swapped_share: float | None = None  # the same when it is really swapped. Only the top head has it

    def __str__(self) -> str:
        return f"{self.layer}.{self.head} by {self.via} ({self.share:.0%})"


@dataclass(kw_only=True)
class CausalTest:
    effect: float | None = None  # what the source adds to the target's activation, summed over the lags
    effect_low: float | None = None
    effect_high: float | None = None
    p_value: float | None = None  # corrected for the number of edges that were tested together
    verdict: Verdict | None = None
    mode: Mode | None = None
    reason: str | None = None  # why it is inconclusive, or fails
    tested_documents: int | None = None
    effect_share: float | None = None  # `effect` over the target's activation with no edit
    beats_other_feature: bool | None = None  # whether removing another feature at the same token does less
    edited: Edited | None = None
    least_effect: float | None = None  # the share of the target that a pass must lie beyond
    error_rate: float | None = None
    # With the text fixed.
    heads: list[Head] | None = None
    why_no_heads: str | None = None  # where some blocks on the way cannot be split into heads
    prediction_kl: float | None = None  # how far the edit moves the next token's distribution, within the edge's lags
    predicts: list[str] | None = None  # the tokens whose probability the source raises most there


@dataclass
class Edge(CausalTest, NamedEnds):
    """Source -> target, `lag_low` to `lag_high` tokens later. Its own test is the first sound one in `tests`."""

    kind: Literal["delayed", "instantaneous"]
    source: int
    target: int
    lag: int
    weight: float
    strength: float
    # From `aggregate`.
    support: int | None = None
    lift: float | None = None
    overlap: float | None = None
    _: KW_ONLY
    repeated_share: float | None = None
    lag_low: int = -1
    lag_high: int = -1
    source_layer: int | None = None  # in a run with several sites
    target_layer: int | None = None
    share: float | None = None  # in a circuit: `weight`, over the target's mean activation at its firings
    t: float | None = None
    worth: float | None = None  # in a circuit: the predicted effect through its target, in nats a token
    weighed: bool = True
    total_effect: float | None = None  # of a delayed edge of B, by every path. It is in the units of `strength`
    # From `probe`.
    source_label: str | None = None
    target_label: str | None = None
    examples: list[Example] = field(default_factory=list)
    # From `explain`: the model that wrote each label, if one did.
    source_label_by: str | None = None
    target_label_by: str | None = None
    # From `eval`.
    lift_low: float | None = None
    lift_high: float | None = None
    documents: int | None = None
    phrase_share: float | None = None
    lift_within: float | None = None
    general: bool | None = None
    why_not_general: str | None = None
    supported: bool | None = None
    doubts: list[str] = field(default_factory=list)
    groups: dict[str, GroupCounts] = field(default_factory=dict)
    partial_correlation: float | None = None
    beyond_token: bool | None = None
    context_share: float | None = None
    token_lift: float | None = None
    halves: int | None = None
    survives_shuffling: bool | None = None
    correlation: float | None = None  # of an edge of M: the plain one, of its two features
    correlation_rank: int | None = None  # the target's, among the features that the source is most correlated with
    # From `compare`.
    recurs: int | None = None
    compared_runs: int | None = None
    counterparts: list[Counterpart] = field(default_factory=list)
    # From `intervene`.
    tests: dict[str, CausalTest] = field(default_factory=dict)
    through_kl: float | None = None  # in a circuit: its effect on the next token through its target, in nats a token
    through_kl_low: float | None = None
    through_kl_high: float | None = None
    through_predicts: list[str] | None = None  # the tokens that it raises in that way
    family: int | None = None  # shared by edges that are one mechanism. 1 is the family of most worth
    # From them all.
    needs_retest: list[str] = field(default_factory=list)  # "eval", "compare" or modes, whose results are not sound
    finding: str = ""  # a key of FINDINGS. A table may give TOO_LITTLE, which no other field tells
    extra: dict[str, Any] = field(default_factory=dict)  # the columns of any other table

    def __post_init__(self) -> None:
        if self.lag_low < 0:
            self.lag_low = self.lag_high = self.lag
        self.tests = {mode: self.tests[mode] for mode in MODES if mode in self.tests}
        if self.tests:
            sound = [mode for mode in self.tests if mode not in self.needs_retest]
            self.adopt_test((sound or list(self.tests))[0])
        self.finding = self._finding()

    def adopt_test(self, mode: str) -> None:
        """Make that mode's test the edge's own."""
        for one in fields(CausalTest):
            setattr(self, one.name, getattr(self.tests[mode], one.name))

    def _finding(self) -> str:
        for mode, test in self.tests.items():
            if test.verdict == "pass" and mode not in self.needs_retest:
                return CARRIED if mode == "patch" or self.source_layer != self.target_layer else WRITTEN
        if self.source_layer != self.target_layer:
            return "not confirmed" if self.tests else "predicted" if self.weighed else "not weighed"
        if not (self.weighed or self.tests or self.supported):
            return "not weighed"
        if self.supported is None:
            return "not confirmed" if self.tests.keys() - self.needs_retest else "untested"
        if "eval" in self.needs_retest:
            return "untested"
        if self.supported:
            return OF_THE_TEXT
        return TOO_LITTLE if self.finding == TOO_LITTLE else "not supported"

    @property
    def lags(self) -> str:
        return lags_name(self.lag_low, self.lag_high)

    @property
    def key(self) -> str:
        """As --edge takes it."""
        return f"{self.source_name}:{self.target_name}:{self.lags}"

    @property
    def is_of_m(self) -> bool:
        """Such an edge shows that two features overlap, and nothing may word it as a cause."""
        return not self.lag_high and self.source_layer == self.target_layer

    @property
    def recurrence(self) -> str | None:
        """What `compare` found, as every table words it."""
        if self.recurs is None:
            return None
        found = f"recurs in {self.recurs}/{self.compared_runs}" if self.compared_runs else "not weighed elsewhere"
        return f"{found}, outdated" if "compare" in self.needs_retest else found

    def standing(self, mode: str) -> str | None:
        """That mode's verdict, as every table words it."""
        if mode not in self.tests:
            return None
        return f"{self.tests[mode].verdict}{', needs a new test' if mode in self.needs_retest else ''}"


COLUMNS = frozenset(one.name for one in fields(Edge))
