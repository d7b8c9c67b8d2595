"""The options that decide which edges are selected, and that name a selection."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from tempsae.base.errors import InputError
from tempsae.graph.keys import Pair
from tempsae.settings import common
from tempsae.settings.base import About, Features, Settings


@dataclass(kw_only=True)
class SelectionName(Settings):
    name: Annotated[
        str | None, About("A named selection, which is kept beside the others with its own results.", incidental=True)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is None:
            return
        if not re.fullmatch(r"\w[\w.-]{0,63}", self.name) or len(self.name.encode()) > 255:  # it names a folder
            raise InputError(f"--name must be up to 64 letters, digits, dots and dashes, not {self.name!r:.80}.")


@dataclass(kw_only=True)
class SelectionOptions(Settings):
    always_recorded = "top min_lag self_edges rank min_count"

    top: Annotated[int, About("Edges of each kind to select.", least=1)] = common.TOP
    min_lag: Annotated[
        int, About("Use lags of this many tokens and more. In a circuit, 0 admits edges at one token.", least=0)
    ] = 1
    self_edges: Annotated[bool, About("Also rank a feature following itself.")] = False
    rank: Annotated[
        Literal["auto", "general", "standardised", "raw"],
        About(
            "general puts first what holds in many wordings and depends on context, or in a circuit what is worth "
            "most to the prediction. standardised is the paper's: "
            "weight x sd of source / sd of target. raw is by weight. auto is general for sparse codes of text."
        ),
    ] = "auto"
    min_count: Annotated[int, About("Rank only features that fired this often in the training codes.", least=0)] = 100
    source: Annotated[Features, About("Only edges out of this feature. May be repeated.", least=0)] = ()
    target: Annotated[Features, About("Only edges into this feature. May be repeated.", least=0)] = ()
    edge: Annotated[Sequence[str], About("Select just this pair, with or without a weight. May be repeated.")] = ()
    group: Annotated[str | None, About("Rank within the documents of this group of --group-field.")] = None
    against_group: Annotated[str | None, About("Rank what sets --group apart from this group.")] = None

    def check(self) -> None:
        if self.pairs():
            self.refuse_changed(("source", "target", "group", "self_edges", "min_count"), "beside --edge")
        if self.against_group is not None and self.group in (None, self.against_group):
            raise InputError("--against-group needs a --group, and a different one, to compare it with.")

    def pairs(self) -> list[Pair]:
        return list(dict.fromkeys(map(Pair.parse, self.edge)))
