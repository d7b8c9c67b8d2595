"""What `trace` prints."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tempsae.prompt.records import UNREADABLE
from tempsae.reporting import trace_tables
from tempsae.reporting.spelling import quoted
from tempsae.results import TraceResult

from .lookup import captioned, plain_table
from .passages import SOURCE, TARGET
from .terminal import figure, text

_FIRINGS = 3  # for each token


def traced(result: TraceResult) -> Iterator[RenderableType]:
    """What was asked for comes last, where it stays in view."""
    yield _tokens(result)
    if result.edges:
        yield from (Text(), _edges(result))
    elif result.removals:
        yield from (Text(), text("No earlier feature accounts for a later one here."))
    for table in trace_tables.of_predictions(result) + trace_tables.of_edits(result):
        yield from captioned(table)
    for caveat in result.caveats:
        yield from (Text(), text(caveat, "yellow"))


def _tokens(result: TraceResult) -> RenderableType:
    table = plain_table("", "token", "strongest features")
    for position in range(len(result.tokens)):
        firings = [firing for firing in result.features if firing.position == position][:_FIRINGS]
        strongest = (_feature(one.name, one.label, SOURCE) + Text(f" {one.activation:.2g}") for one in firings)
        features = text(UNREADABLE, "dim") if position in result.masked else Text(",  ").join(strongest)
        table.add_row(str(position), text(quoted(result.token(position))), features)
    return table


def _edges(result: TraceResult) -> RenderableType:
    has_heads = any(edge.heads for edge in result.edges)
    table = plain_table("from", "source", "lag", "to", "target", "adds", "of", *["head"] * has_heads)
    for edge in result.edges:
        table.add_row(
            text(quoted(result.token(edge.source_position))),
            _feature(edge.source_name, edge.source_label, SOURCE),
            str(edge.lag),
            text(quoted(result.token(edge.target_position))),
            _feature(edge.target_name, edge.target_label, TARGET),
            figure(edge.contribution),
            figure(edge.target_activation),
            *map(str, edge.heads[:1]),
        )
    return table


def _feature(number: str, label: str | None, colour: str) -> Text:
    return Text.assemble((f"{number} ", "dim"), text(label or "", colour))
