"""What `compare` and `explain` print."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tempsae.graph.keys import node_name
from tempsae.results import CompareResult, ExplainResult, Recurrence

from .edges import Edges
from .lookup import plain_table
from .terminal import facts, text

_MOST_FEATURES = 400  # --json has them all


def compared(result: CompareResult) -> Iterator[RenderableType]:
    yield from (Edges(result, "counterparts"), Text(), text(f"Of {result.selected()}, these recur", "bold"))
    yield facts((one.run, recurring(one)) for one in result.runs)


def recurring(one: Recurrence) -> str:
    sentences = [
        f"{one.delayed} of {one.delayed_compared} delayed and {one.instantaneous} of {one.instantaneous_compared} "
        f"instantaneous (by chance, {one.delayed_by_chance or 0:.1f} and {one.instantaneous_by_chance or 0:.1f}), "
        f"with {one.matched_share:.0%} of their features matched"
    ]
    if one.judged_by == "total effect":
        sentences.append(
            f"The delayed ones are judged by total effect: by direct weight, {one.delayed_by_weight} recur"
        )
    if one.not_weighed:
        sentences.append(f"{one.not_weighed} more were not weighed there, and are left out")
    sentences.append(
        f"The counterparts of {one.delayed_supported} and {one.instantaneous_supported} hold in its held-out text"
    )
    if (matched := one.matched_correlation) is not None:
        sentences.append(f"The whole dictionaries have a matched correlation of {matched:.2f} on {one.matched_on}")
    return ". ".join(sentences)


def explained(result: ExplainResult) -> Iterator[RenderableType]:
    table = plain_table("feature", "explanation", "by", "score", "token rule", "passages", "label")
    for card in [card for card in result.features if card.explanation][:_MOST_FEATURES]:
        table.add_row(
            node_name(card.layer, card.id),
            text(card.explanation),
            text(f"{card.explainer}, retest", "yellow")
            if card.needs_retest
            else text(card.explainer or "context", "dim"),
            f"{card.explanation_score:.2f}",
            f"{card.rule_score:.2f}",
            str(card.scored_passages),
            Text("this", "green") if card.is_explained else text(card.label or "", "dim"),
        )
    if table.row_count:
        yield from (table, text("A score is the share of held-out passages judged rightly. Chance is 0.5.", "dim"))
    yield text(f"{result.summary()}.")
