"""What is known of a feature. The fields are also the keys of `--json`."""

from dataclasses import dataclass, field

BY_A_MODEL = "\N{DAGGER}"  # before a label that a model wrote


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
    label_score: float | None = None
    layer: int | None = None  # in a run with several sites


@dataclass
class Rule:
    """A feature fires `lag_low` to `lag_high` tokens after one of `tokens`. 0 is on it, and -1 before it."""

    tokens: list[int]
    lag_low: int
    lag_high: int


@dataclass
class Pairing:
    """Each feature's partner in one other run, when `compare` pairs them one to one. Both lists are by node."""

    run: str
    partners: list[str | None]
    correlations: list[float | None]  # None for a feature that never fires in the text that was compared
    outdated: bool = False


@dataclass
class Partner:
    """One feature's entry in a `Pairing`."""

    run: str
    feature: str | None
    correlation: float | None
    outdated: bool


@dataclass
class FeatureCard:
    """What is known of a feature whichever edges are selected. All but `id` and `fired` come from `probe`."""

    id: int
    fired: int  # tokens at which it was active in the training codes
    label: str | None = None
    label_score: float | None = None  # the held-out correlation of its activation with its rule
    rule: Rule | None = None
    top_tokens: list[tuple[str, int]] = field(default_factory=list)  # by total activation, with their firings
    promotes: list[str] = field(default_factory=list)  # the tokens whose logits its decoder vector raises most
    contexts: list[Context] = field(default_factory=list)  # held out
    layer: int | None = None  # in a run with several sites
    weighed: bool | None = None  # in a circuit's later blocks, whether its sources were weighed
    unexplained: dict[str, float] = field(default_factory=dict)  # by earlier block, the share that its edges leave
    # From `explain`. Its scores are shares of held-out passages judged rightly, where chance is 0.5.
    explanation: str | None = None
    explanation_score: float | None = None
    rule_score: float | None = None  # of `rule`, on the same passages
    scored_passages: int | None = None
    explainer: str | None = None  # the model that wrote the explanation. None if it names a context
    label_by: str | None = None  # that model, if its explanation is the label
    needs_retest: list[str] = field(default_factory=list)  # has "explain" if the stored explanation may not be sound
    partners: list[Partner] = field(default_factory=list)  # from `compare`, one for each other run

    @property
    def is_explained(self) -> bool:
        """Whether its explanation is its label."""
        return self.explanation is not None and self.label in (self.explanation, f"{self.explanation} (weak)")
