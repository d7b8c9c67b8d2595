"""A comparison for a paper: each edge's counterpart in each run as a table, and its strength there as a figure."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tempsae.base.errors import InputError
from tempsae.graph.edge import Edge
from tempsae.graph.matching import SAME_EDGE
from tempsae.reporting import edge_files, figures

_OWN = ("key", "kind", "source_label", "target_label")


def table_and_figure(edges: Sequence[Edge], top: int | None) -> list[bytes | None]:
    if len({tuple(one.run for one in edge.counterparts) for edge in edges}) != 1 or not edges[0].counterparts:
        raise InputError("These edges have not all been compared with the same runs. Run `compare` on this selection.")
    rows = [
        {f"edge_{name}": getattr(edge, name) for name in _OWN} | vars(one)
        for edge in edges
        for one in edge.counterparts
    ]
    with figures.styled():
        return [edge_files.rows_as_csv(rows), figures.pdf(_figure(edges, top or figures.PANELS - 1))]


def _figure(edges: Sequence[Edge], count: int) -> Figure:
    """The share that recurs, and then a panel for each of the top edges. The runs are in the order given."""
    edges = [edge for edge in edges if edge.kind == edges[0].kind]
    runs = list(zip(*(edge.counterparts for edge in edges), strict=True))
    names = [
        figures.drawable(own[0].run, 16) + ("\n(outdated)" if any(one.outdated for one in own) else "") for own in runs
    ]
    weighed = [[one for one in own if one.recurs is not None] for own in runs]
    figure, (total, *panels) = figures.grid(1 + len(edges[:count]), 1.7)
    for field, style in (("recurs", "o-"), ("chance", "x:")):
        shares = [np.mean([getattr(one, field) for one in own]) if own else np.nan for own in weighed]
        total.plot(shares, style, color="black", linewidth=1, markersize=3, label=field, clip_on=False)
    total.set_title(f"Of {len(edges)} {edges[0].kind} edges,\nwhere they were weighed", loc="left")
    total.set_ylim(0, 1)
    total.legend(frameon=False)

    for axes, edge in zip(panels, edges, strict=False):
        judged = [one.total_effect_ratio or one.strength_ratio for one in edge.counterparts]
        ratios = [
            np.nan if one.recurs is None else ratio or 0 for one, ratio in zip(edge.counterparts, judged, strict=True)
        ]
        axes.plot(ratios, color=figures.BLUE, linewidth=1)
        for place, one in enumerate(edge.counterparts):
            marker, face = "x" if judged[place] is None else "o", figures.BLUE if one.recurs else "white"
            axes.plot(place, ratios[place], marker, color=figures.BLUE, ms=4, mfc=face)
        axes.axhline(SAME_EDGE, color="grey", linewidth=0.5, linestyle="--")
        axes.set_ylim(np.nanmin([0, *ratios]) - 0.1, np.nanmax([1, *ratios]) + 0.1)
        axes.set_title(figures.title(edge), loc="left")
    for axes in (total, *panels):
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_xlim(-0.5, len(names) - 0.5)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.supxlabel(
        "Total effect in each run, or else strength, as a share of this run's.\n"
        "Filled: it recurs. Cross: it has no counterpart. No mark: it was not weighed there."
        + figures.authors(edges[:count])
    )
    return figure
