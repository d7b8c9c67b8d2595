"""The report in headless Chromium. Every test also fails on a console error or a network request."""

import json
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tempsae
from tempsae.artifacts import folders
from tempsae.graph.edge import Example, GroupCounts
from tempsae.graph.features import Context, FeatureCard
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tests import tiny
from tests.reporting.browser import CURRENT, PHONE, ROWS, column, expect, in_sight, lacking, too_wide
from tests.reporting.records import BEFORE, TESTS

HOSTILE = "</script><!-- a<b &amp; $title\n\x1b[31m 日本語 🙂 naïve e\u0301"
LABEL = "<img src=x onerror=alert(1)> &amp; \x1b, and it goes on for longer than any column is wide"
WRITTEN = "<img src=x> &amp; so on"
WEAK = "1 to 3 after If (weak)"


def with_every_state(edges):
    """The first edge has all the evidence that there is, and the second is negative."""
    emoji, end = HOSTILE.index("🙂"), len(HOSTILE)
    hostile = Example(HOSTILE, (emoji, emoji + 1), (end - 2, end - 1), 5.0, 4.0, False)
    figures = {
        "repeated_share": 0.12,
        "phrase_share": 0.34,
        "lift_within": 5.6,
        "context_share": 0.5,
        "lag_low": 1,
        "lag_high": 3,
    }
    good = replace(edges[0], weight=1.0, examples=[hostile, BEFORE], tests=TESTS, **figures)
    good = replace(good, supported=True, general=True, doubts=[], groups={"<legal>": GroupCounts(41, 17, 8.5)})
    absent = replace(BEFORE, text=BEFORE.text.upper(), target_activation=0.0)
    negative = replace(edges[1], weight=-1.0, examples=[absent], supported=False, doubts=["it is <b>rare"])
    return [good, negative, *edges[2:]]


@pytest.fixture(scope="module")
def made(trained_text_run, tmp_path_factory):
    """A report of two runs and two selections, the first of which has every result."""
    folder = tmp_path_factory.mktemp("report")
    run = shutil.copytree(trained_text_run, folder / "run")
    manifest = json.loads((run / "run.json").read_bytes())
    (run / "run.json").write_text(json.dumps(manifest | {"neuronpedia": 'm/1-res"><b>'}))
    log = [{"tokens": 100 * step, "loss": loss} for step, loss in enumerate([1, 0.1, 0, 0.01, 0.001], 1)]
    (run / "log.jsonl").write_text("\n".join(map(json.dumps, log)))
    other = tempsae.aggregate(run, top=4, min_lag=2, rank="raw", name="long").edges
    tempsae.aggregate(run, rank="standardised", top=25)
    tempsae.probe(run)
    tempsae.evaluate(run, against=trained_text_run, splice_tokens=0)
    edges = tempsae.intervene(run, mode="patch", top=3, samples=4).edges
    tempsae.intervene(run, mode="patch", edge=f"{edges[1].target}:{edges[0].source}:1-2", samples=4)
    live = np.flatnonzero(Run(run).relations.count).tolist()
    contexts = [Context("a passage of its own", (2, 9), 4.0, False)] * 2
    cards = [FeatureCard(one, 9, "same", 0.8, None, [(f"tok{one}z", 9)], [" next"], contexts) for one in live]
    cards = [replace(card, label=WEAK) if card.id == edges[0].target else card for card in cards]
    shutil.rmtree(run / "features")
    Graph(Run(run)).table("cards", "features").add({}, {str(card.id): card for card in cards})
    explained = {
        "label": WRITTEN,
        "explanation": WRITTEN,
        "explainer": "<i>m",
        "label_by": "<i>m",
        "scored_passages": 40,
    }
    scores = {"explanation_score": 0.9, "rule_score": 0.6}
    Graph(Run(run)).table("explanations", "features").add({}, {str(live[-1]): explained | scores})
    (folder / "labels.json").write_text(json.dumps({edges[0].source: LABEL}))
    with pytest.MonkeyPatch.context() as patch:
        joined = Graph.edges
        patch.setattr(Graph, "edges", lambda *given: (with_every_state if len(given[1]) > 8 else list)(joined(*given)))
        path = tempsae.report([run, trained_text_run], out=folder / "r.html", labels=folder / "labels.json").path
    url = path.as_uri()
    return SimpleNamespace(path=path, url=url, table=f"{url}#view=edges", edges=edges, other=other, live=live)


