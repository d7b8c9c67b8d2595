"""How the core reports what it is doing: through one callback, and never by printing.

Without a listener, warnings go to Python's `warnings` and everything else is dropped.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """For a `step`, `text` names a stage that is `done` of `total` along; otherwise it is a sentence."""

    kind: Literal["step", "note", "warning"]
    text: str
    done: int = 0
    total: int | None = None
    detail: str = ""


def _only_warn(event: Event) -> None:
    if event.kind == "warning":
        warnings.warn(event.text, stacklevel=3)


_listener: ContextVar[Callable[[Event], None]] = ContextVar("listener", default=_only_warn)


@contextmanager
def listen(callback: Callable[[Event], None]) -> Iterator[None]:
    """Send every event to `callback` for the length of a `with` block."""
    token = _listener.set(callback)
    try:
        yield
    finally:
        _listener.reset(token)


def step(stage: str, done: int, total: int | None = None, detail: str = "") -> None:
    _listener.get()(Event("step", stage, done, total, detail))


def counted(stage: str, items: Iterable[T], total: int, size: Callable[[T], int] = lambda _: 1) -> Iterator[T]:
    """The same items, with a step once the caller is done with each."""
    done = 0
    for item in items:
        yield item
        step(stage, done := done + size(item), total)


def note(text: str) -> None:
    _listener.get()(Event("note", text))


def warn(text: str) -> None:
    _listener.get()(Event("warning", text))
