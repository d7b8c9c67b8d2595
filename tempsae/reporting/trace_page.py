"""A trace as one offline page: arcs over the tokens, and the same in a table. It holds no script."""

from collections import defaultdict
from html import escape
from importlib import resources
from itertools import accumulate
from pathlib import Path
from string import Template
from unicodedata import east_asian_width

from tempsae.artifacts import files
from tempsae.prompt.records import UNREADABLE, Contribution, Firing
from tempsae.reporting.spelling import visible
from tempsae.version import __version__

_CELL, _PAD = 9.7, 8  # pixels: a character's width, and the space round a token
_FEATURES = 5  # shown for each token


def write(
    out: Path, tokens: list[str], firings: list[Firing], edges: list[Contribution], masked: list[int], graph: str = ""
) -> None:
    """`graph` is HTML to put first."""
    # A token that only continues a character is drawn with the one that began it.
    holder = list(accumulate((at if token else 0 for at, token in enumerate(tokens)), max))
    shown = [visible(token) for token in tokens]
    at_token = defaultdict(list)
    for firing in firings:
        at_token[holder[firing.position]].append(firing)

    def end(position: int, feature: str, label: str | None) -> str:
        return (
            f"<td><small>{position}</small> <code>{escape(shown[holder[position]])}</code> {_name(feature, label)}</td>"
        )

    edge_rows = (
        f"<tr>{end(edge.source_position, edge.source_name, edge.source_label)}"
        f"<td>+{edge.lag} <small>{_heads(edge)}</small></td>"
        f"{end(edge.target_position, edge.target_name, edge.target_label)}"
        f"<td>{edge.contribution:.3g}</td><td>{edge.target_activation:.3g}</td></tr>"
        for edge in edges
    )

    def features(position: int) -> str:
        strongest = (f"{_name(one.name, one.label)} {one.activation:.2g}" for one in _top(at_token[position]))
        return " ".join(f'<span class="firing">{one}</span>' for one in strongest) or f"<small>{UNREADABLE}</small>"

    token_rows = (
        f"<tr><td><small>{position}</small></td><td><code>{escape(text)}</code></td><td>{features(position)}</td></tr>"
        for position, text in enumerate(shown)
        if text and (at_token[position] or position in masked)
    )
    template = Template((resources.files(__package__) / "trace.html").read_text(encoding="utf-8"))
    parts = {
        "graph": graph,
        "arcs": _arcs(shown, holder, edges, masked),
        "edges": "\n".join(edge_rows),
        "tokens": "\n".join(token_rows),
    }
    files.write_bytes(out, template.substitute(parts, version=__version__).encode())


def _heads(edge: Contribution) -> str:
    return ", ".join(map(str, edge.heads[:2]))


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
    base = 40 + 0.75 * max((_rise(start, stop) for start, stop, _ in arcs), default=0)
    drawn = []
    for (start, stop, adds), found in arcs.items():
        top, x1, x2 = base - _rise(start, stop) - 8 * (not adds), start + 3, stop - 3
        said = "\n".join(_said(edge) for edge in found)
        curve = f"M{x1:.0f},{base:.0f} C{x1:.0f},{top:.0f} {x2:.0f},{top:.0f} {x2:.0f},{base - 6:.0f}"
        drawn.append(
            f'<g class="arc {"adds" if adds else "takes"}" tabindex="0"><title>{escape(said)}</title>'
            f'<foreignObject width="100%" height="30"><p>{escape(_said(found[0]))}</p></foreignObject>'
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
    return f'<svg width="{max(left[-1], 700):.0f}" height="{base + 34:.0f}" aria-label="Arcs">{"".join(drawn)}</svg>'


def _rise(start: float, stop: float) -> float:
    return 20 + 7 * (stop - start) ** 0.55


def _said(edge: Contribution) -> str:
    ends = ((edge.source_name, edge.source_label), (edge.target_name, edge.target_label))
    return " → ".join(f"{visible(label or '')} #{feature}" for feature, label in ends) + f": {edge.contribution:.3g}"