def key(edge):
    return f"{edge.source}-{edge.target}-{edge.lag}"


def test_the_page_names_no_local_path_and_marks_what_to_fill_in(page, made, tmp_path_factory):
    assert tmp_path_factory.getbasetemp().name not in made.path.read_text("utf-8")
    page.goto(f"{made.url}#selection=long")
    commands = page.locator("#notices .command").all_text_contents()
    assert commands[:3] == [f"tempsae {call} --name long" for call in ("probe RUN", "eval RUN", "intervene RUN")]
    assert "aggregate RUN --name general | tempsae probe - --name general |" in commands[3]
    assert page.locator("#notices .command var").all_text_contents() == ["RUN"] * 4


def test_search_filter_and_sort(page, made):
    page.goto(made.table)
    everything = page.locator(ROWS).count()
    page.keyboard.type("/<IMG src=x on")
    assert 0 < page.locator(ROWS).count() < everything
    assert all(LABEL in row for row in page.locator(ROWS).all_text_contents())
    page.fill("#search", "in no label")
    assert "No edge passes" in page.inner_text("#edges")
    page.fill("#search", "")
    page.select_option("#evidence", "patch-pass")
    assert len(cells := column(page, "evidence")) == 1 and not lacking(cells[0], "✓ patch", "? ablate", "✗ steer")
    page.select_option("#evidence", "any")
    page.get_by_label("Instantaneous", exact=True).check()
    assert set(column(page, "lag")) == {"M"}
    assert all("overlap" in cell and "patch" not in cell for cell in column(page, "evidence"))
    page.get_by_label("All", exact=True).check()
    page.get_by_label("2+", exact=True).check()
    page.click("th.of-lag button")
    lags = [int(cell.split("\N{EN DASH}")[0]) for cell in column(page, "lag")]
    assert lags == sorted(lags, reverse=True) and lags[-1] == 1  # the last has lags 1 to 3


def test_a_reload_gives_the_same_view_with_the_row_in_sight(page, made):
    page.goto(made.table)
    page.fill("#search", "sam")
    page.get_by_label("Delayed", exact=True).check()
    page.select_option("#evidence", "supported")
    page.click("th.of-support button")
    page.locator(ROWS).last.click()
    seen, address = (page.text_content("#edges"), page.text_content("#detail")), page.url
    page.goto("about:blank")
    page.goto(address)
    assert (page.text_content("#edges"), page.text_content("#detail")) == seen
    assert (page.input_value("#search"), page.input_value("#evidence")) == ("sam", "supported")
    assert in_sight(page, CURRENT) and page.evaluate("document.querySelector('#edges').scrollTop") > 0


def test_chips_and_rows_agree_after_back(page, made):
    page.goto(made.table)
    page.get_by_label("Instantaneous", exact=True).check()
    page.click("#detail .feature.source")
    page.goto("about:blank")
    for _ in range(2):
        page.go_back()
        expect(page.get_by_label("Instantaneous", exact=True)).to_be_checked()
        assert set(column(page, "lag")) == {"M"}
    page.go_back()
    expect(page.get_by_label("All", exact=True)).to_be_checked()
    assert len(set(column(page, "lag"))) > 1


def test_back_returns_from_the_arrow_keys_and_enter_opens_the_first_match(page, made):
    page.goto(made.table)
    page.locator(ROWS).first.click()
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    assert page.url.endswith(f"edge={key(made.edges[2])}")
    page.go_back()
    expect(page.locator(CURRENT)).to_have_attribute("data-edge", key(made.edges[0]))
    page.click("[data-view=features]")
    page.keyboard.type(f"/tok{made.live[-1]}z\n")
    assert page.url.endswith(f"feature={made.live[-1]}")
    assert f"feature {made.live[-1]}" in page.text_content("#detail .kicker")


