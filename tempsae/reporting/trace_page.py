"""A trace as one offline page: its diagram, its tables, and arcs over the tokens. It holds no script."""

from collections import defaultdict
from html import escape
from itertools import accumulate
from unicodedata import east_asian_width

from tempsae.prompt.records import UNREADABLE, Contribution, Firing, Trace
from tempsae.reporting import diagram_page, trace_diagram, trace_tables
from tempsae.reporting.spelling import quoted, visible

_CELL, _PAD = 9.7, 8  # pixels: a character's width, and the space round a token
_FEATURES = 5  # shown for each token
_ARCS = (
    "An arc joins an earlier feature to a later one that it accounts for, and is as thick as its contribution. Blue "
    "adds and red takes away. Point at an arc, or reach it with Tab, for its names. Faint tokens are not read. "
)
_BY_RELATIONS = "A contribution is the relations' prediction, and no test of cause."
_BY_REMOVAL = "A contribution is what the later feature loses when the earlier one is really removed."


def page(trace: Trace) -> bytes:
    # A token that only continues a character is drawn with the one that began it.
    holder = list(accumulate((at if token else 0 for at, token in enumerate(trace.tokens)), max))
    shown = [visible(token) for token in trace.tokens]
    method = _BY_RELATIONS if all(firing.layer is None for firing in trace.features) else _BY_REMOVAL
    sections = [
        *map(diagram_page.table, trace_tables.of_edits(trace) + trace_tables.of_predictions(trace)),
        f"<h2>Contributions</h2><p>{_ARCS}{method}</p>",
        f'<div class="wide arcs">{_arcs(shown, holder, trace.edges, trace.masked)}</div>',
        f'<div class="wide">{_edge_table(shown, holder, trace.edges)}</div>',
        f"<h2>The strongest features at each token</h2>{_token_table(shown, holder, trace)}",
    ]
    title = f"What {quoted(trace.predictions[0].token)} rests on"
    return diagram_page.page(title, trace_diagram.diagram(trace), sections)


def _edge_table(shown: list[str], holder: list[int], edges: list[Contribution]) -> str:
    def end(position: int, feature: str, label: str | None) -> str:
        token = escape(shown[holder[position]])
        return f"<td><small>{position}</small> <code>{token}</code> {_name(feature, label)}</td>"

    rows = (
        f"<tr>{end(edge.source_position, edge.source_name, edge.source_label)}"
        f"<td>+{edge.lag} <small>{', '.join(map(str, edge.heads[:2]))}</small></td>"
        f"{end(edge.target_position, edge.target_name, edge.target_label)}"
        f"<td>{edge.contribution:.3g}</td><td>{edge.target_activation:.3g}</td></tr>\n"
        for edge in edges
    )
    heads = "".join(f"<th>{head}</th>" for head in ("Source", "Lag", "Target", "Contribution", "Target's activation"))
    return f'<table id="contributions"><tr>{heads}</tr>{"".join(rows)}</table>'


def _token_table(shown: list[str], holder: list[int], trace: Trace) -> str:
    at_token = defaultdict(list)
    for firing in trace.features:
        at_token[holder[firing.position]].append(firing)

    def features(position: int) -> str:
        strongest = (f"{_name(one.name, one.label)} {one.activation:.2g}" for one in _top(at_token[position]))
        return " ".join(f'<span class="firing">{one}</span>' for one in strongest) or f"<small>{UNREADABLE}</small>"

    rows = (
        f"<tr><td><small>{position}</small></td><td><code>{escape(text)}</code></td><td>{features(position)}</td></tr>"
        for position, text in enumerate(shown)
        if text and (at_token[position] or position in trace.masked)
    )
    return f"<table>{''.join(rows)}</table>"


def _top(firings: list[Firing]) -> list[Firing]:
    return sorted(firings, key=lambda one: -abs(one.activation))[:_FEATURES]


def _name(feature: str, label: str | None) -> str:
    return f"<bdi>{escape(visible(label or ''))}</bdi> <small>#{feature}</small>"


def _arcs(shown: list[str], holder: list[int], edges: list[Contribution], masked: list[int]) -> str:
    """One arc for each two tokens and sign, as thick as its contributions' sum."""
    cells = (sum(2 if east_asian_width(character) in "WF" else 1 for character in text) for text in shown)
    widths = [count and count * _CELL + _PAD for count in cells]
    left = [0.0, *accumulate(widths)]
    middle = [left[at] + widths[at] / 2 for at in holder]
    arcs = defaultdict(list)
    for edge in edges:
        arcs[middle[edge.source_position], middle[edge.target_position], edge.contribution > 0].append(edge)
    sizes = {key: abs(sum(edge.contribution for edge in found)) for key, found in arcs.items()}
    base = 10 + 0.75 * max((_rise(start, stop) for start, stop, _ in arcs), default=0)
    drawn, names = [], []
    for number, ((start, stop, adds), found) in enumerate(arcs.items()):
        top, x1, x2 = base - _rise(start, stop) - 8 * (not adds), start + 3, stop - 3
        sign, said = "adds" if adds else "takes", [escape(_said(edge)) for edge in found]
        # The names lie outside the drawing, which may be wider than the screen.
        names.append(
            f"<style>.arcs:has(#arc-{number}:hover) #names-{number}, "
            f".arcs:has(#arc-{number}:focus):not(:has(.arc:hover)) #names-{number} {{ display: block }}</style>"
            f'<div id="names-{number}" class="names {sign}">{"".join(f"<p>{line}</p>" for line in said)}</div>'
        )
        curve = f"M{x1:.0f},{base:.0f} C{x1:.0f},{top:.0f} {x2:.0f},{top:.0f} {x2:.0f},{base - 6:.0f}"
        drawn.append(
            f'<g id="arc-{number}" class="arc {sign}" tabindex="0" aria-describedby="names-{number}">'
            f'<path class="reach" d="{curve}"/><path d="{curve}" '
            f'stroke-width="{1 + 4 * sizes[start, stop, adds] / max(sizes.values()):.1f}"/>'
            f'<polygon points="{x2 - 5:.0f},{base - 8:.0f} {x2 + 5:.0f},{base - 8:.0f} {x2:.0f},{base:.0f}"/></g>'
        )
    marked = {holder[position] for edge in edges for position in (edge.source_position, edge.target_position)}
    drawn += (
        f'<g class="token{" marked" * (at in marked)}{" masked" * (at in masked)}">'
        f'<rect x="{left[at] + 1:.0f}" y="{base + 2:.0f}" '
        f'width="{widths[at] - 2:.0f}" height="28" rx="4"/>'
        f'<text x="{middle[at]:.0f}" y="{base + 22:.0f}">{escape(text)}</text></g>'
        for at, text in enumerate(shown)
        if text
    )
    size = f'width="{left[-1]:.0f}" height="{base + 34:.0f}"'
    return f'<svg {size} aria-label="Arcs">{"".join(drawn)}</svg>{"".join(names)}'


def _rise(start: float, stop: float) -> float:
    return 20 + 7 * (stop - start) ** 0.55


def _said(edge: Contribution) -> str:
    ends = ((edge.source_name, edge.source_label), (edge.target_name, edge.target_label))
    return " → ".join(f"{visible(label or '')} #{feature}" for feature, label in ends) + f": {edge.contribution:.3g}"
