"""The options of `circuit`."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from tempsae.base.errors import InputError
from tempsae.settings import common
from tempsae.settings.base import About, decisive
from tempsae.settings.model import ModelOptions
from tempsae.settings.text import TextOptions


@dataclass
class CircuitSettings(TextOptions, ModelOptions):
    runs: Annotated[common.Locations, About("Runs at two or more blocks of one model, or -.", incidental=True)]
    _: KW_ONLY
    firings: Annotated[int, About("Documents in which each target's sources are weighed.", least=8, most=10_000)] = 32
    all: Annotated[bool, About("Weigh every target, and not only those that hold most of the use of context.")] = False
    target: Annotated[
        Sequence[str],
        About("Weigh just this feature, LAYER/ID, or add it to the circuit that --out names. May be repeated."),
    ] = ()
    context_tokens: Annotated[
        int, About("Held-out tokens on which the gain from context is measured.", least=256, incidental=True)
    ] = 8192
    tokens: Annotated[int, About("The most tokens of --data to hold out beside the runs' own.", least=1)] = 1_000_000
    seed: common.Seed = common.SEED
    exact: common.Exact = False
    out: common.Out = None
    overwrite: common.Overwrite = False

    def check(self) -> None:
        if not self.data:
            self.refuse_changed((*decisive(TextOptions), "tokens"), "without --data")
        if self.all:
            self.refuse_changed(("target",), "beside --all")
        self.targets()

    def targets(self) -> list[tuple[int, int]]:
        """Layers and ids."""
        found = set()
        for name in self.target:
            if not (match := re.fullmatch(r"(\d{1,4})/(\d{1,9})", name.strip())):
                raise InputError(f"--target must be LAYER/ID, as in 3/1532, not {name!r:.80}.")
            found.add((int(match[1]), int(match[2])))
        return sorted(found)