def test_an_address_finds_its_edge_in_any_selection_or_says_that_it_is_missing(page, made):
    page.goto(f"{made.url}#view=graph&edge={key(made.edges[1])}")  # as the first release wrote it
    assert page.get_attribute(CURRENT, "data-edge") == key(made.edges[1])
    page.select_option("#selection", "long")
    assert "from lag 2" in page.inner_text("#about") and "held-out scores" in page.inner_text("#notices")
    assert page.locator(f"[data-edge='{key(made.other[0])}']").count() == 1
    page.select_option("#selection", label="other tested edges")
    assert not lacking(page.inner_text("#detail"), f"#{made.edges[1].target}", "1\N{EN DASH}2 TOKENS", "Patch ")
    page.click("[data-view=evaluation]")
    assert "Pass patch" in page.inner_text("#evaluation")
    first = made.edges[0]
    page.goto(f"{made.url}#view=edges&edge={first.source}-{first.target}-99")
    expect(page.locator("#detail .notice")).to_contain_text(f"#{first.source} → #{first.target} at lag 99 is not in")
    assert page.locator(CURRENT).count() == 0
    page.locator("#detail .link").first.click()
    assert page.get_attribute(CURRENT, "data-edge") == key(first)
    page.goto(f"{made.url}#selection=gone&feature=99999&kind=constructor&sort=-nothing")
    expect(page.locator("#notices")).to_contain_text("no selection named “gone”")
    assert "no such feature" in page.inner_text("#detail")


def test_every_live_feature_and_every_link_leads_to_something_to_read(page, made):
    page.goto(f"{made.url}#view=features")
    panels = page.locator(ROWS).evaluate_all("""rows => rows.map(row => {
        row.click();
        const all = selector => [...document.querySelectorAll(`#detail ${selector}`)];
        const links = all(".neighbours [data-feature]").map(one => Number(one.dataset.feature));
        return [Number(row.dataset.feature), all(".passage").map(one => one.textContent), links];
    })""")
    assert [feature for feature, _, _ in panels] == made.live
    assert all(passages == ["a passage of its own"] for _, passages, _ in panels)
    assert set() < {link for _, _, links in panels for link in links} <= set(made.live)

    page.goto(f"{made.url}#feature={made.edges[0].source}")
    expect(page.locator("#detail h2")).to_have_text(f"{LABEL} #{made.edges[0].source}")
    assert not lacking(page.text_content("#detail"), "Automatic label", "0.800", "Top tokens", "␣next", "Leads to")
    link = page.get_attribute("#detail a", "href")
    assert link == f"https://www.neuronpedia.org/m/1-res%22%3E%3Cb%3E/{made.edges[0].source}"
    page.locator("#detail button.figures").first.click()
    assert "edge=" in page.url and page.locator("#detail .feature.target").count() == 1


def test_the_table_shows_ids_whole_labels_weak_labels_and_matches(page, made):
    page.goto(made.table)
    first, edge = page.locator(ROWS).first, made.edges[0]
    assert first.locator(".id:visible").all_text_contents() == [f"#{edge.source}", f"#{edge.target}"]
    assert first.locator("td.of-source").evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert "column is wide" in first.inner_text()
    expect(first.locator(".of-target bdi")).to_have_css("font-style", "italic")
    expect(first.locator(".of-source bdi")).to_have_css("font-style", "normal")
    for query, marked in {"3 AFTER": "3 after", f"#{edge.source}": f"#{edge.source}", "本語 🙂": "本語 🙂"}.items():
        page.fill("#search", query)
        assert set(page.locator("#edges mark.match").all_text_contents()) == {marked}


