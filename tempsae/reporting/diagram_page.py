"""One offline page that opens with a `Diagram`. It holds no script."""

from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from tempsae.reporting import diagram_drawing
from tempsae.reporting.diagram import Diagram
from tempsae.reporting.short import Short
from tempsae.reporting.spelling import visible
from tempsae.version import __version__


def page(title: str, diagram: Diagram, sections: Sequence[str]) -> bytes:
    """`sections` are HTML."""
    template = Template((resources.files(__package__) / "diagram.html").read_text(encoding="utf-8"))
    return template.substitute(
        version=__version__,
        title=_text(title),
        drawing=diagram_drawing.svg(diagram),
        caption=_text(diagram.caption),
        sections="\n".join(sections),
    ).encode()


def table(short: Short) -> str:
    heads = "".join(f"<th>{_text(head)}</th>" for head in short.heads)
    rows = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>\n" for row in short.rows)
    return f'<h2>{_text(short.caption)}</h2><div class="wide"><table><tr>{heads}</tr>{rows}</table></div>'


def _text(text: str) -> str:
    return escape(visible(text))
