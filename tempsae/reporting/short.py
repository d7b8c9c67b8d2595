"""A short table of plain text, for a terminal, a page or a paper."""

from typing import NamedTuple


class Short(NamedTuple):
    caption: str
    heads: list[str]
    rows: list[list[str]]
