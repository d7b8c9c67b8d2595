"""Progress on standard error: a bar on a terminal, and plain periodic lines in a batch log."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.table import Column
from rich.text import Text

from tempsae.base.progress import Event

from .escaping import lines, literal
from .terminal import figure, text

LOG_SECONDS = 15.0


def _status(stage: Task) -> str:
    """Its rate counts from its first event, so resumed work does not inflate it."""
    done, total, elapsed = stage.completed, stage.total, stage.elapsed or 0
    parts = [f"{done:,}/{total:,}" if total else f"{done:,}" if done else ""]
    if done > stage.fields["first"] and elapsed > 0.05:
        rate = (done - stage.fields["first"]) / elapsed
        parts.append(f"{figure(rate)}/s")
        if total:
            parts.append(f"in {_clock(elapsed)}" if stage.finished else f"{_clock((total - done) / rate)} left")
    return ", ".join(part for part in (*parts, stage.fields.get("detail")) if part)


class _Status(ProgressColumn):
    def render(self, task: Task) -> Text:
        return text(_status(task), "dim")


class Meter:
    """Shows events. A step costs no drawing, however often they come."""

    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console, self._logged = console, 0.0
        self._has_bar = console.is_terminal and not console.is_dumb_terminal and not console.quiet
        self._stages: dict[str, Task] = {}  # they may alternate, as a stream's reading and training do
        columns = TextColumn("{task.description}", markup=False), BarColumn(16), _Status(Column(no_wrap=True, ratio=1))
        self._bar = Progress(
            *columns, console=console, get_time=clock, transient=True, expand=True, refresh_per_second=4
        )

    def __call__(self, event: Event) -> None:
        if event.kind == "step":
            self._step(event)
        elif event.kind == "warning":
            self._say(Text.assemble(("Warning: ", "bold yellow"), lines(event.text)))
        else:
            self._say(Text(lines(event.text)))

    def close(self) -> None:
        self._bar.live.stop()

    def _step(self, event: Event) -> None:
        stage = self._stages.get(event.text)
        if stage and stage.finished and event.done >= stage.completed and event.total == stage.total:
            return
        is_new = stage is None or stage.finished or event.done < stage.completed
        if stage and is_new:
            self._bar.remove_task(stage.id)
        if stage is None or is_new:
            self._bar.add_task(literal(event.text), total=event.total, first=event.done, visible=False)
            stage = self._stages[event.text] = self._bar.tasks[-1]
        self._bar.update(stage.id, total=event.total, completed=event.done, detail=event.detail)
        for other in self._bar.tasks:
            other.visible = other is stage and not stage.finished
        now = self._bar.get_time()
        if self._has_bar and not stage.finished:
            self._bar.start()
        elif is_new or stage.finished or now - self._logged >= LOG_SECONDS:
            self._logged, status = now, _status(stage)
            self._say(text(f"{event.text}: {status}" if status else event.text), "dim")

    def _say(self, line: Text, style: str | None = None) -> None:
        self._console.print(line, style=style, soft_wrap=True)


@contextmanager
def showing(console: Console, debug: bool) -> Iterator[Meter]:
    """A meter that also shows Python's warnings, except libraries' notices to their programmers."""
    meter = Meter(console)

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if debug or not isinstance(message, DeprecationWarning | FutureWarning):
            meter(Event("warning", str(message)))

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            yield meter
        finally:
            meter.close()


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
