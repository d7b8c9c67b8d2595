"""Vector figures for a paper: the graph, weight by lag, and the training curves."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import EngFormatter, MaxNLocator

from tempsae.graph.edge import CARRIED, OF_THE_TEXT, WRITTEN, Edge
from tempsae.reporting import curves
from tempsae.reporting.spelling import clipped, label_authors, visible
from tempsae.runs.folder import Run
from tempsae.version import __version__

GRAPH_EDGES = 20  # of each kind, unless a number is asked for
PANELS = 12  # of weight by lag, likewise
WIDTH = 6.5  # inches
_FONT = "DejaVu Sans"  # comes with matplotlib
_STYLE = {
    "text.parse_math": False,  # a label may hold dollar signs
    "font.family": _FONT,
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",  # so that text in a page can be searched and copied
}
BLUE, RED, _PURPLE = "#2b5fc7", "#b5372e", "#8347b8"
_FINDINGS: dict[str, tuple[str, Any]] = {
    CARRIED: ("#136f43", "-"),
    WRITTEN: ("#136f43", "-."),
    OF_THE_TEXT: (BLUE, "--"),
}


def draw(run: Run, edges: Sequence[Edge], top: int | None) -> list[bytes | None]:
    """The three PDFs, with None for one that would be empty."""
    delayed = [edge for edge in edges if edge.lag]
    kinds = {"Delayed": delayed, "Instantaneous": [edge for edge in edges if not edge.lag]}
    panels, logged = (delayed or edges)[: top or PANELS], curves.of_run(run.path)
    weights = run.weights.by_lag([run.nodes.key(edge.key) for edge in panels])
    with styled():
        return [
            pdf(graph({kind: own[: top or GRAPH_EDGES] for kind, own in kinds.items() if own})) if edges else None,
            pdf(weight_by_lag(panels, weights)) if edges else None,
            pdf(training(logged)) if logged else None,
        ]


def styled() -> Any:
    """Draw within it, whatever the caller has set, such as `text.usetex`."""
    return style.context(["default", _STYLE])


def pdf(figure: Figure) -> bytes:
    content = io.BytesIO()
    metadata = {"Creator": f"tempsae {__version__}", "CreationDate": None}
    figure.savefig(content, format="pdf", metadata=metadata, bbox_inches="tight")
    return content.getvalue()


def named(feature: str, label: str | None, most: int) -> str:
    return f"{drawable(label or '', most)} #{feature}".lstrip()


def drawable(text: str, most: int) -> str:
    return clipped(in_the_font(text), most)


def in_the_font(text: str) -> str:
    """A character that the font lacks is spelled out, where it would be an empty box."""
    font = font_manager.get_font(font_manager.findfont(_FONT))
    return visible(text, lambda character: character.isprintable() and font.get_char_index(ord(character)) > 0)


def title(edge: Edge) -> str:
    names = named(edge.source_name, edge.source_label, 20), named(edge.target_name, edge.target_label, 20)
    return ("\nwith " if edge.is_of_m else "\n\N{RIGHTWARDS ARROW} ").join(names)


def authors(edges: Sequence[Edge]) -> str:
    """A further line for a caption, if a model wrote any of the labels."""
    return (note := label_authors(edges)) and f"\n{drawable(note, 200)}"


def graph(kinds: dict[str, list[Edge]]) -> Figure:
    """For each kind, sources on the left and targets on the right, with a row for each edge."""
    heights = [len(edges) + 3 for edges in kinds.values()]
    figure = Figure(figsize=(WIDTH, 0.18 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(kinds), squeeze=False, height_ratios=heights)
    for axes, (kind, edges) in zip(panels.flat, kinds.items(), strict=True):
        _draw_kind(axes, edges)
        axes.set_title(f"{kind} relations" + (", with their lags" if edges[0].lag else ""), fontweight="bold")
    if note := authors([edge for edges in kinds.values() for edge in edges]):
        figure.supxlabel(note)
    return figure


def _draw_kind(axes: Axes, edges: list[Edge]) -> None:
    sources = {edge.source_name: edge.source_label for edge in edges}
    targets = {edge.target_name: edge.target_label for edge in edges}
    edges = sorted(edges, key=lambda edge: list(sources).index(edge.source_name))

    def middle(end: str, feature: str) -> float:
        return float(np.mean([row for row, edge in enumerate(edges) if getattr(edge, f"{end}_name") == feature]))

    order = sorted(targets, key=lambda feature: middle("target", feature))
    left = {feature: middle("source", feature) for feature in sources}
    right = {feature: (place + 0.5) * len(edges) / len(order) - 0.5 for place, feature in enumerate(order)}
    for labels, rows, x, side in ((sources, left, -0.02, "right"), (targets, right, 1.03, "left")):
        for feature, label in labels.items():
            axes.text(x, rows[feature], named(feature, label, 30), ha=side, va="center")

    strongest = max(abs(edge.strength) for edge in edges) or 1.0
    legend = {}
    for row, edge in enumerate(edges):
        colour, dashes = _FINDINGS.get(edge.finding, ("#777777", ":"))
        tested = f" ({edge.mode}: {edge.standing(edge.mode)})" if edge.mode else ""
        if edge.verdict == "fail" and edge.finding not in (CARRIED, WRITTEN):
            colour = RED
        legend[edge.finding + tested] = Line2D([], [], color=colour, ls=dashes)
        start, end = left[edge.source_name], right[edge.target_name]
        points = [(0, start), (0.1, start), (0.1, row), (0.25, row), (0.65, row), (0.6, end), (0.98, end)]
        width = 0.6 + 1.4 * abs(edge.strength) / strongest
        path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 6])
        axes.add_patch(PathPatch(path, fill=False, color=colour, linestyle=dashes, linewidth=width))
        tip = "|" if edge.weight < 0 else "" if edge.is_of_m else ">"
        axes.plot(0.99, end, marker=tip, color=colour, ms=5, mew=1.5)
        if edge.lag:
            box = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
            axes.text(0.25, row, edge.lags.replace("-", "\N{EN DASH}"), ha="center", va="center", bbox=box, size=6.5)
    if any(edge.weight < 0 for edge in edges):
        legend["negative"] = Line2D([], [], color="black", marker="|", markevery=[2], mew=1.5)
    axes.legend(
        legend.values(), legend, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False, numpoints=3
    )
    axes.set(xlim=(-1.1, 2.1), ylim=(len(edges) - 0.2, -0.8))
    axes.set_axis_off()


def weight_by_lag(edges: Sequence[Edge], rows: np.ndarray) -> Figure:
    """`rows` is [edges, tau + 1]. The lags that an edge's evidence covers are darker."""
    figure, panels = grid(len(edges), 1.5)
    for axes, edge, row in zip(panels, edges, rows, strict=True):
        for lag, weight in enumerate(row):
            own = edge.lag_low <= lag <= edge.lag_high
            axes.bar(lag, weight, color=BLUE if lag else _PURPLE, alpha=1 if own else 0.35)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set_title(title(edge), loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    figure.supxlabel("Lag in tokens (0 is M). Dark bars are the edge's own lags." + authors(edges))
    figure.supylabel("Weight")
    return figure


def training(logged: dict[str, list[float]]) -> Figure:
    names = [name for name in curves.TITLES if name in logged]
    figure, panels = grid(len(names), 1.5)
    for axes, name in zip(panels, names, strict=True):
        axes.plot(logged["tokens"], logged[name], color=BLUE, linewidth=1, marker="." * (len(logged[name]) == 1))
        axes.set_title(curves.TITLES[name], loc="left")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("Tokens seen")
    return figure


def grid(count: int, height: float) -> tuple[Figure, list[Axes]]:
    across = min(count, 3)
    down = math.ceil(count / across)
    figure = Figure(figsize=(WIDTH * across / 3, 0.2 + height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]
