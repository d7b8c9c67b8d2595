"""What a user may ask of one prompt, and how its edits are spelled."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from tempsae.base.errors import InputError
from tempsae.settings.base import About, Settings

_EDIT = re.compile(r"(?P<feature>(?:\d{1,4}/)?\d{1,9})(?:@(?P<position>-?\d{1,9}))?(?:=(?P<value>.+))?")


class AskedEdit(NamedTuple):
    spelled: str  # with its flag
    feature: str
    position: int | None  # None is every one
    value: float


@dataclass(kw_only=True)
class PromptOptions(Settings):
    answer: Annotated[
        Sequence[str],
        About("Explain this next word, in place of the likeliest. It may be repeated.", verbatim=True),
    ] = ()
    remove: Annotated[
        Sequence[str],
        About("Set a feature to 0: FEATURE@POSITION, or FEATURE for every token. Positions count from 0, or -1 back."),
    ] = ()
    set: Annotated[Sequence[str], About("Give a feature an activation, as FEATURE@POSITION=VALUE.")] = ()
    top: Annotated[int, About("Contributions to keep, the largest first.", least=1)] = 20
    min_lag: Annotated[
        int, About("Keep contributions from this many tokens back and more. A circuit also has 0.", least=0)
    ] = 1
    self_edges: Annotated[bool, About("Also list a feature following itself.")] = False
    removals: Annotated[
        int | None,
        About("The most removals to try. By default all, unless that is over a minute's work. 0 tries none.", least=0),
    ] = None

    def __post_init__(self) -> None:
        several = self.remove if isinstance(self.remove, list | tuple) else [self.remove]
        self.remove = [str(one) for one in several]  # in Python, a run's feature is a number
        super().__post_init__()

    def check(self) -> None:
        super().check()
        self.asked_edits()
        if "" in self.answer:
            raise InputError("--answer is empty. Give the word to explain.")

    def asked_edits(self) -> list[AskedEdit]:
        return [*map(_removal, self.remove), *map(_setting, self.set)]


def _removal(text: str) -> AskedEdit:
    if not (match := _EDIT.fullmatch(text.strip())) or match["value"]:
        raise InputError(f"--remove must be FEATURE or FEATURE@POSITION, as in 12, 3/12 or 3/12@-1, not {text!r:.80}.")
    position = int(match["position"]) if match["position"] else None
    return AskedEdit(f"--remove {match[0]}", match["feature"], position, 0.0)


def _setting(text: str) -> AskedEdit:
    if (match := _EDIT.fullmatch(text.strip())) and match["position"] and match["value"]:
        with suppress(ValueError):
            if math.isfinite(value := float(match["value"])):
                return AskedEdit(f"--set {match[0]}", match["feature"], int(match["position"]), value)
    raise InputError(f"--set must be FEATURE@POSITION=VALUE, as in 12@4=2.5 or 3/12@-1=2.5, not {text!r:.80}.")