def test_an_edge_shows_all_of_its_evidence_with_text_as_it_is(page, made):
    page.goto(made.table)
    assert not lacking(
        page.locator(ROWS).first.text_content(), "+1\N{EN DASH}3", "model carries it", "5.6", "34%", "1/1 runs"
    )
    text = page.text_content("#detail")
    assert not lacking(
        text,
        "Model carries it.",
        "holds in held-out text, and is general",
        "Context share",
        "Total effect",
        "12%",
        "34%",
        "5.6",
        "<legal>41178.5",
        "in 1 of 1 other run",
    )
    assert not lacking(text, "Ablate is inconclusive: too few contexts", "Steer fails: the effect is too small")
    patch = page.text_content("[data-mode=patch]")
    assert not lacking(
        patch, "Patch passes", "75%", "It beats another", "Summed over lags 1", "No edittarget 2 at the marked"
    )
    passages = page.locator("#detail .passages:not(.edited) .passage")
    assert passages.all_text_contents() == [HOSTILE, BEFORE.text]
    assert passages.first.locator("mark").all_text_contents() == ["🙂", "e\u0301"]
    assert passages.first.locator(".control").evaluate_all("all => all.map(one => one.dataset.glyph)") == ["↵", "\\x1b"]
    assert page.locator("img").count() == 0

    page.locator(ROWS).nth(1).click()
    assert passages.all_text_contents() == [BEFORE.text.upper()] and passages.locator("mark.absent").count() == 1
    assert not lacking(page.text_content("#detail"), "not shown to hold", "It is <b>rare.", "the target is absent")


def test_nothing_in_the_graph_hides_a_lag_or_a_feature(page, made):
    page.goto(f"{made.url}#view=graph")
    boxes = page.locator("g.arrow text, .node").evaluate_all(
        "all => all.map(one => one.getBoundingClientRect().toJSON())"
    )
    assert page.locator("g.arrow text").count() >= 25 and page.locator("g.arrow.pass").count() == 1
    for a, b in combinations(boxes, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    page.locator("g.arrow.instantaneous").first.press("Enter")
    assert not lacking(page.inner_text("#detail"), "no verdict", "assumed")


def test_a_run_opens_on_its_answer_and_no_edge_of_m_reads_as_a_cause(page, made):
    page.goto(made.url)
    assert page.inner_text("h1").endswith("connect at block 1")
    assert not lacking(page.inner_text(".answer"), "25 delayed edges", "tested delayed edges passed", "features keep")
    assert "where the previous token and each feature's own past predict" in page.inner_text(".answer")
    page.goto(f"{made.url}#view=graph&kind=instantaneous")
    expect(page.locator("g.arrow.instantaneous")).to_have_count(25)
    assert page.locator("g.arrow .head").count() == 0 and "→" not in page.text_content("#explorer")
    assert "does not show that either acts on the other" in page.inner_text("#detail")


def test_every_column_can_be_read_on_a_small_laptop_and_an_untested_selection_says_so(page, made):
    page.set_viewport_size({"width": 1024, "height": 700})
    page.goto(made.table)
    assert page.locator("#edges th:visible").count() == page.locator("#edges th").count() > 10 and not too_wide(page)
    assert all(in_sight(page, f"{CURRENT} .of-{name}") for name in ("lift", "phrase", "evidence"))
    page.goto(f"{made.url}#view=evaluation&selection=long")
    expect(page.locator("#evaluation")).to_contain_text("Shown in the modelnot tested")


def test_the_evaluation_and_the_curves(page, made):
    page.goto(f"{made.url}#view=evaluation")
    phrases = (
        "own past",
        "Survive shuffling",
        "Recur in",
        "Paired one to one",
        "Plain correlation",
        "refitted without M",
        "Pass patch",
        "inside one forward pass",
    )
    assert not lacking(page.inner_text("#evaluation"), *phrases) and "without M" in page.inner_text("#headline")
    page.click("[data-view=training]")
    loss = page.locator("#training figure").first
    assert loss.locator(".curve").count() == 2
    page.locator(".runs input").last.uncheck()
    assert "Left out" not in loss.inner_text()
    page.get_by_label("Logarithmic").check()
    pieces = loss.locator(".curve").get_attribute("d").split("M")[1:]
    heights = [[float(point.split(",")[1]) for point in piece.split("L")] for piece in pieces]
    assert np.diff(np.ravel(heights)) == pytest.approx([176 / 3] * 3, abs=0.2) and len(pieces) == 2
    assert "Left out: 1 point at zero" in loss.inner_text()


def test_the_theme_is_kept(page, made):
    page.goto(made.table)
    page.click("#theme")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 243)")


