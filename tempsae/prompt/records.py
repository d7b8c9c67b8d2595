"""What `trace` finds. The fields are the keys of `--json`.

An *effect* is what a word's log odds, log(p / (1 - p)), lose when something is really removed.
"""

from dataclasses import dataclass, field
from typing import Literal

from tempsae.graph.edge import Head
from tempsae.graph.keys import NamedEnds, node_name

UNREADABLE = "not read: a first token, a special one or an attention sink"


@dataclass
class AtToken:
    """One feature at one token."""

    position: int
    id: int
    label: str | None
    layer: int | None = field(default=None, kw_only=True)  # in a circuit

    @property
    def name(self) -> str:
        return node_name(self.layer, self.id)

    @property
    def place(self) -> tuple[int | None, int, int]:
        return self.layer, self.position, self.id


@dataclass
class Firing(AtToken):
    activation: float
    from_earlier: float = 0.0  # the sum of the contributions to it from earlier tokens
    answer_effect: float | None = None  # on the first of the predictions, if its removal was tried


@dataclass(kw_only=True)
class SwappedHead(Head):
    """What is lost when this head alone sees a removal, at the token that is read. `via` is the largest of the last
    three, in which only that input of the head sees it."""

    effect: float
    by_query: float
    by_key: float
    by_value: float


@dataclass(kw_only=True)
class Contribution(NamedEnds):
    """What an earlier firing adds to a later one: by removal in a circuit, and by the relations within a block."""

    source: int
    target: int
    lag: int
    source_position: int
    target_position: int
    contribution: float  # `weight` x `source_activation`
    weight: float
    source_activation: float
    target_activation: float
    source_label: str | None
    target_label: str | None
    source_layer: int | None = None  # in a circuit
    target_layer: int | None = None
    heads: list[SwappedHead] = field(default_factory=list)  # in a circuit, those that carry it

    @property
    def source_place(self) -> tuple[int | None, int, int]:
        return self.source_layer, self.source_position, self.source

    @property
    def target_place(self) -> tuple[int | None, int, int]:
        return self.target_layer, self.target_position, self.target


def contribution(source: Firing, target: Firing, amount: float) -> Contribution:
    return Contribution(
        source=source.id,
        target=target.id,
        lag=target.position - source.position,
        source_position=source.position,
        target_position=target.position,
        contribution=amount,
        weight=amount / source.activation,
        source_activation=source.activation,
        target_activation=target.activation,
        source_label=source.label,
        target_label=target.label,
        source_layer=source.layer,
        target_layer=target.layer,
    )


@dataclass(frozen=True)
class Remainder:
    """What is no feature: a token's embedding, or what a block's dictionary fails to reconstruct at a token."""

    kind: Literal["embedding", "error"]
    position: int
    layer: int | None = None  # of an error, in a circuit


@dataclass
class Inflow:
    """What a firing on a path loses when an embedding or an error is removed."""

    source: Remainder
    target: Firing
    contribution: float


@dataclass
class Predicted:
    """A next token after a trace's text. Each list of effects runs from the largest down."""

    id: int
    token: str
    probability: float
    sources: list[tuple[Firing, float]] = field(default_factory=list)  # each block's largest
    heads: list[list[SwappedHead]] = field(default_factory=list)  # for each source, those that bring it to the word
    errors: list[tuple[Remainder, float]] = field(default_factory=list)
    embeddings: list[tuple[Remainder, float]] = field(default_factory=list)


@dataclass
class FeatureChange(AtToken):
    """Its activation without the user's edits, and with them."""

    before: float
    after: float


@dataclass
class TokenChange:
    """A next token's probability without the user's edits, and with them."""

    id: int
    token: str
    before: float
    after: float


@dataclass
class AttentionChange:
    """A head's attention from the last token to each position, without the user's edits and with them."""

    layer: int
    head: int
    moved: float  # the share of its attention that goes elsewhere
    before: list[float]
    after: list[float]

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.head}"

    @property
    def positions(self) -> list[int]:
        """The token that loses the most attention, and the one that gains the most."""
        gains = [after - before for before, after in zip(self.before, self.after, strict=True)]
        return [gains.index(min(gains)), gains.index(max(gains))]


@dataclass(kw_only=True)
class Trace:
    """With edits, all but `unedited` and each `before` is of the edited model."""

    text: str  # as the model reads it
    tokens: list[str]  # they join up to `text`. Of several that share a character, the first holds it.
    spans: list[tuple[int, int]]  # each token's whole characters in `text`
    features: list[Firing]  # every one, by position and then by activation
    edges: list[Contribution]
    masked: list[int]  # the positions that the dictionary cannot read, and which so have no features
    predictions: list[Predicted] = field(default_factory=list)
    paths: list[Contribution] = field(default_factory=list)  # that lead to the predictions' sources
    inflows: list[Inflow] = field(default_factory=list)  # into those sources and paths
    removals: int = 0  # of firings, errors and embeddings, that were really made
    shortlisted: bool = False  # whether others were left untried
    caveats: list[str] = field(default_factory=list)  # what was not measured, and why
    # With edits.
    edits: list[FeatureChange] = field(default_factory=list)
    unedited: list[Predicted] = field(default_factory=list)
    next_tokens: list[TokenChange] = field(default_factory=list)
    changed_features: list[FeatureChange] = field(default_factory=list)  # at later blocks
    changed_heads: list[AttentionChange] = field(default_factory=list)

    def token(self, position: int) -> str:
        """Its whole characters."""
        return self.text[slice(*self.spans[position])]
