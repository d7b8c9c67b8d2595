"""The findings, for people: a line as each job ends, and a summary."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from benchmarks.gpu.plan import STAGE_1
from benchmarks.gpu.records import Outcome, Setting
from benchmarks.gpu.timings import PAPER_TOKENS


def line(outcome: Outcome) -> str:
    parts = [
        f"{one.what} {one.found:.2g} {'<=' if one.within else 'is NOT within'} {one.tolerance:g}"
        for one in outcome.differences
    ]
    if speed := outcome.speed:
        parts.append(f"{speed.rate:,.0f} tokens/s")
    status = outcome.status.upper() if outcome.status == "failed" else outcome.status
    return f"{status:8}{outcome.name:20}{outcome.remark}{'; '.join(parts)}"


def summary(outcomes: list[Outcome], setting: Setting) -> Iterator[RenderableType]:
    speeds = {outcome.name: outcome.speed for outcome in outcomes if outcome.speed}
    table = Table("Stage", "Tokens", "Seconds", "Tokens/s", "Busy", "GPU GB", "Host GB", box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for name, speed in speeds.items():
        figures = (f"{speed.tokens:,}", f"{speed.seconds:.1f}", f"{speed.rate:,.0f}")
        busy = "unknown" if speed.busy is None else f"{speed.busy:.0%}"
        peaks = ("-" if peak is None else f"{peak / 1e9:.2f}" for peak in (speed.device_bytes, speed.host_bytes))
        table.add_row(name.removeprefix("time "), *figures, busy, *peaks)
    if speeds:
        yield table
    if STAGE_1 in speeds and not setting.tiny:
        minutes = PAPER_TOKENS / speeds[STAGE_1].rate / 60
        yield f"An estimate from that rate: stage 1 on the paper's 50M tokens would take {minutes:,.1f} minutes."
    for status in ("skipped", "failed"):
        if names := [outcome.name for outcome in outcomes if outcome.status == status]:
            yield f"{status.capitalize()}: {', '.join(names)}."
    passed = sum(outcome.status == "passed" for outcome in outcomes)
    yield f"{passed} of {len(outcomes)} jobs passed on {setting.device}."
