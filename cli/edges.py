"""Tables of edges. Each edge is one row, with its example or its evidence on a line below if asked."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from tempsae.graph.edge import CARRIED, FINDINGS, MODES, WRITTEN
from tempsae.reporting.spelling import label_authors
from tempsae.results import AggregateResult, Edge

from .evidence import counterpart_lines, evidence_lines, millinats, test_lines, through_lines
from .passages import SOURCE, TARGET, passage
from .terminal import figure, text

Detail = Literal["example", "evidence", "test", "counterparts"] | None

_TITLES = {"delayed": "Delayed edges (aggB)", "instantaneous": "Instantaneous edges (M)"}
_CIRCUIT_TITLES = {"delayed": "Edges across tokens", "instantaneous": "Edges at one token"}
_FIGURES = ("weight", "strength", "support", "lift", "overlap")
_SPARED_FIRST = (
    "weight",
    "overlap",
    "support",
    "strength",
    "lift",
    "measured",
)  # when labels would have too little room
_LEAST_FEATURE_WIDTH = 18
_LEAST_IN_SUMMARY = 23  # a table cut to its top rows is there for the labels
_INDENT = 6
_RAISED_WIDTH = 14
_MOST_ROWS = 200  # of each kind. --json and the exports have them all.
_VERDICTS = {"pass": Text("pass", "green"), "fail": Text("FAIL", "bold red"), "inconclusive": Text("unclear", "yellow")}


@dataclass
class Edges:
    result: AggregateResult
    detail: Detail = None
    faint: Collection[str] = ()  # features that never passed probe's threshold
    limit: int | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        in_circuit = any(edge.source_layer is not None for edge in self.result.edges)
        for kind, title in (_CIRCUIT_TITLES if in_circuit else _TITLES).items():
            found = [edge for edge in self.result.edges if edge.kind == kind]
            if in_circuit and not found:
                continue
            edges = self._by_family(found)[: self.limit or _MOST_ROWS]
            share = f"the top {len(edges)} of {len(found)}" if len(edges) < len(found) else len(edges) or "none"
            if self.limit and any(edge.family for edge in edges):
                share = f"the best of each of the top {len(edges)} families, among {len(found)} edges"
            yield Text()
            yield Text(f"{title}: {share}", "bold")
            if edges:
                yield from self._rows(edges, console, options)
                for note in self._notes(edges):
                    yield text(note, "dim")

    def _by_family(self, edges: list[Edge]) -> list[Edge]:
        """A family's edges follow its best one. A table that is cut to its top rows has only that one."""
        if not any(edge.family for edge in edges):
            return edges
        families = [self._family(edge) for edge in edges if self._family(edge)[0] is edge]
        families.sort(key=lambda family: -sum(edge.worth or 0 for edge in family))
        return [edge for family in families for edge in family[: 1 if self.limit else None]]

    def _family(self, edge: Edge) -> list[Edge]:
        return [other for other in self.result.edges if other.family == edge.family] if edge.family else [edge]

    def _rows(self, edges: list[Edge], console: Console, options: ConsoleOptions) -> RenderResult:
        # A table's cell cannot span columns, so the lines below each row are put in after it is drawn.
        drawn = console.render_lines(self.table(edges, options.max_width), options, pad=False, new_lines=True)
        header, rows = drawn[: -len(edges)], drawn[-len(edges) :]
        yield from (segment for line in header for segment in line)
        for edge, row in zip(edges, rows, strict=True):
            yield from row
            for below in self._below(edge, options.max_width - _INDENT, console.color_system is not None):
                for line in below.wrap(console, options.max_width - _INDENT):
                    yield Segment(" " * _INDENT)
                    yield line

    def table(self, edges: list[Edge], width: int) -> Table:
        figures = _figures(edges)

        def feature_width() -> int:
            return (width - 1 - sum(_widest(name, cells) + 1 for name, cells in figures.items())) // 2

        labelled = any(edge.source_label or edge.target_label for edge in edges)
        for name in _SPARED_FIRST:
            if labelled and feature_width() < (_LEAST_IN_SUMMARY if self.limit else _LEAST_FEATURE_WIDTH):
                figures.pop(name, None)
        if labelled and "raises" in figures and feature_width() < _LEAST_IN_SUMMARY:
            del figures["finding"]  # in a tested circuit, the verdict says the same
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0 if labelled else (0, 1), pad_edge=False)
        for name in ("source", "target"):
            table.add_column(name, no_wrap=True, max_width=max(feature_width(), 6))
        for name in figures:
            table.add_column(name, justify="left" if name == "raises" else "right", no_wrap=True)
        digits = max(max(len(edge.source_name), len(edge.target_name)) for edge in edges)
        for edge, *cells in zip(edges, *figures.values(), strict=True):
            table.add_row(
                self._feature(edge.source_name, edge.source_label, digits, SOURCE),
                self._feature(edge.target_name, edge.target_label, digits, TARGET),
                *cells,
            )
        return table

    def _feature(self, number: str, label: str | None, digits: int, colour: str) -> Text:
        if label is None:
            return Text(f"{number:>{digits}}", colour)
        mark = "*" if number in self.faint else " "
        return Text.assemble((f"{number:>{digits}}", "dim"), (mark, "yellow"), text(label, colour))

    def _below(self, edge: Edge, width: int, coloured: bool) -> Iterator[Text]:
        if len(family := self._family(edge)) > 1 and family[0] is edge:
            worth = millinats(sum(one.worth or 0 for one in family))
            yield text(f"the best of a family of {len(family)}, worth {worth} in all", "dim")
        if self.detail == "evidence":
            yield from evidence_lines(edge)
        elif self.detail == "counterparts":
            yield from counterpart_lines(edge)
        elif self.detail == "test" and edge.verdict:
            yield from test_lines(edge, width, coloured)
            yield from through_lines(edge)
        elif self.detail == "example" and edge.examples:
            example = edge.examples[0]
            remark = Text(" (below the threshold)" if example.below_threshold else "", "yellow")
            yield passage(example, width - remark.cell_len, coloured) + remark

    def _notes(self, edges: list[Edge]) -> Iterator[str]:
        yield from finding_notes(edges)
        if any(edge.source_name in self.faint or edge.target_name in self.faint for edge in edges):
            yield "* never passed the threshold, so its passages come from weaker activations."
        if any(edge.worth is not None for edge in edges):
            yield "worth: the predicted effect on the prediction, through the target, in millinats a token."
        if any(edge.beyond_token for edge in edges):
            yield "+ still predicts once the source's token is known."
        if self.detail != "evidence" and any(edge.doubts for edge in edges):
            yield "`eval`, `show --edge` and the report give each edge's doubts."
        if edges[0].kind == "instantaneous":
            yield self.result.direction


