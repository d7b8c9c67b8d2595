"""Results as data frames, and as they print in Jupyter and the REPL."""

from dataclasses import dataclass, replace
from pathlib import Path

from tempsae.graph.edge import Head
from tempsae.reporting.results import WithEdges
from tempsae.results import AggregateResult, Edge, Point, ProbeResult, RunResult, Written
from tests.reporting.records import BEFORE, TESTS

LABEL = "=<b>$x$\n\x1b"
EDGE = Edge("delayed", 1, 2, 3, 0.5, 0.25, source_label=LABEL, examples=[BEFORE] * 5, supported=True, tests=TESTS)
RESULT = ProbeResult(Path("run"), [EDGE, *[Edge("delayed", 4, 5, 1, 1, 1)] * 199], "", [], 7, 3.0, "text", 1.0)


def test_a_frame_has_every_edge_with_its_text_as_it_is():
    frame = RESULT.to_frame()
    assert (len(frame), frame.source_label[0], frame.example[0]) == (200, LABEL, BEFORE.text)
    assert frame[frame.supported].patch_verdict.tolist() == ["pass"]
    assert "lag_low" in AggregateResult(Path("run"), [], "").to_frame()


def test_an_edge_is_told_in_words_and_only_a_pass_has_heads():
    def tested(verdict):
        test = replace(TESTS["patch"], verdict=verdict, heads=[Head(3, 7, "key", 11.42)], predicts=[" than", " "])
        return replace(EDGE, source_label="more", tests={"patch": test})

    edges = [tested("pass"), tested("fail"), tested("inconclusive"), Edge("instantaneous", 4, 5, 0, -1, -1)]
    frame = AggregateResult(Path("run"), edges, "").to_frame()
    assert frame.heads.notna().tolist() == frame.patch_heads.notna().tolist() == [True, False, False, False]
    assert frame.story.tolist() == [
        "more #1 -> head 3.7 by key -> #2; the source raises “than”, “ ”",
        *["more #1 -> #2"] * 2,
        "#4 seldom with #5",
    ]


def test_results_print_briefly_and_text_stays_text():
    text, page = repr(RESULT), RESULT._repr_html_()
    assert len(text.splitlines()) == 13 and text.startswith("ProbeResult: ") and "190 more" in text
    assert "=<b>$x$\\n\\x1b" in text and "inconclusive" in text
    assert page.count("<tr") == 11 and "=&lt;b&gt;$x$\\n\\x1b" in page
    assert repr(replace(RESULT, edges=[])).count("\n") == 0


def test_a_recipes_result_gives_each_points_last_edges():
    steps = {"aggregate": replace(RESULT, edges=[]), "probe": RESULT, "report": Written(Path("report.html"))}
    one = RunResult(Path("out"), [Point({}, steps)])
    assert "report: report.html" in repr(one) and len(repr(one).splitlines()) < 20
    grid = RunResult(Path("out"), [Point({"train.seed": seed}, steps) for seed in (1, 2)])
    assert grid.to_frame().groupby("train.seed").size().to_dict() == {1: 200, 2: 200}
    assert repr(grid) == "RunResult in out: 2 points"


def test_edges_of_any_dataclass_will_do():
    @dataclass
    class Arc:
        source: int
        contribution: float

    @dataclass
    class Arcs(WithEdges):
        edges: list[Arc]

        def summary(self):
            return "one arc"

    result = Arcs([Arc(3, 0.12345)])
    assert result.to_frame().to_dict("records") == [{"source": 3, "contribution": 0.12345}]
    assert repr(result).split() == ["Arcs:", "one", "arc", "source", "contribution", "3", "0.123"]
