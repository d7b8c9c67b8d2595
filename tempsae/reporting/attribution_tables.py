"""An attribution as short tables, for a terminal or a paper."""

from collections.abc import Callable
from typing import Any

from tempsae.attribution.records import TaskEdge, TaskFeature
from tempsae.graph.edge import Edge
from tempsae.reporting.attribution_result import AttributeResult, Part
from tempsae.reporting.short import Short


def method(result: AttributeResult, spelled: Callable[[str], str] = str) -> str:
    """`spelled` is applied to the user's own words."""
    model, pairs = (spelled(result.settings[name]) for name in ("model", "pairs"))
    return (
        f"{model} on {pairs}, with a gap of {result.gap:.2f} nats. Shares of the gap, with "
        f"95% intervals, on {result.held_out_pairs:,} of {result.pairs:,} pairs, which were not used to choose "
        f"(seed {result.settings['seed']})."
    )


def short(result: AttributeResult) -> dict[Part, Short]:
    checked = "Each is really swapped, alone."
    faithfulness = []
    for block in result.blocks:
        for one in (point for point in result.faithfulness if point.layer == block.layer):
            faithfulness.append([str(one.layer), f"first {one.features}", _interval(one), _interval(one, "random")])
        faithfulness.append([str(block.layer), "all", _interval(block), ""])
        faithfulness.append([str(block.layer), "the dictionary's error", _interval(block, "error"), ""])
    features = [
        [one.name, one.label or "", f"{one.position or 0}", _tokens(one), _interval(one)] for one in result.features
    ]
    heads = [[one.name, _interval(one)] for one in result.heads]
    edges = [
        [_end(one, "source"), _end(one, "target"), str(one.lag), _interval(one), on_corpus(one.corpus)]
        for one in result.edges
    ]
    return {
        "features": Short(
            f"Features, as block/id, each at its main position: -1 is the prompt's last token. {checked}",
            ["Feature", "Label", "At", "Tokens", "Swapped"],
            features,
        ),
        "heads": Short(f"Attention heads, as block.head. {checked}", ["Head", "Swapped"], heads),
        "edges": Short(
            "Edges, with their lags in tokens. The last column is ablation on held-out text: its verdict, the share of "
            "the target that is lost, and the number of documents.",
            ["Source", "Target", "Lag", "Share", "On the corpus"],
            edges,
        ),
        "faithfulness": Short(
            "Features swapped together, beside as many drawn at random from those that differ.",
            ["Block", "Features", "Swapped", "Random"],
            faithfulness,
        ),
    }


def on_corpus(edge: Edge | None) -> str:
    if edge is None or edge.verdict is None:
        return "untested"
    if not (edge.effect and edge.effect_share) or edge.effect_low is None or edge.effect_high is None:
        return f"{edge.verdict}, n={edge.tested_documents}"
    low, high = (bound * edge.effect_share / edge.effect for bound in (edge.effect_low, edge.effect_high))
    return f"{edge.verdict}, {edge.effect_share:z.2f} [{low:z.2f}, {high:z.2f}], n={edge.tested_documents}"


def interval(record: Any, name: str = "share") -> tuple[float, float, float]:
    return getattr(record, name), getattr(record, f"{name}_low"), getattr(record, f"{name}_high")


def _interval(record: Any, name: str = "share") -> str:
    return "{:z.3f} [{:z.3f}, {:z.3f}]".format(*interval(record, name))


def _tokens(feature: TaskFeature) -> str:
    return ", ".join(token.strip() or token for token in feature.tokens[:2])


def _end(edge: TaskEdge, end: str) -> str:
    return f"{getattr(edge, f'{end}_name')} {getattr(edge, f'{end}_label') or ''}"
