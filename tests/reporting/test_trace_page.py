"""The diagram of `trace` and `attribute`, and a trace's arcs, in headless Chromium."""

import json
from itertools import combinations, pairwise

import pytest

import tempsae
from tempsae.prompt.records import Firing, Inflow, Predicted, Remainder, SwappedHead, Trace, contribution
from tempsae.reporting import trace_page
from tests import planted_circuit as planted
from tests.reporting.browser import LAPTOP, PHONE, expect

HOSTILE = "=</svg><b>$x$ \\input{a} 50% _&"
LONG = "a plural noun that is the subject of a clause whose verb has yet to come"


def opened(page, path, trace):
    path.write_bytes(trace_page.page(trace))
    page.goto(path.as_uri())


def of_tokens(tokens, **found):
    ends = [len("".join(tokens[:count])) for count in range(len(tokens) + 1)]
    spans = list(pairwise(ends))
    return Trace(text="".join(tokens), tokens=tokens, spans=spans, masked=[0], **{"features": [], "edges": []} | found)


def crowded():
    """Thirty tokens, and more sources, paths and heads than are drawn."""
    tokens = [(" internationalisation", " 日本語", "</text>", " W")[at % 4] for at in range(30)]
    labels = [LONG, HOSTILE, "W" * 40, "日本語の複数形の名詞", None]
    firings = {
        layer: [
            Firing(3 + 5 * at + layer, 4000 + at, labels[(at + layer) % 5], 2.0, answer_effect=1.0, layer=layer)
            for at in range(5)
        ]
        for layer in (1, 2, 3)
    }

    def head(number):
        return SwappedHead(4 + number % 2, number, "query", 0.3, effect=0.3, by_query=0.3, by_key=0, by_value=0)

    paths = [contribution(firings[at][one // 2], firings[at + 1][one], 1.0) for at in (2, 1) for one in range(5)]
    for number, edge in enumerate(paths):
        edge.heads = [head(number)]
    sources = [(one, 1.0) for own in firings.values() for one in own[::2]]
    word = Predicted(1, HOSTILE, 0.5, sources, [[head(number), head(number + 1)] for number in range(9)])
    word.errors = [(Remainder("error", 29, 3), 0.8)]
    word.embeddings = [(Remainder("embedding", at), 1.0) for at in range(30)]
    inflows = [Inflow(Remainder("embedding", one.position - lag), one, 1.0) for one in firings[1] for lag in (0, 1)]
    features = [one for own in firings.values() for one in own]
    return of_tokens(tokens, features=features, predictions=[word], paths=paths, inflows=inflows)


def rectangles(page, selector):
    script = "all => all.map(one => one.getBoundingClientRect()).map(at => [at.left, at.top, at.right, at.bottom])"
    return page.locator(selector).evaluate_all(script)


def overlap(one, other, allowed=0.0):
    return all(min(one[side + 2], other[side + 2]) - max(one[side], other[side]) > allowed for side in (0, 1))


def within(inner, outer):
    return all(outer[side] - 0.5 <= inner[side] and inner[side + 2] <= outer[side + 2] + 0.5 for side in (0, 1))


def test_thirty_tokens_are_in_view_at_once_and_no_label_is_cut_or_covered(page, tmp_path):
    opened(page, tmp_path / "trace.html", crowded())
    labels, boxes = rectangles(page, ".diagram text"), rectangles(page, ".diagram [id^=box-]")
    (drawing,) = rectangles(page, ".diagram svg")
    assert len(boxes) > 20 and within(drawing, [0, 0, LAPTOP["width"], LAPTOP["height"]])
    assert all(within(label, drawing) for label in labels)
    assert min(bottom - top for _, top, _, bottom in labels) >= 9  # pixels, so that it can be read
    assert not any(overlap(*two) for two in combinations(boxes, 2))
    assert not any(overlap(*two, allowed=1.5) for two in combinations(labels, 2))  # lines of one box may touch
    assert all(within(label, box) for label in labels for box in boxes if overlap(label, box))

    written = "".join(page.locator(".diagram text").all_text_contents()).replace(" ", "")
    assert all(label.replace(" ", "") in written for label in (LONG, HOSTILE, "W" * 40, crowded().text))
    assert page.locator("b").count() == 0


def test_the_diagram_is_dark_in_dark_mode(page, tmp_path):
    def brightest(selector):
        fills = page.locator(selector).evaluate_all("all => all.map(one => getComputedStyle(one).fill)")
        return [max(json.loads(f"[{fill[4:-1]}]")) for fill in fills]

    opened(page, tmp_path / "trace.html", crowded())
    assert min(brightest("[id^=box-] path")) > 200 > 128 > max(brightest(".diagram text"))
    page.emulate_media(color_scheme="dark")
    try:
        assert max(brightest("[id^=box-] path")) < 100 < 128 < min(brightest(".diagram text"))
    finally:
        page.emulate_media(color_scheme="light")


def test_only_what_leads_to_the_answer_is_drawn(page, tested_circuit, tmp_path):
    result = tempsae.trace(tested_circuit, " cat dog river red red red", out=tmp_path / "trace.html")
    page.goto(result.path.as_uri())
    written = " ".join(page.locator(".diagram text").all_text_contents())
    names = {one.name for one in result.features if f"{one.name} on" in written}
    assert names == {f"0/{planted.WORD}", f"1/{planted.COPIED}", f"2/{planted.COPIED}"}
    assert f"head {planted.LAYER}.{planted.HEAD} by value" in written and "« river» position 2" in written


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_an_arc_takes_the_focus_and_names_all_its_contributions_in_view(page, tmp_path, screen):
    source = Firing(20, 1, "<b>", 1.0)
    raised = [contribution(source, Firing(25, number, LONG, 2.0), 2) for number in range(4)]
    lowered = contribution(source, Firing(29, 3, "down", 1.0), -1)
    page.set_viewport_size(screen)
    trace = of_tokens([" word"] * 30, edges=[*raised, lowered], predictions=[Predicted(1, "a", 0.5)])
    opened(page, tmp_path / "trace.html", trace)
    adds, takes = (page.locator(f".arc.{sign} path:not(.reach)") for sign in ("adds", "takes"))
    expect(adds).to_have_css("stroke-dasharray", "none")
    expect(takes).to_have_css("stroke-dasharray", "5px, 3px")
    assert len({arc.evaluate("one => getComputedStyle(one).stroke") for arc in (adds, takes)}) == 2

    page.locator(".arc").first.focus()
    for names in ([f"<b> #1 → {LONG} #{number}: 2" for number in range(4)], ["<b> #1 → down #3: -1"]):
        assert page.locator(".names p:visible").all_text_contents() == names
        assert all(within(one, [0, 0, *screen.values()]) for one in rectangles(page, ".names p:visible"))
        page.keyboard.press("Tab")
