"""What of an attribution is drawn: the features and heads that move most of the gap, and the edges between them."""

from collections.abc import Hashable

from tempsae.attribution.records import TaskFeature
from tempsae.reporting import attribution_tables
from tempsae.reporting.attribution_result import AttributeResult
from tempsae.reporting.diagram import Arrow, Box, Diagram, Tier
from tempsae.reporting.spelling import quoted

_LEAST_BOX, _LEAST_ARROW = 0.05, 0.03  # of the gap
_IN_A_BLOCK, _HEADS = 3, 5
_ANSWER = "answer"
_CAPTION = (
    "Each figure is the share of the gap that moves when that part is really swapped. An arrow is as thick as the "
    "share that goes through both its ends, and is dashed where that is negative. Words are those on which a feature "
    "fires, with -1 for the prompt's last position."
)


def diagram(result: AttributeResult) -> Diagram:
    example = result.example
    assert example is not None
    text = f"For example, {quoted(example.clean)} against {quoted(example.corrupt)}"
    found = Diagram(text, f"{_CAPTION} {result.moved()}. {attribution_tables.method(result)}")
    title = " against ".join(map(quoted, example.answers))
    found.boxes[_ANSWER] = Box("answer", Tier(1e9, "Answer"), 0, title, [f"a gap of {result.gap:.2f} nats"])

    features = []
    for block in result.blocks:
        own = [one for one in result.features if one.layer == block.layer and abs(one.share) >= _LEAST_BOX]
        features += own[:_IN_A_BLOCK]
    for one in features:
        lines = [f"{one.name} at {one.position or 0}", f"moves {one.share:.0%}"]
        row = Tier(one.layer, f"Block {one.layer}")
        found.boxes[one.name] = Box("feature", row, one.position or 0, one.label or f"Feature {one.name}", lines)
    for edge in result.edges:
        _join(found, edge.source_name, edge.target_name, edge.share)
    _add_heads(found, result)

    leading_on = {arrow.source for arrow in found.arrows}
    for one in (one for one in features if one.name not in leading_on):
        _join(found, one.name, _ANSWER, one.share)
    _add_words(found, [one for one in features if one.layer == features[0].layer])
    return found


def _add_heads(found: Diagram, result: AttributeResult) -> None:
    for head in (head for head in result.heads[:_HEADS] if abs(head.share) >= _LEAST_BOX):
        routes = [one for one in result.routes if (one.head_layer, one.head) == (head.layer, head.head)]
        earlier = [block.layer for block in result.blocks if block.layer < head.layer] + [one.layer for one in routes]
        routes = [one for one in routes if one.source_name in found.boxes and abs(one.share) >= _LEAST_ARROW]
        lines = [f"moves {head.share:.0%}", *(f"from {one.source_name}: {one.share:.0%}" for one in routes)]
        found.boxes[head.name] = Box(
            "head", Tier(max(earlier, default=-1) + 0.5, "Heads"), 0, f"head {head.name}", lines
        )
        for one in routes:
            _join(found, one.source_name, head.name, one.share)
        _join(found, head.name, _ANSWER, head.share)


def _add_words(found: Diagram, features: list[TaskFeature]) -> None:
    for one in (one for one in features if one.tokens):
        name, position = ("words", one.position, *one.tokens), one.position or 0
        title = " ".join(quoted(token.strip() or token) for token in one.tokens)
        found.boxes[name] = Box("word", Tier(-1, "Words"), position, title, [f"position {position}"])
        _join(found, name, one.name, one.share)


def _join(found: Diagram, source: Hashable, target: Hashable, share: float) -> None:
    if source in found.boxes and target in found.boxes and abs(share) >= _LEAST_ARROW:
        found.arrows.append(Arrow(source, target, share))
