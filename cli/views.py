"""What each result looks like on standard error."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tempsae import results
from tempsae.graph.keys import node_name

from .attribution import attributed
from .compared import compared, explained, recurring
from .edges import Edges
from .lookup import Shown
from .terminal import facts, figure, text
from .tracing import traced

RUN_EDGES = 20  # of each kind, at the end of a recipe

# The columns of a grid's table: each heading, and the step and field that fill it.
_GRID_FIGURES = {
    "expl. var.": ("train", "explained_variance"),
    "dead": ("train", "dead_share"),
    "R²": ("eval", "r2"),
    "passed": ("intervene", "passed"),
    "MCC": ("synth", "mcc"),
    "F1 of B": ("synth", "b_f1"),
    "F1 of M": ("synth", "m_f1"),
    "seconds": ("synth", "seconds"),
}


def view(result: object) -> Group:
    return Group(*_parts(result))


def _parts(result: object) -> Iterator[RenderableType]:
    """Long tables come first, so that the figures are still on the screen at the end."""
    match result:
        case results.RunResult(points=[point]):
            yield from _point(point)
        case results.RunResult():
            yield from _grid(result)
        case results.ExtractResult():
            yield text(f"The store holds {result.summary()}.{_peak(result)}")
        case results.TrainResult():
            resumed = f", resumed from step {result.resumed_from_step:,}" if result.resumed_from_step else ""
            yield text(f"Trained on {result.summary()}{resumed}.{_peak(result)}")
        case results.CircuitResult():
            yield text(f"The circuit has {result.summary()}.{_peak(result)}")
        case results.ProbeResult():
            yield from (Edges(result, "example", _faint(result)), Text(), text(f"{result.summary()}."))
        case results.EvalResult():
            yield from (Edges(result, "evidence"), Text(), text(f"On {result.summary()}", "bold"), _eval(result))
        case results.CompareResult():
            yield from compared(result)
        case results.ExplainResult():
            yield from explained(result)
        case results.ShowResult():
            yield Shown(result)
        case results.TraceResult():
            yield from traced(result)
        case results.AttributeResult():
            yield from attributed(result)
        case results.InterveneResult():
            yield from (Edges(result, "test"), Text(), text(f"{result.summary()}."))
        case results.AggregateResult():
            yield from (Edges(result), Text(), text(f"{result.summary()}."))
        case results.SynthResult():
            yield _synth(result)
        case results.InfoResult():
            state = "A finished" if result.finished else "An unfinished"
            yield text(f"{state} {result.kind}, in format {result.format_version}", "bold")
            yield facts(_flattened(result.details))


def _peak(result: results.ExtractResult | results.TrainResult | results.CircuitResult) -> str:
    return f" Peak memory: {result.peak_memory / 1e9:.2f} GB." if result.peak_memory else ""


def _point(point: results.Point) -> Iterator[RenderableType]:
    steps = point.steps
    yield Text()
    yield facts((name, result.summary()) for name, result in steps.items() if name != "report")
    if "synth" in steps:
        yield from (Text(), _synth(steps["synth"]))
    if "eval" in steps:
        yield from (Text(), _eval(steps["eval"]))
    # Each later result carries the labels and the evidence of the earlier ones.
    if ranked := [result for result in steps.values() if isinstance(result, results.AggregateResult)]:
        yield Edges(ranked[-1], faint=_faint(steps["probe"]) if "probe" in steps else (), limit=RUN_EDGES)
    if "report" in steps:
        yield from (Text(), _report(steps["report"].path))


def _grid(result: results.RunResult) -> Iterator[RenderableType]:
    first = result.points[0]
    shown = {heading: source for heading, source in _GRID_FIGURES.items() if source[0] in first.steps}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("index", *(key.split(".")[1] for key in first.values), *shown):
        table.add_column(heading, justify="right", overflow="fold")
    for index, point in enumerate(result.points):
        values = [text(_spelled(value)) for value in point.values.values()]
        figures = [figure(getattr(point.steps[step], field)) for step, field in shown.values()]
        if failed := ("synth" in point.steps and not point.steps["synth"].passed):
            figures[0] = f"FAIL {figures[0]}"
        table.add_row(str(index), *values, *figures, style="red" if failed else None)
    yield from (Text(), table)
    if "report" in first.steps:
        yield from (Text(), _report(result.path / "report.html"))


def _report(path: object) -> Text:
    return Text.assemble("Open ", text(path, "bold"), " to explore every edge.")


def _faint(result: results.ProbeResult) -> set[str]:
    return {node_name(feature.layer, feature.id) for feature in result.features if not feature.above_threshold}


def _eval(result: results.EvalResult) -> Table:
    def phrase(*parts: tuple[str, float | None]) -> str | None:
        return ", ".join(form.format(figure(value)) for form, value in parts if value is not None) or None

    r = result
    rows = {
        "Explained variance": phrase(("{}", r.explained_variance), ("{} unmasked", r.explained_variance_unmasked)),
        "Features": f"{r.l0:.1f} active a token (L0), {r.dead_share:.1%} dead",
        "Cross-entropy recovered": phrase((f"{{}}, on a sample of {r.ce_tokens or 0:,} tokens", r.ce_recovered)),
        "R² of the relations": phrase(("{} from earlier tokens", r.r2), ("{} with M", r.r2_with_m)),
        "R² of baselines": phrase(
            ("{} own past", r.r2_own_past),
            ("{} previous token", r.r2_previous_token),
            ("{} both", r.r2_baselines),
        ),
        "R² added to baselines": phrase(
            ("{}", r.r2_added),
            ("making {}", r.r2_baselines_and_relations),
            ("{} on unrepeated text", r.r2_added_unrepeated),
            ("by a B refitted without M", r.r2_added),
        ),
        "In repeated passages": None if r.repeated_share is None else f"{r.repeated_share:.0%} of held-out tokens",
        "Selected delayed edges": _controls(r.edges),
        "Selected edges of M": _beside_correlation(r),
        "The paper's top 100, in both halves": phrase(
            ("{} delayed", r.split_half_overlap), ("{} instantaneous", r.split_half_overlap_m)
        ),
        "Their strength": phrase(
            ("{} at the 100th edge", r.weakest_top_strength), ("at most {} shuffled", r.shuffled_max_strength)
        ),
    }
    recurrences = [("Edges that recur", f"{other.run}: {recurring(other)}") for other in r.against]
    return facts([*rows.items(), *recurrences])


def _controls(edges: list[results.Edge]) -> str | None:
    if not (delayed := [edge for edge in edges if edge.lag and edge.halves is not None]):
        return None
    both, shuffled = sum(edge.halves == 2 for edge in delayed), sum(bool(edge.survives_shuffling) for edge in delayed)
    return f"of {len(delayed)}, {both} have a weight in both halves, and {shuffled} keep theirs after shuffling"


def _beside_correlation(result: results.EvalResult) -> str | None:
    if not (count := sum(edge.is_of_m for edge in result.edges)):
        return None
    return (
        f"in {result.m_most_correlated} of {count}, the target is just the source's most correlated feature, and in "
        f"{result.m_among_top_three} it is among the top three"
    )


def _synth(result: results.SynthResult) -> Table:
    required = "" if result.min_mcc is None else f" ({'at least' if result.passed else 'BELOW'} {result.min_mcc})"
    return facts(
        [
            ("MCC", f"{result.mcc:.4f}{required}"),
            ("MCC with M = 0", None if result.mcc_without_m is None else f"{result.mcc_without_m:.4f}"),
            ("B", f"F1 {figure(result.b_f1)}, largest error {figure(result.b_error)}"),
            ("M", f"F1 {figure(result.m_f1)}, largest error {figure(result.m_error)}"),
            ("Samples", f"{result.samples:,}, in {figure(result.seconds)} s"),
        ]
    )


def _flattened(details: dict[str, Any], indent: str = "") -> Iterator[tuple[str, str]]:
    for name, value in details.items():
        if isinstance(value, dict):
            yield f"{indent}{name}", ""
            yield from _flattened(value, indent + "  ")
        elif value is not None:
            large = isinstance(value, int) and value >= 10_000
            yield f"{indent}{name}", f"{value:,}" if large else _spelled(value)


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_spelled, value)) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "default" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
