"""Results in Python: edges as a data frame, and as a short table in Jupyter and the REPL."""

import html
from collections.abc import Sequence
from typing import Any

import pandas as pd

from tempsae.graph.edge import Edge
from tempsae.reporting import columns
from tempsae.reporting.spelling import clipped, visible

_ROWS = 10  # of a short table
_WIDTH = 24  # of a label in it


def frame(edges: Sequence[Any]) -> pd.DataFrame:
    """The columns of the CSV export, with text as it is."""
    return of_rows([columns.row(edge) for edge in edges])


def of_rows(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=columns.header(rows))
    masks = [name for name in table if pd.api.types.infer_dtype(table[name]) == "boolean"]
    return table.astype(dict.fromkeys(masks, "boolean")).copy()  # so that one with gaps can still choose rows


def grid_frame(points: Sequence[tuple[dict[str, Any], Sequence[Edge]]]) -> pd.DataFrame:
    """The edges of every point of a grid, with a further column for each of the grid's keys."""
    tables = [frame(edges).assign(**{k: [v] * len(edges) for k, v in values.items()}) for values, edges in points]
    return pd.concat(tables, ignore_index=True) if tables else frame([])


def as_text(title: str, edges: Sequence[Any]) -> str:
    table = [_short(edges).to_string(index=False)] if edges else []
    return "\n".join([*map(visible, title.split("\n")), *table, *_rest(edges)])


def as_html(title: str, edges: Sequence[Any]) -> str:
    """The classes keep MathJax from reading a label's dollar signs."""
    lines = "<br>".join(html.escape(visible(line)) for line in title.split("\n"))
    table = _short(edges).to_html(index=False, border=0) if edges else ""
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{lines}</p>{table}<p>{"".join(_rest(edges))}</p></div>'


def _rest(edges: Sequence[Any]) -> list[str]:
    return [f"... and {len(edges) - _ROWS:,} more; .to_frame() has every row and field"] if len(edges) > _ROWS else []


def _short(edges: Sequence[Any]) -> pd.DataFrame:
    rows = [_brief(edge) if isinstance(edge, Edge) else columns.row(edge) for edge in edges[:_ROWS]]
    known = [name for name in columns.header(rows) if any(row.get(name) is not None for row in rows)]
    return pd.DataFrame([{name: _cell(row.get(name)) for name in known} for row in rows])


def _brief(edge: Edge) -> dict[str, Any]:
    names = ("source", "source_label", "lags", "target", "target_label", "strength", "lift", "finding")
    verdicts = {mode: edge.standing(mode) for mode in edge.tests}
    return {name: getattr(edge, name) for name in names} | verdicts


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):g}"
    return "" if value is None else clipped(visible(str(value)), _WIDTH)
