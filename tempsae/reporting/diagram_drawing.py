"""Drawing a `Diagram`, for a page or for print. All lengths are in points."""

import io
import re
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import LoadFlags
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path

from tempsae.reporting import figures
from tempsae.reporting.diagram import Box, Diagram, Placement, lay_out
from tempsae.reporting.spelling import visible

# diagram.html gives each of these a twin for dark mode.
_INK, _QUIET, _RULE = "#1c2128", "#565e69", "#b9bec6"
_FILLS = {"word": "#ffffff", "feature": "#e8f0fd", "error": "#f0f0ee", "head": "#fdf1dc", "answer": "#dff2e6"}
_MARGIN, _PAD, _LEADING, _TIP = 36.0, 3.5, 1.25, 4.0
_WIDEST = 76.0  # of a box's text
_WIDTH = 72 * figures.WIDTH


class _Line(NamedTuple):
    text: str
    size: float
    weight: str = "normal"
    colour: str = _INK

    @property
    def width(self) -> float:
        return sum(_advance(character, self.size, self.weight) for character in self.text)

    def wrapped(self, room: float) -> list["_Line"]:
        """Between words, or within one that is too long for a line."""
        lines = [""]
        for word in re.findall(r"\s*\S+|\s+", self.text):
            if lines[-1] and self._replace(text=lines[-1] + word).width > room:
                lines.append("")
                word = word.removeprefix(" ")
            for character in word:
                if lines[-1] and self._replace(text=lines[-1] + character).width > room:
                    lines.append("")
                lines[-1] += character
        return [self._replace(text=line) for line in lines if line]


@cache
def _advance(character: str, size: float, weight: str) -> float:
    """A character that the font lacks is left to the browser, and may be wider than it is high."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(weight=weight)))
    if not font.get_char_index(ord(character)):
        return 1.3 * size
    font.set_size(size, 72)
    return font.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 65536


def pdf(diagram: Diagram) -> bytes:
    with figures.styled():
        return figures.pdf(_figure(diagram, figures.in_the_font, diagram.caption))


def svg(diagram: Diagram) -> str:
    """An element of a page, which is to hold the caption."""
    with figures.styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser has other fonts
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        _figure(diagram, visible, "").savefig(
            text := io.StringIO(), format="svg", transparent=True, metadata=no_metadata
        )
    return "<svg" + text.getvalue().split("<svg", 1)[1]


def _figure(diagram: Diagram, spelled: Callable[[str], str], caption: str) -> Figure:
    texts = {name: _lines(box, spelled) for name, box in diagram.boxes.items()}
    sizes = {
        name: (max((line.width for line in lines), default=0) + 2 * _PAD, _height(lines) + 2 * _PAD)
        for name, lines in texts.items()
    }
    layout = lay_out(diagram, sizes, _WIDTH - _MARGIN)
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    for row, (bottom, top) in layout.rows.items():
        axes.text(-_MARGIN + 1, (bottom + top) / 2, row.name, va="center", size=6.5, color=_QUIET)

    spans = {}  # each box's bottom and top
    for number, (name, box) in enumerate(diagram.boxes.items()):
        (width, height), x = sizes[name], layout.middles[name]
        bottom = (sum(layout.rows[box.row]) - height) / 2
        spans[name] = bottom, bottom + height
        frame = FancyBboxPatch(
            (x - width / 2, bottom), width, height, "round,pad=0,rounding_size=3", gid=f"box-{number}"
        )
        frame.set(facecolor=_FILLS[box.kind], edgecolor=_RULE, linewidth=0.6, zorder=2)
        frame.set_linestyle("--" if box.kind == "error" else "-")
        axes.add_patch(frame)
        _write(axes, texts[name], x, bottom + height - _PAD, "center")
    _draw_arrows(axes, diagram, layout, spans, sizes)

    room = layout.width - _PAD
    under = _Line(spelled(diagram.text), 7.5).wrapped(room)
    below = _Line(spelled(caption), 6.5, colour=_QUIET).wrapped(room)
    _write(axes, under, layout.width / 2, -8, "center")
    _write(axes, below, 0, -14 - _height(under), "left")
    low, high = -16 - _height(under + below), max(top for _, top in layout.rows.values()) + 1
    axes.set(xlim=(-_MARGIN, layout.width), ylim=(low, high))
    axes.set_axis_off()
    figure.set_size_inches((layout.width + _MARGIN) / 72, (high - low) / 72)
    return figure


def _lines(box: Box, spelled: Callable[[str], str]) -> list[_Line]:
    lines = [_Line(spelled(box.title), 7, "bold"), *(_Line(spelled(line), 6.5, colour=_QUIET) for line in box.lines)]
    room = 2 * _WIDEST if box.kind in ("answer", "head") else _WIDEST
    return [part for line in lines for part in line.wrapped(room)]


def _height(lines: list[_Line]) -> float:
    return _LEADING * sum(line.size for line in lines)


def _write(axes: Axes, lines: list[_Line], x: float, top: float, side: str) -> None:
    for line in lines:
        axes.text(x, top - line.size, line.text, ha=side, size=line.size, weight=line.weight, color=line.colour)
        top -= _LEADING * line.size


def _draw_arrows(
    axes: Axes,
    diagram: Diagram,
    layout: Placement,
    spans: dict[Hashable, tuple[float, float]],
    sizes: dict[Hashable, tuple[float, float]],
) -> None:
    """Each is upright within a row and bends between rows. Those into one box arrive side by side."""
    comes_from = {
        arrow: lanes[-1][1] if lanes else layout.middles[arrow.source]
        for arrow, lanes in zip(diagram.arrows, layout.lanes, strict=True)
    }
    for arrow, lanes in zip(diagram.arrows, layout.lanes, strict=True):
        arriving = sorted(
            (other for other in diagram.arrows if other.target == arrow.target), key=comes_from.__getitem__
        )
        step = min(9, sizes[arrow.target][0] / len(arriving))
        end = layout.middles[arrow.target] + step * (arriving.index(arrow) - (len(arriving) - 1) / 2)
        tip, first, last = spans[arrow.target][0], diagram.boxes[arrow.source].row, diagram.boxes[arrow.target].row
        uprights = [
            (layout.middles[arrow.source], spans[arrow.source][1], layout.rows[first][1]),
            *((x, *layout.rows[row]) for row, x in lanes),
            (end, layout.rows[last][0] - _TIP, tip - _TIP),
        ]
        x, bottom, top = uprights[0]
        points, codes = [(x, bottom), (x, top)], [Path.MOVETO, Path.LINETO]
        for (before, _, left_at), (x, bottom, top) in pairwise(uprights):
            middle = (left_at + bottom) / 2
            points += [(before, middle), (x, middle), (x, bottom), (x, top)]
            codes += [Path.CURVE4] * 3 + [Path.LINETO]
        colour, dashes = (figures.BLUE, "-") if arrow.size > 0 else (figures.RED, "--")
        width = 0.4 + 2 * min(abs(arrow.size), 1)
        axes.add_patch(PathPatch(Path(points, codes), fill=False, color=colour, ls=dashes, lw=width, alpha=0.75))
        half = 1.4 + width / 2
        axes.add_patch(Polygon([(end - half, tip - _TIP), (end + half, tip - _TIP), (end, tip)], color=colour, lw=0))
