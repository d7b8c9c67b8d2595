"""An edge as one flat row, for the CSV, the GraphML and a data frame. The columns follow from its fields."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from tempsae.graph.edge import MODES, CausalTest, Edge, Example, Head
from tempsae.reporting.story import told

# Scripts read these by position, so every other column comes after them.
FIRST = (
    *("kind", "source", "target", "lag", "source_label", "target_label", "weight", "strength", "support", "lift"),
    *("overlap", "lift_low", "lift_high", "documents", "partial_correlation", "beyond_token", "recurs", "effect"),
    *("effect_low", "effect_high", "p_value", "verdict", "example", "source_link", "target_link", "lag_low"),
    *("lag_high", "repeated_share", "mode", "reason", "tested_documents", "effect_share", "beats_other_feature"),
    *("phrase_share", "lift_within", "general", "supported", "doubts"),
)
_NESTED = ("examples", "edited", "groups", "tests", "counterparts", "extra")
_UNEDITED = dict.fromkeys(("before", "before_activation", "after", "after_activation"))


def row(edge: Any) -> dict[str, Any]:
    """Of an `Edge`, any other dataclass, or a row. A nested record gives a column for each of its fields."""
    values = edge if isinstance(edge, dict) else {field.name: getattr(edge, field.name) for field in fields(edge)}
    if isinstance(edge, Edge):
        plain = {name: value for name, value in values.items() if name not in _NESTED}
        values = dict.fromkeys(FIRST) | {mode: _test(edge.tests.get(mode, CausalTest())) for mode in MODES} | plain
        example = next(iter(edge.examples), None)
        values |= {"example": example and example.text, "example_origin": example and example.origin}
        values |= {"heads": _heads(edge), "story": told(edge)}
        values |= edge.extra | {"group": edge.groups}
    return dict(cell for name, value in values.items() for cell in _cells(name, value))


def _test(test: CausalTest) -> dict[str, Any]:
    figures = {name: value for name, value in vars(test).items() if name not in ("mode", "edited")}
    figures["heads"] = _heads(test)
    return figures | (vars(test.edited) if test.edited else _UNEDITED)


def _heads(test: CausalTest) -> list[Head] | None:
    """Only of a pass, since a share of no effect means nothing."""
    return test.heads if test.verdict == "pass" else None


def header(rows: Sequence[dict[str, Any]]) -> list[str]:
    """With no rows, the columns that every edge has."""
    return list(dict.fromkeys(name for one in rows or [row(Edge("delayed", 0, 0, 1, 0, 0))] for name in one))


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Example):
        yield from ((name, value.text), (f"{name}_activation", value.target_activation))
    elif isinstance(value, dict) or is_dataclass(value):
        for key, inner in (value if isinstance(value, dict) else vars(value)).items():
            yield from _cells(f"{name}_{key}", inner)
    else:
        yield name, "; ".join(map(str, value)) if isinstance(value, list | tuple) else value
