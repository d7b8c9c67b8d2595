"""An attribution's records as flat rows, for CSV files and data frames."""

from typing import Any

from tempsae.attribution.records import TaskEdge, TaskFeature
from tempsae.reporting import columns

_OF_THE_CORPUS = (
    *("lag_low", "lag_high", "share", "finding", "verdict", "reason", "effect", "effect_low", "effect_high"),
    *("effect_share", "p_value", "tested_documents", "least_effect", "error_rate", "heads", "predicts", "example"),
)


def flat_row(record: Any) -> dict[str, Any]:
    first = [name for name in ("layer", "id", "head", "features", "label") if hasattr(record, name)]
    if isinstance(record, TaskEdge):
        own = {name: value for name, value in vars(record).items() if name != "corpus"}
        corpus = columns.row(record.corpus) if record.corpus else {}
        first = ["source_layer", "source", "target_layer", "target", "lag"]
        return dict.fromkeys(first) | own | {f"corpus_{name}": corpus.get(name) for name in _OF_THE_CORPUS}
    row = dict.fromkeys(first) | columns.row(record)
    if isinstance(record, TaskFeature):
        row["positions"] = "; ".join(f"{share:.4f} at {position}" for position, share in record.positions)
        row["contexts"] = "; ".join(_marked(one.text, *one.span) for one in record.contexts)
    return row


def _marked(text: str, start: int, end: int) -> str:
    return f"{text[:start]}«{text[start:end]}»{text[end:]}"
