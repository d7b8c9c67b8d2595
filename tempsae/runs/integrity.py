"""Whether a stored row is one that tempsae wrote. A misspelt key would otherwise lose a result, or crash a view."""

from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from tempsae.artifacts import files
from tempsae.base.errors import InputError
from tempsae.graph.edge import MODES, Edge, Recurrence
from tempsae.graph.features import FeatureCard, Pairing
from tempsae.graph.keys import Nodes
from tempsae.runs.tables import Row

# Tables that have only the columns of their record, each with those that every row has. Others may add their own.
_REQUIRED: dict[str, tuple[str, ...]] = {
    "counts": (),
    "held-out": (),
    "controls": (),
    "correlation": (),
    "recurrence": ("recurs",),
    "passages": ("examples",),
    "through": ("through_kl",),
    "families": ("family",),
    "cards": ("id", "fired"),
    **{str(mode): ("tests",) for mode in MODES},
}
_ANY_EDGE = {"kind": "delayed", "source": 0, "target": 0, "lag": 1, "weight": 0.0, "strength": 0.0}
_ANY_CARD = {"id": 0, "fired": 0}


def check_key(nodes: Nodes, key: str) -> None:
    _require(nodes.key_name(nodes.key(key)) == key)


def check_row(nodes: Nodes, folder: str, table: str, row: Row) -> None:
    if folder == "work":
        _require(table != "doubts" or "doubt" in row.values)
        for totals in row.values.get("against", ()) if table == "figures" else ():
            _require(_is_within(totals, files.as_record(totals, Recurrence, Path())))
        if table == "pairings":
            pairings = files.as_record(row.values.get("counterparts"), list[Pairing], Path())
            _require(all(len(one.partners) == len(one.correlations) == len(nodes) for one in pairings))
        return
    if folder == "evidence":
        check_key(nodes, row.key)
        edge = files.as_record(_ANY_EDGE | row.values, Edge, Path())
        _require(table not in _REQUIRED or _is_within(row.values, edge))
    else:
        nodes.number(row.key)
        card = files.as_record(_ANY_CARD | row.values, FeatureCard, Path())
        _require(table not in _REQUIRED or row.values.keys() <= vars(card).keys())
    _require(all(column in row.values for column in _REQUIRED.get(table, ())))


def _is_within(stored: Any, read: Any) -> bool:
    """Whether reading kept every key that was stored, at any depth."""
    if isinstance(stored, dict):
        kept = vars(read) if is_dataclass(read) else read
        return all(name in kept and _is_within(value, kept[name]) for name, value in stored.items())
    return not isinstance(stored, list) or all(map(_is_within, stored, read))


def _require(holds: bool) -> None:
    if not holds:
        raise InputError("A row does not hold what tempsae wrote.")
