"""A circuit's report in headless Chromium: the planted circuit's data, with edges made by hand in every state."""

import json
import re
from copy import deepcopy

import pytest

import tempsae
from tempsae.graph.edge import CausalTest, Counterpart, Edge, Head
from tempsae.reporting import page as report_page
from tempsae.runs.tables import plain
from tests.reporting.browser import CURRENT, LAPTOP, PHONE, ROWS, column, expect, in_sight, lacking, too_wide

MONITOR, SMALL_LAPTOP = {"width": 1920, "height": 1000}, {"width": 1024, "height": 700}
CONTEXT = {
    "gain": 0.43,
    "gain_low": 0.4,
    "gain_high": 0.46,
    "explained": 0.63,
    "dictionary": 0.68,
    "listed_targets": 0.31,
    "listed_edges": 0.22,
    "curve": [
        {"targets": 1, "share": 0.05, "random": -0.01},
        {"targets": 40, "share": 0.29, "random": None},
        {"targets": 400, "share": 0.63, "random": 0.1},
    ],
    "documents": 96,
    "reason": None,
}


def ablation(verdict, share, margin=0.05, **more):
    """Of a target whose activation is 4."""
    effect = {"effect": 4 * share, "effect_low": 4 * (share - margin), "effect_high": 4 * (share + margin)}
    carried = {"heads": [Head(1, 2, "key", 0.9), Head(1, 2, "value", 0.1)], "prediction_kl": 0.2}
    carried |= {"predicts": [" anyway", " nevertheless"]}
    fixed = {"mode": "ablate", "least_effect": 0.05, "tested_documents": 20, "p_value": 0.01}
    return {"ablate": CausalTest(verdict=verdict, effect_share=share, **effect, **carried, **fixed, **more)}


def edge(rank, source, target, share, tests):
    figures = {"lag_low": 2, "lag_high": 6, "source_layer": 0, "target_layer": 2, "share": share, "t": 5.0}
    made = Edge("delayed", source, target, 3, 4 * share, share, support=30, lift=2.5, tests=tests, **figures)
    names = {"source": f"0/{source}", "target": f"2/{target}", "key": f"0/{source}-2/{target}-3"}
    known = {name: value for name, value in plain(made).items() if value is not None}
    return known | names | {"rank": rank, "by_lag": [0, 0, share, share]}


PASSED = edge(1, 2, 8, 0.68, ablation("pass", 0.53))
FAILED = edge(2, 1, 8, 0.2, ablation("fail", 0.01, 0.02, reason="any effect is under 4% of the target's activation"))
NEGATIVE = edge(3, 3, 8, -0.3, ablation("pass", -0.25))
UNSURE = edge(4, 4, 8, 0.1, ablation("inconclusive", 0.08, reason="the effect is not clearly above the least, 5%"))
UNTESTED = edge(5, 5, 7, 5.9, {})
SIBLING = edge(6, 6, 6, 0.4, ablation("pass", 0.4))


@pytest.fixture(scope="module")
def planted(tested_circuit, tmp_path_factory):
    return tempsae.report(tested_circuit, out=tmp_path_factory.mktemp("circuit-page") / "report.html").path


@pytest.fixture
def data(planted):
    """With no worth, families or gain from context, as a circuit of an earlier release has none."""
    found = json.loads(re.search('type="application/json">(.*)</script>', planted.read_text("utf-8"))[1])
    tested = found["selections"][0] | {"edges": deepcopy([PASSED, FAILED, NEGATIVE, UNSURE, UNTESTED, SIBLING])}
    gap = {"step": "intervene", "state": "missing", "what": "causal tests"}
    untested = tested | {"name": "other", "edges": [deepcopy(UNTESTED)], "missing": [gap]}
    for feature in found["features"].values():
        feature["neighbours"] = []
    found["features"]["2/7"] |= {"unexplained": {"0": -2.79}, "weighed": True}
    return found | {"selections": [tested, untested], "entries": 10_158, "context": None}


@pytest.fixture
def told(data):
    """With all that a circuit can say of the prediction."""
    edges = data["selections"][0]["edges"]
    for one, family, worth in zip(edges, [1, 2, 3, None, 2, 1], [5, 0.9, 0.7, 0.1, 0.3, 2], strict=True):
        one |= {"family": family, "worth": worth / 1000}
    edges[0] |= {"through_kl": 0.004, "through_kl_low": 0.003, "through_kl_high": 0.0052, "through_predicts": [" than"]}
    data["features"]["2/5"] |= {"weighed": False, "unexplained": None, "sources": 0}
    return data | {"context": CONTEXT}


@pytest.fixture
def visit(page, tmp_path):
    def go(data, address=""):
        report_page.write(tmp_path / "report.html", data)
        page.goto("about:blank")
        page.goto(f"{(tmp_path / 'report.html').as_uri()}#{address}")

    return go


def row(edge):
    return f"#edges [data-edge='{edge['key']}']"


def found(page):
    return page.locator(ROWS).evaluate_all("rows => rows.map(row => row.dataset.feature)")


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_the_first_screen_says_what_was_found_how_much_it_explains_and_how_to_read_it(page, visit, told, size):
    page.set_viewport_size(size)
    visit(told)
    assert page.title().startswith("How the features of ") and "across blocks 0, 1 and 2" in page.inner_text("h1")
    assert not lacking(
        page.inner_text(".answer"),
        "lists 6 of the circuit's 10,158 edges, as 4 mechanisms",
        "3 of 5 tested edges passed a causal test on held-out text (1 failed, 1 could not be decided). Not tested: 1.",
        "account for 63% of that, and 37% is left unexplained",
        "Untested in the whole circuit: 10,153",
        "#0/2 is feature 2 of block 0",
        "Head 1.2 is attention head 2 of block 1. By key",
        "✓ passed",
    )
    assert page.locator(".answer").evaluate("one => one.getBoundingClientRect().bottom") <= size["height"]
    first = page.locator(".story").first
    assert re.search("river.*head 1.2 by key.*#2/8.*predicts␣than.*2 edges.*worth 7 ", first.text_content())
    first.click()
    assert page.get_attribute(CURRENT, "data-edge") == PASSED["key"] and in_sight(page, CURRENT)


@pytest.mark.parametrize("size", [MONITOR, LAPTOP, SMALL_LAPTOP, PHONE])
def test_every_state_of_an_edge_can_be_read_and_every_view_fits(page, visit, data, size):
    page.set_viewport_size(size)
    visit(data, "view=edges")
    expected = [
        (PASSED, ["✓ ablate", "1.2", "␣anyway", "~68%", "53%"], ["Ablate passes", "1.2 by key90%"]),
        (FAILED, ["✗ ablate", "not confirmed"], ["Ablate fails: any effect is under 4%"]),
        (NEGATIVE, ["✓ ablate", "negative"], ["⊣", "takes 1 from the target", "25% of its activation (20.0% to 30.0%"]),
        (UNSURE, ["? ablate"], ["8% of its activation (3.0% to 13.0%", "clearly beyond 5.0%"]),
        (UNTESTED, ["not tested", "over 100%"], ["Not tested: run tempsae intervene RUN"]),
    ]
    for edge, in_row, in_panel in expected:
        assert not lacking(page.inner_text(row(edge)), *in_row)
        assert page.locator(f"{row(edge)} .of-lift").is_visible()
        page.click(row(edge))
        assert not lacking(page.text_content("#detail"), *in_panel) and not too_wide(page)
        page.click("#detail .close")
    assert column(page, "head") == ["1.2", "", "1.2", "", "", "1.2"] and "590%" not in page.inner_text("#edges")
    assert page.locator("#edges .tokens li").last.bounding_box()["height"] < 30
    for view in ("summary", "graph", "features", "evaluation", "heads"):
        page.click(f"[data-view={view}]")
        assert not too_wide(page), view
        assert not re.search("undefined|NaN|null|Infinity|millinats", page.inner_text("main")), view
    page.reload()
    assert page.inner_text("#heads .chips :checked + span") == "1.2 3"
    heights = page.locator("#heads .tokens li").evaluate_all("all => all.map(one => one.offsetHeight)")
    assert heights and max(heights) < 30  # one line each


