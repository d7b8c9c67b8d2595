"""Tables and progress, as they appear at 80 columns."""

import io
from dataclasses import fields, replace
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console
from tempsae_cli.meter import LOG_SECONDS, Meter
from tempsae_cli.passages import passage
from tempsae_cli.views import view

from tempsae import results
from tempsae.base.progress import Event
from tempsae.graph.edge import CausalTest

RUN = Path("runs/[red]one")
AWKWARD = "[/b]:smile:\n\x1b[2J"
DIRECTION = "The direction is assumed."
EXAMPLE = results.Example("of the United States\nof America", (6, 13), (13, 20), 5.0, 4.0, False)
BARE = [
    results.Edge("delayed", 12, 3071, 1, 0.512, 0.9, 1234, 220.4, 0.1),
    results.Edge("delayed", 7, 8, 12, -0.0312, -0.4, 0, None, 0.1),
    results.Edge("instantaneous", 7, 9, 0, 1.25, 0.6, 15, 22.0, 0.93),
]
LABELLED = [
    replace(BARE[0], source_label="United | 日本語 🙂 naïve | and more", target_label="States", examples=[EXAMPLE]),
    *(replace(edge, source_label=AWKWARD, target_label="be") for edge in BARE[1:]),
]
TEST = CausalTest(mode="steer", effect=0.5, effect_low=-0.1, effect_high=1.1, p_value=2e-5)
TESTED = [
    replace(
        edge,
        **{"lift_low": 150.0, "lift_high": 300.0, "documents": 31, "partial_correlation": 0.2},
        beyond_token=verdict == "pass",
        tests={"steer": replace(TEST, verdict=verdict)} if verdict else {},
    )
    for edge, verdict in zip(LABELLED, ("pass", "fail", None), strict=True)
]
FAINT = results.Feature(7, AWKWARD, 3, 0, 1.0, [], [])
PROBED = results.ProbeResult(RUN, LABELLED, DIRECTION, [FAINT], 50, 3.0, "held-out text", 9.0)
EVALUATED = results.EvalResult(
    **{field.name: 0.25 for field in fields(results.EvalResult)}
    | {"path": RUN, "edges": TESTED * 30, "direction": DIRECTION, "tokens": 5000, "documents": 40}
    | {"ce_recovered": None, "split_half_overlap": 84, "against": [results.Recurrence("other", 0.5, 70, 20)]}
)
STEPS = {
    "extract": results.ExtractResult(RUN, 10, 100_000, None, True),
    "train": results.TrainResult(RUN, 100_000, 5123.4, 100, 0, 0.84, 0.01),
    "aggregate": results.AggregateResult(RUN, BARE, DIRECTION),
    "probe": PROBED,
    "eval": EVALUATED,
    "report": results.Written(RUN / "report.html"),
}
COUNTS = {"tested": 2, "passed": 1, "failed": 1, "inconclusive": 0, "samples": 32}
INTERVENED = results.InterveneResult(RUN, TESTED, DIRECTION, mode="steer", error_rate=0.05, least_effect=0.05, **COUNTS)
INFO = results.InfoResult(RUN, "store", 1, False, {"tokens": 100_000, "settings": {"model": AWKWARD}})
ONE = results.RunResult(RUN, [results.Point({}, STEPS)])
GRID = results.RunResult(RUN, [results.Point({"train.seed": seed}, STEPS) for seed in (123, 456)])


def drawn(result, width=80):
    console = Console(file=io.StringIO(), width=width, force_terminal=False)
    console.print(view(result))
    return console.file.getvalue()


def row(shown, word):
    return next(line for line in shown.splitlines() if word in line).split()


@pytest.mark.parametrize("width", [30, 80, 200])
def test_every_view_fits(width):
    for result in (*STEPS.values(), INTERVENED, INFO, ONE, GRID):
        shown = drawn(result, width)
        assert "\x1b" not in shown and all(cell_len(line) <= width for line in shown.splitlines())


def test_aggregate_shows_every_figure_and_the_direction_under_m():
    shown = drawn(STEPS["aggregate"])
    assert row(shown, "3071") == ["12", "3071", "1", "0.512", "0.900", "1,234", "220", "untested"]
    assert row(shown, "-0.031")[-3:] == ["0", "-", "untested"]
    assert shown.index("(M)") < shown.index("0.930") < shown.index(DIRECTION)


def test_probe_shows_text_as_text_and_marks_faint_features():
    shown = drawn(PROBED, 120)
    assert "7*[/b]:smile:\\n\\x1b[2J" in shown and "never passed the threshold" in shown
    assert "日本語 🙂 naïve" in shown and "of the« United»« States»\\nof America" in shown


def test_failing_edges_show_as_failing_with_all_their_figures():
    shown = drawn(INTERVENED, 120)
    assert row(shown, "States")[-10:] == ["1", "0.512", "0.900", "1,234", "220", "+", "model", "writes", "it", "pass"]
    assert row(shown, "-0.400")[-1] == "FAIL" and "effect 0.500 (-0.100 to 1.10)" in shown


def test_why_there_are_no_heads_is_said_once_wherever_heads_would_be():
    test = replace(TEST, verdict="pass", heads=[], why_no_heads="No heads are given for block 1.")
    edges = [replace(edge, verdict="pass", tests={"steer": test}) for edge in LABELLED[:2]]
    of_one_pair = results.ShowResult(RUN, edges, DIRECTION, features=[], weights={"12:3071": [0.0, 0.5]})
    for result in (replace(INTERVENED, edges=edges), results.AggregateResult(RUN, edges, DIRECTION), of_one_pair):
        assert drawn(result).count(test.why_no_heads) == 1


def test_a_recipe_ends_on_the_top_labelled_edges_and_the_report():
    shown = drawn(ONE)
    assert shown.index("Explained variance") < shown.index("the top 20 of 60") < shown.index("States")
    assert shown.count("States") == 10 and "Cross-entropy" not in shown
    assert "runs/[red]one/report.html" in shown.splitlines()[-1]
    assert row(drawn(GRID), "456") == ["1", "456", "0.840", "0.010", "0.250"]


def test_a_long_example_keeps_both_of_its_marks():
    example = replace(EXAMPLE, text="語" * 100 + "A" + "-" * 100 + "B" + "語" * 100)
    shown = passage(replace(example, source_span=(100, 101), target_span=(201, 202)), 40, coloured=False)
    assert shown.cell_len <= 40 and "«A»" in shown.plain and "«B»" in shown.plain


def test_a_log_gets_periodic_plain_lines_with_the_rate_since_resuming():
    console, now = Console(file=io.StringIO(), force_terminal=False), 0.0
    meter = Meter(console, lambda: now)
    for done in range(5000, 6001):
        now = (done - 5000) * LOG_SECONDS / 750
        meter(Event("step", "Training", done, 6000, "loss [1]"))
    meter(Event("step", "Training", 6000, 6000))
    meter(Event("warning", "The text ran out."))
    assert console.file.getvalue().splitlines() == [
        "Training: 5,000/6,000, loss [1]",
        "Training: 5,750/6,000, 50.0/s, 0:05 left, loss [1]",
        "Training: 6,000/6,000, 50.0/s, in 0:20, loss [1]",
        "Warning: The text ran out.",
    ]


def test_a_terminal_gets_a_bar_and_its_cursor_back(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    console = Console(file=io.StringIO(), force_terminal=True)
    meter = Meter(console)
    meter(Event("step", "Training", 5, 10))
    meter.close()
    shown = console.file.getvalue()
    assert "━" in shown and "5/10" in shown and shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
