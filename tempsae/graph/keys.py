"""Nodes, and the keys of the edges between them.

A node is a feature at a site. A run numbers its nodes site by site, and a node's number is its column in the codes.
So the code that counts, ranks and tests edges sees only numbers, however many sites there are. Users and files see
names: `12` in a run with one site, and `3/12` for feature 12 of block 3 in a run with several.

An edge is known by its two nodes and its range of lags, as in `12:34:2-6`.
"""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from tempsae.base.errors import InputError

_NODE = r"(?:(\d{1,4})/)?(\d{1,9})"
_PAIR = re.compile(rf"(?P<source>{_NODE}):(?P<target>{_NODE})(?::(?P<low>\d{{1,9}})(?:-(?P<high>\d{{1,9}}))?)?")


class Key(NamedTuple):
    source: int
    target: int
    lag_low: int
    lag_high: int


class NamedEnds:
    """For a record of two features, their names as users see them."""

    source: int
    target: int
    source_layer: int | None
    target_layer: int | None

    @property
    def source_name(self) -> str:
        return node_name(self.source_layer, self.source)

    @property
    def target_name(self) -> str:
        return node_name(self.target_layer, self.target)


@dataclass
class Link:
    """An edge as the core sees it: its key, and the run's weight for it."""

    kind: Literal["delayed", "instantaneous"]
    source: int
    target: int
    lag: int  # of its largest weight
    weight: float
    strength: float  # weight x sd of source / sd of target
    _: KW_ONLY
    lag_low: int = -1  # by default just `lag`
    lag_high: int = -1
    share: float | None = None  # these three are of a circuit, where `weight` is a sum over the lags
    t: float | None = None
    worth: float | None = None

    def __post_init__(self) -> None:
        if self.lag_low < 0:
            self.lag_low = self.lag_high = self.lag

    @property
    def key(self) -> Key:
        return Key(self.source, self.target, self.lag_low, self.lag_high)

    @property
    def sign(self) -> int:
        """A pair with no weight is taken as positive."""
        return -1 if self.weight < 0 else 1


class Pair(NamedTuple):
    """Two nodes by name, with the first and last lag if those are given."""

    source: str
    target: str
    lags: tuple[int, int] | None = None

    @classmethod
    def parse(cls, text: str) -> "Pair":
        match = _PAIR.fullmatch(text.strip())
        lags = (int(match["low"]), int(match["high"] or match["low"])) if match and match["low"] else None
        if not match or (lags and (lags[0] > lags[1] or lags[0] == 0 < lags[1])):
            raise InputError(
                f"--edge must be SOURCE:TARGET, with :LAG or :LOW-HIGH after it if you like, as in 12:34 or 12:34:2-6, "
                f"not {text!r:.80}."
            )
        return cls(match["source"], match["target"], lags)


def node_name(layer: int | None, feature: int) -> str:
    return str(feature) if layer is None else f"{layer}/{feature}"


def lags_name(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}-{high}"


@dataclass(frozen=True)
class Nodes:
    sizes: Mapping[int | None, int]  # the features at each site, by its block. A run's only site is None.

    def __len__(self) -> int:
        return sum(self.sizes.values())

    def place(self, node: int) -> tuple[int | None, int]:
        """Its block, and its feature's id there."""
        for layer, size in self.sizes.items():
            if node < size:
                return layer, node
            node -= size
        raise IndexError(node)

    def first(self, layer: int | None) -> int:
        """The node of a site's feature 0."""
        return sum(list(self.sizes.values())[: list(self.sizes).index(layer)])

    def name(self, node: int) -> str:
        return node_name(*self.place(node))

    def number(self, name: str | int) -> int:
        """The node that a user names, or a refusal."""
        match, first = re.fullmatch(_NODE, str(name)), 0
        for layer, size in self.sizes.items():
            if match and layer == (match[1] and int(match[1])) and int(match[2]) < size:
                return first + int(match[2])
            first += size
        ranges = (f"{node_name(layer, 0)} to {node_name(layer, size - 1)}" for layer, size in self.sizes.items())
        raise InputError(f"The run has no feature {name!s:.40}. Its features are {', and '.join(ranges)}.")

    def key_name(self, key: Key) -> str:
        return f"{self.name(key.source)}:{self.name(key.target)}:{lags_name(key.lag_low, key.lag_high)}"

    def key(self, name: str) -> Key:
        source, target, lags = Pair.parse(name)
        return Key(self.number(source), self.number(target), *lags or (0, 0))