def test_every_column_and_figure_is_explained_without_a_mouse(page, visit, told):
    for view in ("features", "edges"):
        visit(told, f"view={view}")
        page.press("#key summary", "Enter")
        meanings = dict(zip(*(page.locator(f"#meanings {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
        assert all(meanings[title] for title in page.locator("#browser th").all_text_contents())
    assert {"✓", "✗", "?", "negative", "family", "not confirmed"} <= meanings.keys()
    for fact in page.locator("#detail > .facts > div").all():
        fact.locator("button").press("Enter")
        assert len(fact.locator("small:visible").inner_text()) > 30


def test_the_evaluation_counts_the_untested_and_draws_the_curve(page, visit, told):
    visit(told, "view=evaluation")
    assert not lacking(
        page.text_content("#evaluation"),
        "Pass ablate3 of 5Fail: 1. Inconclusive: 1. Not tested: 1.",
        "Untested10,153 of 10,158 edges",
        "Measured over predicted0.8",
        "0.43 nats a token (0.4 to 0.46)",
        "Listed edges22%",
        "96 held-out documents",
    )
    heights = {
        name: [float(y) for y in re.findall(r",([\d.]+)", page.get_attribute(f".given-back .of-{name}", "d"))]
        for name in ("share", "random", "dictionary")
    }
    low, middle, high = heights["share"]
    assert (low - middle) / (low - high) == pytest.approx(24 / 58, abs=0.01) and len(heights["random"]) == 2
    assert heights["dictionary"][0] < high < heights["random"][-1]


def test_a_circuit_with_no_figure_says_why(page, visit, data):
    visit(data)
    assert "the circuit explains was not measured" in page.inner_text(".answer")
    reason = "no gain from context to explain"
    nothing = dict.fromkeys(CONTEXT) | {"gain": 0.0, "documents": 96, "reason": reason}
    for view in ("summary", "evaluation"):
        visit(data | {"context": nothing | {"curve": [{"targets": 1, "share": None, "random": None}]}}, f"view={view}")
        text = page.inner_text(f"#{view}")
        assert reason in text.lower() and "account for" not in text and page.locator(".given-back").count() == 0


def test_a_family_is_one_row_that_opens_into_its_members(page, visit, told):
    visit(told, "view=edges")
    shown = page.locator(f"{ROWS}:visible")
    assert shown.locator(".of-worth").all_text_contents() == ["7", "1.2", "0.7", "0.1"]
    assert not lacking(shown.first.inner_text(), "river", "1.2", "#2/8", "␣than", "2 edges", "2 of 2 pass")
    assert "0 of 1 pass, 1 not tested" in shown.nth(1).inner_text()
    shown.first.locator("button").press("Enter")
    assert shown.locator(".of-worth").all_text_contents()[:4] == ["7", "5", "2", "1.2"]
    assert shown.nth(2).locator(".of-predicts").text_content() == ""  # its words are the source's, by every path
    assert not lacking(page.text_content("#detail"), "through the target alone", "by 4 millinats (3 to 5.2)", "␣than")
    visit(told, f"edge={UNTESTED['key']}")
    assert in_sight(page, CURRENT)
    page.click("th.of-worth button")
    assert column(page, "worth") == ["5", "2", "0.9", "0.7", "0.3", "0.1"]


def test_a_feature_gives_figures_that_can_be_read_and_says_what_it_leaves_out(page, visit, told):
    visit(told, "view=features&feature=2/7")
    text = page.inner_text("#detail")
    assert "more than the whole feature" in text and not re.search(r"\d{3}%|Unexplained", text)
    told["features"]["0/2"]["targets"] = 41
    visit(told, "view=features&feature=0/2")
    assert "It has 40 more targets" in page.inner_text("#detail")
    in_panel = page.text_content(f"#detail .contributors [data-opens='{PASSED['key']}']")
    page.click("[data-view=heads]")
    assert page.text_content(f"#heads [data-opens='{PASSED['key']}']") == in_panel == "+2\N{EN DASH}6~68%53% ✓"


def test_a_target_that_was_not_weighed_says_so_and_how_to_weigh_it(page, visit, told):
    for address in ("edge=0/1-2/5-3", "view=features&feature=2/5"):
        visit(told, address)
        assert page.inner_text("#detail .notice .command") == "tempsae circuit RUNS --target 2/5 --out THIS_CIRCUIT"
    assert page.text_content(f"{CURRENT} .of-sources") == "not weighed"
    told["features"]["0/1"]["weighed"] = False
    visit(told, "view=features&feature=0/1")
    assert "first block" in page.inner_text("#detail") and "not weighed" not in page.inner_text("#detail")


def test_a_pair_that_another_run_did_not_weigh_is_left_out_of_the_count(page, visit, data):
    there = Counterpart("seed-2", None, "not weighed there", None, 0, source_correlation=1, target_correlation=1)
    data["selections"][0]["edges"][0] |= {"recurs": 0, "compared_runs": 0, "counterparts": [plain(there)]}
    visit(data, "view=edges")
    assert "not weighed elsewhere" in page.inner_text(CURRENT) and "0/0" not in page.inner_text("#edges")
    assert not lacking(page.text_content("#detail"), "Recursnot weighed there", "seed-2not weighed there")


def test_every_view_follows_a_selection_that_has_no_tests(page, visit, data):
    for view in ("summary", "heads", "evaluation"):
        visit(data, f"view={view}&selection=other")
        text = page.inner_text(f"#{view}")
        assert "not tested" in text and "✓" not in text and "0 of 1" not in text


def test_an_edge_that_is_opened_is_shown_whatever_the_filters_were(page, visit, data):
    visit(data, "view=heads&search=nothing&evidence=ablate-fail&block=1")
    page.locator(f"[data-opens='{PASSED['key']}']").first.click()
    assert in_sight(page, row(PASSED)) and page.input_value("#search") == "" and "evidence" not in page.url
    page.select_option("#evidence", "ablate-fail")
    assert column(page, "rank") == ["2"] and "edge=" not in page.url
    page.go_back()
    expect(page.locator(CURRENT)).to_have_attribute("data-edge", PASSED["key"])


def test_a_search_puts_a_tokens_features_first_and_a_block_can_be_chosen(page, visit, data):
    cards = {
        "0/1": ("The", "The", 900),
        "0/2": ("1 after of", " the", 800),
        "0/3": ("the", " the", 50),
        "1/1": ("␣␣", "  ", 70),
        "1/2": ("␣", " ", 60),
        "1/3": ("2/8", "2/8", 5),
    }
    for name, (label, token, count) in cards.items():
        data["features"][name] |= {"label": label, "top_tokens": [[token, count]]}
    visit(data, "view=features")
    for query, first in {"␣the": ["0/3"], " the": ["0/3"], "the": ["0/1", "0/3"], "2/8": ["1/3", "2/8"]}.items():
        page.fill("#search", query)
        assert found(page)[: len(first)] == first, query
    for query in (" ", "␣"):
        page.fill("#search", query)
        assert found(page) == ["1/2", "1/1"]
    of_block = [name for name in data["features"] if name.startswith("2/")]
    page.fill("#search", "2/")
    assert sorted(found(page)) == ["1/3", *of_block]
    page.fill("#search", "")
    page.get_by_label("Block 2").check()
    assert found(page) == of_block


def test_a_circuit_shows_what_computes_a_feature_its_paths_and_all_that_a_head_carries(page, planted):
    page.goto(f"{planted.as_uri()}#view=edges&sort=rank")
    views = page.locator("nav [data-view]:visible").all_inner_texts()
    assert views == ["Summary", "Edges", "Graph", "Features", "Heads", "Evaluation"]
    expect(page.locator("#notices .notice")).to_have_count(0)
    assert column(page, "head")[:3] == ["1.2", "1.2", ""] and column(page, "lag")[:3] == ["+3\N{EN DASH}6"] * 2 + ["0"]
    expect(page.locator("#detail")).to_contain_text("1.2 by value100% (100% when really swapped)")
    expect(page.locator("#detail")).to_contain_text("The source raises:")

    # What computes a feature, by block and lag.
    page.goto(page.url.split("#")[0] + "#view=features&feature=2/8")
    for layer, source, lag in [(0, "0/2", "+3\N{EN DASH}6"), (1, "1/8", "0")]:
        block = page.locator(f'#detail [data-from="{layer}"]')
        expect(block.locator("[data-feature]")).to_have_attribute("data-feature", source)
        expect(block.locator(".lag")).to_have_text(lag)
        expect(block).to_contain_text("Unexplained: ")

    # A path through three blocks, from its end to its start, and on to its first edge.
    path = page.locator("#detail .path").first
    assert [one.get_attribute("data-feature") for one in path.locator(".feature").all()] == ["0/2", "1/8", "2/8"]
    path.locator('[data-feature="0/2"]').click()
    expect(page.locator("#detail h2")).to_contain_text("river #0/2")
    path.locator("button.figures").first.click()
    expect(page.locator("#detail h2")).to_contain_text("#1/8")

    page.locator('#detail [data-head="1.2"]').click()
    expect(page.locator("#heads h2")).to_have_text("Head 1.2")
    expect(page.locator("#heads tbody tr")).to_have_count(2)
    page.reload()
    page.locator("#heads tbody tr", has_text="#2/8").locator("button").click()
    expect(page.locator(CURRENT)).to_contain_text("#2/8")
    page.click("[data-view=graph]")
    expect(page.locator("#graph .node").first).to_be_visible()
