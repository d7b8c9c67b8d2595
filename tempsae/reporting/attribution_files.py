"""An attribution's folder: each part as a CSV file, a LaTeX table and a vector figure, and the whole as JSON."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tempsae.artifacts import files, folders
from tempsae.reporting import attribution_diagram, diagram_drawing, diagram_page, figures, latex, shared_folder
from tempsae.reporting import attribution_tables as tables
from tempsae.reporting.attribution_result import AttributeResult, Part
from tempsae.reporting.edge_files import rows_as_csv
from tempsae.reporting.figures import BLUE, RED, WIDTH
from tempsae.reporting.short import Short

_TABLE_ROWS = 20  # on a page
_WRAPPED = {"Label": 0.3, "Tokens": 0.17, "Source": 0.19, "Target": 0.19, "On the corpus": 0.27}  # widths, of the line
_USERS_TEXT = ("Label", "Tokens", "Source", "Target")


def kind_for(folder: Path) -> folders.Kind:
    """An attribution, which leaves alone whatever `export` has written in this folder."""
    spared = "".join(f"(?!{re.escape(name)})" for name in shared_folder.exported(folder))
    return replace(folders.ATTRIBUTION, contents=f"{spared}(?:{folders.ATTRIBUTION.contents})")


def write(result: AttributeResult) -> None:
    contents = {f"{part}.csv": rows_as_csv(rows) for part in get_args(Part) if (rows := result.rows(part))}
    for part, table in tables.short(result).items():
        if table.rows:
            contents[f"{part}.tex"] = _latex(part, table, tables.method(result, latex.escaped).replace("95%", "95\\%"))
            contents[f"{part}.pdf"] = _figure(result, part)
    contents |= _mechanism(result) if result.behaviour else {}
    for name, content in contents.items():
        files.write_bytes(shared_folder.path_for_attribute(result.path, name), content)
    folders.write_manifest(result.path, folders.ATTRIBUTION, vars(result) | {"finished": True})


def _mechanism(result: AttributeResult) -> dict[str, bytes]:
    diagram = attribution_diagram.diagram(result)
    sections = [diagram_page.table(table) for table in tables.short(result).values() if table.rows]
    return {
        "mechanism.pdf": diagram_drawing.pdf(diagram),
        "mechanism.html": diagram_page.page(f"What carries {result.settings['pairs']}", diagram, sections),
    }


def _latex(part: str, table: Short, method: str) -> bytes:
    def cell(head: str, text: str) -> str:
        if head in _USERS_TEXT:
            return f"\\raggedright {latex.escaped(text)}"
        return "\\raggedright " * (head in _WRAPPED) + text.replace("-", "$-$")

    columns = "".join(f"p{{{_WRAPPED[head]}\\linewidth}}" if head in _WRAPPED else "l" for head in table.heads)
    lines = [" & ".join(map(cell, table.heads, row)) + " \\tabularnewline" for row in table.rows]
    floats = []
    for start in range(0, len(lines), _TABLE_ROWS):
        title = f"More {part}." if start else f"{table.caption} {method}}}\n\\label{{{shared_folder.TASK_LABEL}{part}"
        floating = latex.floating(title, columns, table.heads, "\n".join(lines[start : start + _TABLE_ROWS]))
        floats.append("\\clearpage\n" * bool(start) + floating)
    return latex.document(floats)


def _figure(result: AttributeResult, part: Part) -> bytes:
    with figures.styled():
        if part == "faithfulness":
            figure = _curves(result)
        elif part == "edges":
            names = [
                f"{_named(one.source_name, one.source_label)}\n\N{RIGHTWARDS ARROW} "
                f"{_named(one.target_name, one.target_label)}, lag {one.lag}"
                for one in result.edges
            ]
            figure = _bars(result.edges, names)
            verdicts = figure.axes[0].secondary_yaxis("right")
            verdicts.set_yticks(range(len(names)), [tables.on_corpus(one.corpus) for one in result.edges])
            verdicts.tick_params(length=0)
            figure.axes[0].set_title("Ablation on the corpus", x=1.02, ha="left")
        elif part == "heads":
            figure = _bars(result.heads, [f"Head {one.name}" for one in result.heads])
        else:
            names = [f"{_named(one.name, one.label)}, at {one.position}" for one in result.features]
            figure = _bars(result.features, names)
        method = textwrap.fill(figures.drawable(tables.method(result), 400), 140)
        figure.text(0.01, -0.01, method, size=6, color="#555555", va="top")
        return figures.pdf(figure)


def _named(feature: str, label: str | None) -> str:
    return textwrap.fill(f"{figures.in_the_font(label or '')} #{feature}".lstrip(), 50)


def _bars(records: Sequence[Any], names: list[str]) -> Figure:
    row = 0.15 + 0.12 * max(name.count("\n") for name in names)  # inches
    figure = Figure(figsize=(WIDTH, 0.8 + row * len(records)), layout="constrained")
    axes, rows = figure.subplots(), range(len(records))
    shares, lows, highs = zip(*map(tables.interval, records), strict=True)
    axes.barh(rows, shares, color=[BLUE if share > 0 else RED for share in shares], alpha=0.5)
    axes.hlines(rows, lows, highs, "black", linewidth=0.7)
    axes.axvline(0, color="black", linewidth=0.5)
    axes.set_yticks(rows, names)
    axes.set(xlabel="Share of the gap", ylim=(len(records) - 0.4, -0.6))
    return figure


def _curves(result: AttributeResult) -> Figure:
    figure, panels = figures.grid(len(result.blocks), 2.1)
    figure.set_figwidth(min(WIDTH, 1.3 + 2.6 * len(panels)))
    for axes, block in zip(panels, result.blocks, strict=True):
        points = [one for one in result.faithfulness if one.layer == block.layer]
        counts = [one.features for one in points]
        for name, label, colour in (("share", "first features", BLUE), ("random", "random features", "#777777")):
            share, low, high = ([tables.interval(one, name)[index] for one in points] for index in range(3))
            axes.plot(counts, share, ".-", color=colour, linewidth=1, label=label)
            axes.fill_between(counts, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.axhline(block.share, color=BLUE, linestyle="--", linewidth=0.7, label="all features")
        axes.axhspan(block.share, block.share + block.error, color=RED, alpha=0.12, lw=0, label="dictionary's error")
        axes.set(xscale="log", title=f"Block {block.layer}", xlabel="Features swapped")
        axes.set_xticks(counts, map(str, counts))
        axes.xaxis.set_minor_locator(NullLocator())
    panels[0].set_ylabel("Share of the gap that moves")
    panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure
