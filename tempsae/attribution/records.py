"""What `attribute` finds. The fields are the keys of `--json` and the columns of its files.

A share is the part of the gap that a real swap moves, on the pairs that were not used to choose. `_low` and `_high`
bound its 95% interval.
"""

from dataclasses import dataclass, field

from tempsae.graph.edge import Edge
from tempsae.graph.features import Context
from tempsae.graph.keys import NamedEnds, node_name

LEAST_GAP = 0.2  # nats, for a behaviour


@dataclass
class Skipped:
    where: str  # such as "a.csv, line 7"
    reason: str


@dataclass
class ExamplePair:
    clean: str
    corrupt: str
    answers: list[str]  # the clean one, and the corrupt one if there is one


@dataclass
class Share:
    share: float
    share_low: float
    share_high: float


@dataclass
class Checked(Share):
    """`swapped` is another name for `share`."""

    swapped: float = field(init=False)
    swapped_low: float = field(init=False)
    swapped_high: float = field(init=False)

    def __post_init__(self) -> None:
        self.swapped, self.swapped_low, self.swapped_high = self.share, self.share_low, self.share_high


@dataclass(kw_only=True)
class TaskFeature(Checked):
    layer: int
    id: int
    label: str | None = None
    position: int | None  # where its share is largest: -1 is the prompt's last token, and 0 an answer's first
    positions: list[tuple[int, float]]  # its share, divided among them by the estimates
    tokens: list[str]  # on which it fires where it matters most
    # On the corpus.
    label_score: float | None = None
    fired: int = 0
    contexts: list[Context] = field(default_factory=list)
    link: str | None = None  # to Neuronpedia

    @property
    def name(self) -> str:
        return node_name(self.layer, self.id)


@dataclass(kw_only=True)
class TaskHead(Checked):
    layer: int
    head: int

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.head}"


@dataclass(kw_only=True)
class TaskEdge(Share, NamedEnds):
    """The part of the gap that goes from the source through the target."""

    source_layer: int
    source: int
    target_layer: int
    target: int
    lag: int  # at which most of it does
    source_label: str | None = None
    target_label: str | None = None
    corpus: Edge | None = None  # with a circuit, the same two features over its held-out text


@dataclass(kw_only=True)
class TaskRoute(Share):
    """What moves when only this head sees the swap of this feature."""

    layer: int
    id: int
    head_layer: int
    head: int

    @property
    def source_name(self) -> str:
        return node_name(self.layer, self.id)


@dataclass(kw_only=True)
class Faithfulness(Share):
    """What a block's first `features` move when they are swapped together, beside as many drawn at random."""

    layer: int
    features: int
    random: float
    random_low: float
    random_high: float


@dataclass(kw_only=True)
class TaskBlock(Share):
    """`share` is what all its features move, and `error` what more is moved by swapping its whole activations."""

    layer: int
    error: float
    error_low: float
    error_high: float
    pearson: float | None  # between the estimates and the swaps of its listed features
    listed: float  # the share that those move together
