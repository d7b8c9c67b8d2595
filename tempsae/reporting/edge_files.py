"""Edges, with their labels and evidence, as the bytes of a CSV or GraphML file."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

import networkx as nx

from tempsae.edges import Edge
from tempsae.features.naming import Names
from tempsae.reporting import columns
from tempsae.version import __version__

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
# What XML cannot hold, and the carriage return, which its parsers turn into a line feed.
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")

CSV_SIGNATURE = ",".join(columns.RELEASED[:8]).encode()
GRAPHML_SIGNATURE = b'<data key="written_by">tempsae '


def _row(edge: Edge, names: Names) -> dict[str, Any]:
    return columns.row(edge) | {"source_link": names.link(edge.source), "target_link": names.link(edge.target)}


def as_csv(edges: Sequence[Edge], names: Names) -> bytes:
    def cell(value: Any) -> Any:
        """An apostrophe keeps a spreadsheet from running text as a formula."""
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    rows, text = [_row(edge, names) for edge in edges], io.StringIO()
    writer = csv.DictWriter(text, columns.header(rows))
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_graphml(edges: Sequence[Edge], names: Names) -> bytes:
    def kept(value: Any) -> Any:
        return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], value) if isinstance(value, str) else value

    def attributes(values: dict[str, Any]) -> dict[str, Any]:
        return {kept(name): kept(value) for name, value in values.items() if value not in (None, "")}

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
