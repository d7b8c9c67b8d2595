"""What every kind of source resolves to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Source:
    texts: Callable[[], Iterator[str]]  # starts from the beginning, and may yield blank texts
    identity: dict[str, Any]
    size: int | None  # bytes of text, estimated
    has_fields: bool
    piped: bool = False
    streamed: bool = False
