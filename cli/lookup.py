"""What `show` prints."""

import math
from collections.abc import Iterator

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from tempsae.graph.edge import Edge, Example
from tempsae.graph.features import FeatureCard, Partner
from tempsae.graph.keys import node_name
from tempsae.reporting.short import Short
from tempsae.results import ShowResult

from .edges import Edges, edge_table, finding_notes
from .evidence import evidence_lines, test_lines, through_lines
from .passages import SOURCE, passage
from .terminal import facts, figure, text

_BRIEF = 3  # features shown in full; with more, each gets one passage and only its edges out
_BAR = 30
_NOT_WEIGHED = "not weighed. `tempsae circuit RUNS --target {} --out THIS_CIRCUIT` adds them"


class Shown:
    def __init__(self, result: ShowResult) -> None:
        self._result = result

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        result, width, coloured = self._result, options.max_width - 2, console.color_system is not None
        for pair, weights in result.weights.items():
            for edge in (edge for edge in result.edges if f"{edge.source_name}:{edge.target_name}" == pair):
                yield Text()
                yield edge_table([edge], options.max_width)
                yield from evidence_lines(edge)
                for relay in result.relays.get(edge.key, ()):
                    through = f"{relay.share:.0%} of the total effect comes through {relay.feature} "
                    yield text(through, "dim") + text(relay.label or "", SOURCE)
                for mode, test in edge.tests.items():
                    yield from (text(f"{mode}: {edge.standing(mode)}", "bold"), *test_lines(test, width, coloured))
                yield from through_lines(edge)
                yield from (Text("  ") + passage(example, width, coloured) for example in edge.examples)
            bars = _bars(weights, result.responses.get(pair), "0" if "/" in pair else "M")
            yield from (Text(), text(f"Weight of {pair} by lag", "bold"), bars)
        for card in result.features:
            yield from _feature(card, result.edges, len(result.features) > _BRIEF, options.max_width, coloured)
        if result.edges and not (result.features or result.weights):
            yield Edges(result)
        elif result.edges:
            yield from (Text(), *(text(note, "dim") for note in finding_notes(result.edges)))


def _feature(card: FeatureCard, edges: list[Edge], brief: bool, width: int, coloured: bool) -> Iterator[RenderableType]:
    name = node_name(card.layer, card.id)
    yield from (Text(), Text.assemble((f"Feature {name}  ", "bold"), text(card.label or "", "bold cyan")))
    yield facts(
        [
            ("Label's score", None if card.label_score is None else f"{card.label_score:.2f} on held-out text"),
            ("Explanation", card.explanation and _explanation(card)),
            ("Fired", f"{card.fired:,} times in training"),
            ("Fires on", "  ".join(f"«{token}» {count:,}" for token, count in card.top_tokens[:6]) or None),
            ("Sources", _NOT_WEIGHED.format(name) if card.weighed is False else None),
            ("Unexplained", ", ".join(f"{rest:.0%} from block {at}" for at, rest in card.unexplained.items()) or None),
            *((f"In {one.run}", _partner(one)) for one in card.partners),
            ("Promotes", "  ".join(f"«{token}»" for token in card.promotes) or None),
        ]
    )
    for context in card.contexts[: 1 if brief else None]:
        example = Example(context.text, context.span, context.span, context.activation, context.activation, False)
        yield text(f"{figure(context.activation):>7} ", "dim") + passage(example, width - 8, coloured)
    lists = {
        "Leads to": [edge for edge in edges if edge.lag and edge.source_name == name],
        "Follows": [edge for edge in edges if edge.lag and edge.target_name == name and not brief],
        "At the same token": [edge for edge in edges if not edge.lag and name in edge.key.split(":")[:2] and not brief],
    }
    for title, found in lists.items():
        if found:
            yield from (Text(), text(title, "bold"), edge_table(found, width))


def _explanation(card: FeatureCard) -> str:
    author = f", written by the model {card.explainer}," if card.explainer else ""
    stale = ". It needs a new test: run `tempsae explain` with that model again" if card.needs_retest else ""
    return (
        f"«{card.explanation}»{author} scores {card.explanation_score:.2f} on {card.scored_passages} held-out "
        f"passages. The token rule scores {card.rule_score:.2f}, and chance 0.5{stale}"
    )


def _partner(partner: Partner) -> str:
    found = f"its partner is {partner.feature}, at a correlation of {partner.correlation or 0:.2f}"
    if partner.feature is None:
        found = "it never fires in the text that was compared" if partner.correlation is None else "it has no partner"
    return f"{found} (outdated)" if partner.outdated else found


def _bars(weights: list[float], response: list[float] | None, lag_0: str) -> RenderableType:
    """The direct weights, and beside them the total effect by every path, where the run has one."""
    columns = {"direct": weights} | ({"total": response} if response else {})
    if not (largest := max(abs(value) for values in columns.values() for value in values)):
        return text("0 at every lag", "dim")
    table = Table(box=None, padding=(0, 1, 0, 0), show_header=bool(response), header_style="dim")
    table.add_column("lag", justify="right")
    for name in columns:
        table.add_column(name, justify="right")
        table.add_column()
    for lag, values in enumerate(zip(*columns.values(), strict=True)):
        if values[0] or abs(values[-1]) >= largest / _BAR / 2:
            cells: list[RenderableType] = []
            for value in values:
                length = math.ceil(_BAR / len(columns) * abs(value) / largest)
                cells += [figure(value), Text("█" * length, "blue" if value > 0 else "red")]
            table.add_row(str(lag or lag_0), *cells)
    return table


def captioned(short: Short) -> Iterator[RenderableType]:
    table = plain_table(*short.heads)
    for row in short.rows:
        table.add_row(*map(text, row))
    yield from (Text(), text(short.caption, "bold"), table)


def plain_table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
