"""The report in headless Chromium. Every test also fails on a console error or a network request."""

import json
import shutil
from types import SimpleNamespace

import pytest

import tempsae
from tempsae.artifacts import folders

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")

HOSTILE = "</script><!-- a<b &amp; $title\n\x1b[31m 日本語 🙂 naïve e\u0301"
LABEL = "<img src=x onerror=alert(1)> &amp; \x1b"
ROWS = "#edges tbody tr"


@pytest.fixture(scope="module")
def made(trained_text_run, tmp_path_factory):
    """A report with every result, whose first edge has a hostile label and a hostile first example."""
    folder = tmp_path_factory.mktemp("report")
    run = shutil.copytree(trained_text_run, folder / "run")
    manifest = json.loads((run / "run.json").read_bytes())
    (run / "run.json").write_text(json.dumps(manifest | {"neuronpedia": 'm/1-res"><b>'}))
    tempsae.aggregate(run, top=12)
    tempsae.probe(run)
    tempsae.evaluate(run, against=trained_text_run, splice_tokens=0)
    edges = tempsae.intervene(run, top=3, samples=4).edges
    probe = json.loads((run / "probe.json").read_text("utf-8"))
    emoji = HOSTILE.index("🙂")
    spans = {"source_span": [emoji, emoji + 1], "target_span": [len(HOSTILE) - 2, len(HOSTILE) - 1]}
    probe["result"]["edges"][0]["examples"][0] |= {"text": HOSTILE, **spans}
    (run / "probe.json").write_text(json.dumps(probe))
    (folder / "labels.json").write_text(json.dumps({edges[0].source: LABEL}))
    path = tempsae.report([run, trained_text_run], out=folder / "r.html", labels=folder / "labels.json").path
    return SimpleNamespace(path=path, edges=edges)


@pytest.fixture(scope="module")
def tab():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()


@pytest.fixture
def page(tab):
    trouble = []
    listeners = {
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error.stack),
        "request": lambda request: request.is_navigation_request() or trouble.append(request.url),
    }
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not trouble


def column(page, name):
    return page.locator(f"td.of-{name}").all_text_contents()


def test_the_page_names_no_local_path(made, tmp_path_factory):
    assert tmp_path_factory.getbasetemp().name not in made.path.read_text("utf-8")


def test_search_filter_and_sort(page, made):
    page.goto(made.path.as_uri())
    everything = page.locator(ROWS).count()
    page.keyboard.type("/<IMG src")
    assert 0 < page.locator(ROWS).count() < everything
    assert all(LABEL in row for row in page.locator(ROWS).all_text_contents())
    page.fill("#search", "in no label")
    assert "No edge passes" in page.inner_text("#edges")
    page.fill("#search", "")
    page.select_option("#evidence", "fail")
    assert len(column(page, "evidence")) == sum(edge.verdict == "fail" for edge in made.edges) > 0
    assert all("fails" in cell for cell in column(page, "evidence"))
    page.select_option("#evidence", "any")
    page.get_by_label("Instantaneous", exact=True).check()
    assert set(column(page, "lag")) == {"M"}
    assert all("overlap" in cell and "fails" not in cell for cell in column(page, "evidence"))
    page.get_by_label("All", exact=True).check()
    page.get_by_label("2+", exact=True).check()
    page.click("th.of-lag button")
    lags = [int(cell) for cell in column(page, "lag")]
    assert lags == sorted(lags, reverse=True) and lags[-1] >= 2


def test_text_is_literal_and_whole_characters_are_marked(page, made):
    page.goto(made.path.as_uri())
    passage = page.locator("#detail .passage").first
    assert passage.text_content() == HOSTILE
    assert passage.locator("mark").all_text_contents() == ["🙂", "e\u0301"]
    assert passage.locator(".control").evaluate_all("all => all.map(one => one.dataset.glyph)") == [
        "↵",
        "\\x1b",
    ]
    assert page.locator("img").count() == 0


def test_edges_and_features_open_by_mouse_keyboard_and_address(page, made):
    first, second = made.edges[:2]
    page.goto(made.path.as_uri())
    page.locator(ROWS).first.click()
    page.keyboard.press("ArrowDown")
    assert page.url.endswith(f"edge={second.source}-{second.target}-{second.lag}")
    assert page.locator("#detail rect.own").count() == 1
    page.keyboard.press("ArrowUp")
    page.click("#detail .feature.source")
    assert page.text_content("#detail h2") == f"{LABEL} #{first.source}"
    link = page.get_attribute("#detail a", "href")
    assert link == f"https://www.neuronpedia.org/m/1-res%22%3E%3Cb%3E/{first.source}"
    page.reload()
    assert {"Top tokens", "In context", "Leads to"} <= {*page.locator("#detail h3").all_text_contents()}
    page.go_back()
    playwright.expect(page.locator("#detail .kicker")).to_contain_text("delayed edge 1")


def test_the_graph_the_evaluation_and_the_curves(page, made):
    page.goto(f"{made.path.as_uri()}#view=graph")
    page.locator("g.arrow.instantaneous").first.press("Enter")
    assert "no verdict" in page.inner_text("#detail") and "assumed" in page.inner_text("#detail")
    page.click("[data-view=evaluation]")
    assert all(words in page.inner_text("#evaluation") for words in ("own past", "shuffled", "Recur in"))
    page.click("[data-view=training]")
    page.get_by_label("Logarithmic").check()
    assert page.locator("#training figure").first.locator("polyline").count() == 2
    page.locator(".runs input").last.uncheck()
    assert page.locator("#training figure").first.locator("polyline").count() == 1


def test_runs_that_lack_results_say_so(page, text_run, tmp_path):
    folders.write_manifest(tmp_path / "new", folders.RUN, {"finished": False, "settings": {}})
    dense = tempsae.synth(dim=3, samples=20_000, min_mcc=0, out=tmp_path / "dense").path
    bare = shutil.copytree(text_run, tmp_path / "bare")
    with pytest.warns(UserWarning, match="No edge"):
        tempsae.aggregate(bare, min_count=10**9)
    expected = {
        text_run: "run tempsae probe run",
        bare: "lower --min-count",
        dense: "trained on an array",
        tmp_path / "new": "Training is unfinished",
    }
    for run, words in expected.items():
        page.goto(f"{tempsae.report(run).path.as_uri()}#view=graph")
        assert words in page.inner_text("body")
        assert not any(word in page.text_content("main") for word in ("undefined", "NaN", "null"))
