"""Edges, with their labels and evidence, as the bytes of a CSV or GraphML file."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import networkx as nx

from tempsae.edges import Edge
from tempsae.reporting.naming import Names
from tempsae.version import __version__

_FIRST = ("kind", "source", "target", "lag", "source_label", "target_label")
_EVIDENCE = tuple(field.name for field in fields(Edge) if field.name not in (*_FIRST, "examples"))
COLUMNS = (*_FIRST, *_EVIDENCE, "example", "source_link", "target_link")

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
# What XML cannot hold, and the carriage return, which its parsers turn into a line feed.
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class EdgeFormat:
    content: Callable[[Sequence[Edge], Names], bytes]
    signature: bytes  # what only a file from here holds


def _row(edge: Edge, names: Names) -> dict[str, Any]:
    return {name: getattr(edge, name) for name in (*_FIRST, *_EVIDENCE)} | {
        "example": edge.examples[0].text if edge.examples else None,
        "source_link": names.link(edge.source),
        "target_link": names.link(edge.target),
    }


def _csv(edges: Sequence[Edge], names: Names) -> bytes:
    def cell(value: Any) -> Any:
        """An apostrophe keeps a spreadsheet from running text as a formula."""
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows(map(cell, _row(edge, names).values()) for edge in edges)
    return text.getvalue().encode(errors="backslashreplace")


def _graphml(edges: Sequence[Edge], names: Names) -> bytes:
    def attributes(values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], value) if isinstance(value, str) else value
            for name, value in values.items()
            if value is not None
        }

    graph = nx.MultiDiGraph(written_by=f"tempsae {__version__}")
    for feature in sorted({feature for edge in edges for feature in (edge.source, edge.target)}):
        label = names.label(feature) or str(feature)
        graph.add_node(feature, **attributes({"label": label, "link": names.link(feature)}))
    for number, edge in enumerate(edges):
        row = _row(edge, names) | dict.fromkeys(("source", "target", "source_link", "target_link"))
        graph.add_edge(edge.source, edge.target, f"e{number}", **attributes(row))
    content = io.BytesIO()
    nx.write_graphml_xml(graph, content, named_key_ids=True)
    return content.getvalue()


FORMATS = {
    "csv": EdgeFormat(_csv, ",".join((*_FIRST, "weight", "strength")).encode()),
    "graphml": EdgeFormat(_graphml, b'<data key="written_by">tempsae '),
}
