"""An edge's evidence and causal tests, as the lines below its row."""

from collections.abc import Iterator

from rich.text import Text

from tempsae.graph.edge import CausalTest, Edge

from .passages import passage
from .terminal import figure, text


def evidence_lines(edge: Edge) -> Iterator[Text]:
    yield text("; ".join(_figures(edge)), "dim")
    if found := [f"{name} {counts.support:,}" for name, counts in edge.groups.items() if counts.support]:
        yield text(f"support by group: {', '.join(found)}", "dim")
    yield from counterpart_lines(edge)
    yield from (text(doubt, "yellow") for doubt in edge.doubts)
    if edge.supported and edge.why_not_general:
        yield text(f"Not general: {edge.why_not_general}.", "dim")
    if "eval" in edge.needs_retest:
        yield text("An earlier release made these figures, and they need a new test. Run `eval` again.", "yellow")


def _figures(edge: Edge) -> Iterator[str]:
    if edge.total_effect is not None:
        yield f"total effect {figure(edge.total_effect)}"
    if edge.correlation is not None:
        yield f"plain correlation {figure(edge.correlation)}, the source's number {edge.correlation_rank}"
    if edge.lift_low is not None:
        yield f"lift {figure(edge.lift_low)} to {figure(edge.lift_high)}"
    if edge.lift_within is not None:
        yield f"{figure(edge.lift_within)} within documents"
    if edge.documents is not None:
        yield f"{edge.documents:,} document{'' if edge.documents == 1 else 's'}"
    for share, what in ((edge.phrase_share, "one phrase"), (edge.repeated_share, "repeated")):
        if share is not None:
            yield f"{share:.0%} {what}"
    if edge.partial_correlation is not None:
        yield f"correlation {figure(edge.partial_correlation)} given the token"
    if edge.context_share is not None:
        yield f"context share {edge.context_share:.2f}"
    if edge.token_lift is not None:
        yield f"bare tokens' lift {figure(edge.token_lift)}"
    if edge.recurrence:
        yield edge.recurrence


def counterpart_lines(edge: Edge) -> Iterator[Text]:
    for one in edge.counterparts:
        parts = ["recurs" if one.recurs else str(one.reason)]
        parts.append(f"features correlate {one.source_correlation:.2f} and {one.target_correlation:.2f}")
        ratios = {"total effect": one.total_effect_ratio, "direct strength": one.strength_ratio}
        shares = [f"{ratio:.0%} of its {measure}" for measure, ratio in ratios.items() if ratio is not None]
        if one.key and shares:
            parts.append(f"{one.key} has {', '.join(shares)} and a lift of {figure(one.lift)}")
        if one.verdict:
            parts.append(f"causal test: {one.verdict}")
        if one.outdated:
            parts.insert(0, "outdated, so run `compare` again")
        yield text(f"{one.run}: {'; '.join(parts)}", "yellow" if one.recurs is False or one.outdated else "dim")


def test_lines(test: CausalTest, width: int, coloured: bool) -> Iterator[Text]:
    yield text("; ".join(_outcome(test)), "dim")
    if test.heads and test.verdict == "pass":  # a share of no effect means nothing
        top = test.heads[0]
        swapped = f"; {top.layer}.{top.head} moves {top.swapped_share:.0%} when it is really swapped"
        yield text(f"heads: {', '.join(map(str, test.heads))}{swapped}", "dim")
    if test.prediction_kl is not None:
        raised = "".join(f" «{token}»" for token in test.predicts or ())
        moves = f"moves the prediction by {figure(test.prediction_kl)} nats"
        yield text(f"{moves}, and raises{raised}" if raised else moves, "dim")
    for when, example in vars(test.edited).items() if test.edited else ():
        label = text(f"{when:<6} {figure(example.target_activation):>6}  ", "dim")
        yield label + passage(example, width - label.cell_len, coloured)


def through_lines(edge: Edge) -> Iterator[Text]:
    if edge.through_kl is not None:
        low, kl, high = (millinats(one) for one in (edge.through_kl_low, edge.through_kl, edge.through_kl_high))
        raised = "".join(f" «{token}»" for token in edge.through_predicts or ())
        moves = f"through its target alone, it moves the prediction by {kl} ({low} to {high}) millinats a token of text"
        yield text(f"{moves}, and raises{raised}" if raised else moves, "dim")
    elif edge.through_predicts is not None:
        yield text("through its target: not enough evidence. Add held-out text with `circuit --data`", "dim")


def millinats(nats: float | None) -> str:
    return "-" if nats is None else f"{1000 * nats:.2g}" if nats < 0.01 else f"{1000 * nats:.0f}"


def _outcome(test: CausalTest) -> Iterator[str]:
    if test.effect is not None:
        interval = f"{figure(test.effect_low)} to {figure(test.effect_high)}"
        yield f"effect {figure(test.effect)} ({interval}) summed over the lags, p {figure(test.p_value)}"
    if test.effect_share is not None:
        yield f"{'takes' if test.effect_share < 0 else 'adds'} {abs(test.effect_share):.0%} of the target"
    if test.beats_other_feature is not None:
        yield f"{'beats' if test.beats_other_feature else 'does not beat'} another feature at that token"
    if test.reason:
        yield test.reason