def finding_notes(edges: list[Edge]) -> Iterator[str]:
    found = {edge.finding for edge in edges}
    yield from (f"{finding}: {meaning}" for finding, meaning in FINDINGS.items() if finding in found)
    passes = (test for edge in edges for test in edge.tests.values() if test.verdict == "pass")  # only they show heads
    yield from dict.fromkeys(test.why_no_heads for test in passes if test.why_no_heads)
    if authors := label_authors(edges):
        yield authors
    if any(set(edge.needs_retest) - {"compare"} for edge in edges):
        yield "retest: An earlier release gave this result by a faulty test. It needs a new test."
    if any("compare" in edge.needs_retest for edge in edges):
        yield "Some counterparts in other runs are outdated. Run `compare` again."


def edge_table(edges: list[Edge], width: int) -> Table:
    """Of edges of one kind, with no title."""
    return Edges(AggregateResult(Path(), edges, "")).table(edges, width)


def _figures(edges: list[Edge]) -> dict[str, list[Text]]:
    """The columns after the two features, without those that would be empty."""
    delayed = edges[0].kind == "delayed"
    columns = {"lag": [Text(edge.lags) for edge in edges]} if delayed else {}
    in_circuit = edges[0].source_layer is not None
    if in_circuit:
        columns["share"] = [Text(_percent(edge.share)) for edge in edges]
    if any(edge.worth is not None for edge in edges):
        columns["worth"] = [Text(millinats(edge.worth)) for edge in edges]
    if in_circuit and any(edge.tests for edge in edges):
        columns["measured"] = [Text(_percent(edge.effect_share)) for edge in edges]
    for name in ("weight",) if in_circuit else _FIGURES:
        if not (delayed and name == "overlap") and any(getattr(edge, name) is not None for edge in edges):
            unknown = name in ("weight", "strength")
            columns[name] = [
                Text(figure(None if unknown and not edge.weighed else getattr(edge, name))) for edge in edges
            ]
    if any(edge.beyond_token for edge in edges):
        columns[""] = [Text("+" if edge.beyond_token else "", "green") for edge in edges]
    columns["finding"] = list(map(_finding, edges))
    for mode in MODES:
        if any(mode in edge.tests for edge in edges):
            columns[mode] = [_verdict(edge, mode) for edge in edges]
    if any(edge.heads for edge in edges):
        columns["head"] = list(map(_top_head, edges))
    if any(edge.through_predicts for edge in edges):
        columns["raises"] = list(map(_raised, edges))
    for name in dict.fromkeys(name for edge in edges for name in edge.extra):
        values = (edge.extra.get(name) for edge in edges)
        columns[name] = [text(figure(value) if isinstance(value, float | None) else value) for value in values]
    return columns


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _top_head(edge: Edge) -> Text:
    """Only of an edge that passes, since a share of no effect means nothing."""
    return Text(f"{edge.heads[0].layer}.{edge.heads[0].head}" if edge.heads and edge.verdict == "pass" else "")


def _raised(edge: Edge) -> Text:
    tokens = (edge.through_predicts or [])[:3] if edge.verdict == "pass" else []
    found = text(" ".join(token.strip(" ") or "\N{OPEN BOX}" for token in tokens))
    found.truncate(_RAISED_WIDTH, overflow="ellipsis")
    return found


def _finding(edge: Edge) -> Text:
    if "eval" in edge.needs_retest and edge.finding == "untested":
        return Text("retest", "yellow")
    if edge.supported and edge.doubts:
        return Text(f"{edge.finding}, but", "yellow")
    return Text(edge.finding, "green" if edge.finding in (CARRIED, WRITTEN) else "" if edge.supported else "dim")


def _verdict(edge: Edge, mode: str) -> Text:
    verdict = _VERDICTS[str(edge.tests[mode].verdict)] if mode in edge.tests else Text("-")
    return Text(f"{verdict.plain}, retest", "yellow") if mode in edge.needs_retest else verdict


def _widest(name: str, cells: list[Text]) -> int:
    return max(len(name), *(cell.cell_len for cell in cells))