def test_it_fits_a_phone_and_a_bookmark_opens_on_the_screen(page, made):
    page.set_viewport_size(PHONE)
    page.goto(f"{made.url}#edge={key(made.edges[-1])}")
    assert in_sight(page, "#detail h2") and in_sight(page, CURRENT)
    page.click("#detail .close")
    assert page.locator("#detail").is_hidden()
    for view in ("summary", "edges", "graph", "features", "evaluation", "training"):
        page.click(f"[data-view={view}]")
        assert not too_wide(page), view


def test_runs_that_lack_results_say_so(page, text_run, tmp_path):
    folders.write_manifest(tmp_path / "new", folders.RUN, {"finished": False, "settings": {}})
    by_ica = tempsae.synth(dim=3, samples=20_000, min_mcc=0, solver="ica", out=tmp_path / "dense").path
    released = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/run", tmp_path / "released")
    bare = shutil.copytree(text_run, tmp_path / "bare")
    with pytest.warns(UserWarning, match="No edge"):
        tempsae.aggregate(bare, min_count=10**9)
    expected = {
        text_run: ["run tempsae probe RUN", "To give every feature a label"],
        released: ["from an earlier release, and need a new test", "steer, needs a new test", "needs a new eval"],
        bare: ["lower --min-count"],
        by_ica: ["trained on an array", "identified by the sparsity", "planted truth", "no gradient steps"],
        tmp_path / "new": ["Training is unfinished"],
    }
    for run, phrases in expected.items():
        page.goto(tempsae.report(run).path.as_uri())
        text = page.locator("[data-view]").evaluate_all("""tabs => tabs.map(tab => {
            tab.click();
            return document.body.innerText;
        }).join()""")
        assert not lacking(text, *phrases)
        assert not any(word in text for word in ("undefined", "NaN", "null", "Infinity"))


def test_search_takes_signs_as_they_are_shown_and_puts_whole_tokens_first(page, made):
    page.goto(made.table)
    for query in ("e\u0301", "↵", "\\n", "␣a<b"):
        page.fill("#search", query)
        assert page.locator(f"{ROWS}[data-edge='{key(made.edges[0])}']").count() == 1, query
    page.click("[data-view=features]")
    page.fill("#search", "(")
    assert page.locator(ROWS).count() == 1  # the user's label, and not the one that ends in "(weak)"


def test_a_panel_closes_and_back_stays_in_the_page(page, made):
    page.goto(f"{made.url}#feature={made.edges[0].source}")
    assert page.get_by_role("button", name="Back").count() == 0
    page.locator("#detail .neighbours .feature").first.click()
    page.get_by_role("button", name="Back").click()
    expect(page.locator("#detail h2")).to_contain_text(f"#{made.edges[0].source}")
    page.keyboard.type("/same")
    assert "feature=" not in page.url
    page.locator(ROWS).nth(3).press("Enter")
    page.keyboard.press("Escape")
    assert "edge=" not in page.url
    expect(page.locator(ROWS).nth(3)).to_be_focused()


def test_the_graph_says_how_many_it_draws_and_another_selections_edge_says_so(page, made):
    page.goto(f"{made.url}#view=graph&top=10")
    assert "the top 20 are drawn" in page.inner_text("#count") and page.locator("g.arrow[data-edge]").count() == 20
    page.locator("g.arrow[data-edge]").last.press("Enter")
    expect(page.locator("#detail")).to_be_focused()
    page.goto(f"{made.url}#selection=long&feature={made.edges[0].source}")
    expect(page.locator("#detail .neighbours").first).to_contain_text("in the run's own")


def test_a_search_puts_a_token_then_a_word_of_a_passage_before_a_part_of_a_label(page, text_run):
    live = np.flatnonzero(Run(text_run).relations.count).tolist()
    cards = [
        FeatureCard(live[0], 9, "summary", top_tokens=[(" summary", 900)]),
        FeatureCard(live[1], 9, "said", top_tokens=[(" said", 9)], contexts=[Context("Mary said", (4, 9), 1, False)]),
        FeatureCard(live[2], 9, "1 after Jo | Mary", top_tokens=[(",", 99), (" Mary", 1)]),
        FeatureCard(live[3], 9, "Mary", top_tokens=[(" Mary", 5)]),
        FeatureCard(live[4], 9, "Mary when 2 tokens after Jo", top_tokens=[(" Mary", 50)]),
    ]
    Graph(Run(text_run)).table("cards", "features").add({}, {str(card.id): card for card in cards})
    tempsae.aggregate(text_run, rank="raw", top=1)
    page.goto(f"{tempsae.report(text_run).path.as_uri()}#view=features&search=Mary")
    found = page.locator(ROWS).evaluate_all("rows => rows.map(row => Number(row.dataset.feature))")
    assert found == [card.id for card in tempsae.show(text_run, search="Mary").features] == live[4::-1]


