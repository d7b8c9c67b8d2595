"""The options that decide which edges are selected."""

from dataclasses import dataclass
from typing import Annotated, Literal

from tempsae.settings import common
from tempsae.settings.base import About, Settings


@dataclass(kw_only=True)
class SelectionOptions(Settings):
    always_recorded = "top min_lag self_edges rank min_count"

    top: Annotated[int, About("Edges of each kind to select.", least=1)] = common.TOP
    min_lag: Annotated[int, About("Pool over lags of this many tokens and more.", least=1)] = 1
    self_edges: Annotated[bool, About("Also rank a feature following itself.")] = False
    rank: Annotated[
        Literal["standardised", "raw"], About("Rank by weight x sd of source / sd of target, or by weight.")
    ] = "standardised"
    min_count: Annotated[int, About("Rank only features that fired this often in the training codes.", least=0)] = 100