def test_a_search_at_960_pixels_closes_the_panel_that_would_cover_its_results(page, made):
    page.set_viewport_size({"width": 960, "height": 720})
    page.goto(f"{made.url}#view=features&feature={made.edges[0].source}")
    assert in_sight(page, "#detail .close")
    page.keyboard.type("/same")
    assert page.locator("#detail").is_hidden() and in_sight(page, f"{ROWS}:nth-child(8)")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_match_in_a_weak_label_can_be_read(page, made, scheme):
    page.goto(f"{made.url}#search=3+after")
    colours = page.locator("#edges .weak mark.match").first.evaluate(
        """(one, scheme) => {
            document.documentElement.style.colorScheme = scheme;
            const style = getComputedStyle(one);
            return [style.color, style.backgroundColor].map(colour => colour.match(/[\\d.]+/g).map(Number));
        }""",
        scheme,
    )
    darker, lighter = sorted(((np.array(colours) / 255 + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722])
    assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_ablate_and_steer_have_their_own_filters_panels_and_totals(page, made):
    page.goto(made.table)
    for evidence in ("ablate-inconclusive", "steer-fail"):
        page.select_option("#evidence", evidence)
        assert page.locator(ROWS).evaluate_all("rows => rows.map(row => row.dataset.edge)") == [key(made.edges[0])]
    assert page.locator("#detail .test").evaluate_all("all => all.map(one => one.dataset.mode)") == list(TESTS)[::-1]
    assert "adds 0 to the target" in page.text_content("[data-mode=steer]")
    assert "to the target" not in page.text_content("[data-mode=ablate]")
    page.click("[data-view=evaluation]")
    text = page.text_content("#evaluation")
    assert not lacking(text, "Pass ablate0 of 1Fail: 0. Inconclusive: 1.", "Pass steer0 of 1Fail: 1. Inconclusive: 0.")


def test_a_selection_of_one_group_against_another_says_so_and_counts_each(page, tiny_model, tmp_path):
    records = ({"text": text, "kind": ["<b>law", "news"][n % 2]} for n, text in enumerate(tiny.documents(200)))
    (data := tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    store = tempsae.extract(model=tiny_model, layer=1, data=data, group_field="kind", out=tmp_path / "store").path
    run = tempsae.train(store, out=tmp_path / "run", **tiny.TRAINING | {"tokens": "10k", "latents": 32}).path
    tempsae.aggregate(run, rank="standardised", top=2, group="<b>law")
    edge = tempsae.evaluate(run, splice_tokens=0).edges[0]
    page.goto(f"{tempsae.report(run).path.as_uri()}#view=edges")
    assert "in <b>law" in page.inner_text("#about")
    rows = page.locator(".by-group tbody tr").evaluate_all("rows => rows.map(row => row.innerText.split('\\t'))")
    assert {name: int(support) for name, support, *_ in rows} == {
        name: one.support for name, one in edge.groups.items()
    }


def test_a_models_explanation_is_marked_and_stays_text_and_counterparts_are_listed(page, made):
    page.goto(f"{made.url}#feature={made.live[-1]}")
    assert page.text_content("#detail h2") == f"†{WRITTEN} #{made.live[-1]}" and page.locator("img").count() == 0
    assert not lacking(page.text_content("#detail"), "Written by the model <i>m", "90.0% of 40", "token rule on 60.0%")
    page.goto(f"{made.url}#edge={key(made.edges[2])}")
    expect(page.locator("#detail")).to_contain_text(f"recurs{made.edges[2].key} has 100% of its strength")
    page.click("[data-view=evaluation]")
    assert "Chance gives" in page.inner_text("#evaluation")
