"""Asking a run questions, which never writes to it."""

import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape

import pytest
import torch
from tempsae_cli.main import invoke

import tempsae
from tempsae import InputError
from tests import tiny


@pytest.fixture(scope="module")
def probed(trained_text_run, tmp_path_factory):
    run = shutil.copytree(trained_text_run, tmp_path_factory.mktemp("shown") / "run")
    tempsae.probe(run, top=3)
    return run


@pytest.fixture
def run(probed):
    def state():
        return {path: path.stat().st_mtime_ns for path in probed.rglob("*")}

    before = state()
    yield probed
    assert state() == before


def test_a_token_leads_to_its_feature_and_that_to_what_follows(run, tmp_path):
    found = tempsae.show(run, search="united")
    first = found.features[0]
    assert first.top_tokens[0][0].strip() == "United" and first.contexts and first.label_score > 0.5
    states = {card.id for card in tempsae.show(run, search="States").features}
    assert any(edge.source == first.id and edge.target in states and edge.lag == 1 for edge in found.edges)
    assert tempsae.show(run, search=f"#{first.id}").features[0] == first
    (tmp_path / "mine.json").write_text(json.dumps({first.id: "a country's start"}))
    assert [card.id for card in tempsae.show(run, search="country", labels=tmp_path / "mine.json").features] == [
        first.id
    ]


def test_any_pair_has_its_weights_evidence_and_passages(run, capfd):
    model = tempsae.load(run)
    target, source = divmod(int(model.B(2).argmax()), 96)
    result = tempsae.show(run, edge=f"{source}:{target}:2")
    expected = [float(matrix[target, source]) for matrix in (model.M, *map(model.B, range(1, 5)))]
    assert result.weights == {f"{source}:{target}": expected}
    (edge,) = result.edges
    assert edge.weight == expected[2] and edge.supported is not None and edge.examples and edge.source_label
    assert invoke(["show", str(run), "--edge", f"{source}:{target}", "--feature", str(source)]) == 0
    shown = capfd.readouterr().err
    assert all(words in shown for words in ("by lag", f"Feature {source}", "Promotes", "Leads to"))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"feature": 96}, "features are 0 to 95"), ({"edge": "1:96"}, "0 to 95"), ({"name": "x"}, "no named ones")],
)
def test_what_is_unknown_is_met_with_what_exists(run, options, message):
    with pytest.raises(InputError, match=message):
        tempsae.show(run, **options)


def test_a_feature_is_shown_without_pytorch(run):
    command = [sys.executable, "-X", "importtime", "-m", "tempsae_cli", "show", run, "--feature", "3", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"id", "label", "label_score", "rule", "fired", "top_tokens", "contexts"} <= {
        *json.loads(done.stdout)["features"][0]
    }
    assert not re.search(r"\| +(torch|numba|transformers|pandas)$", done.stderr, re.MULTILINE)


def test_a_read_only_run_refuses_an_analysis_with_advice_that_applies(run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    for command in (tempsae.aggregate, tempsae.probe, tempsae.evaluate, tempsae.intervene):
        with pytest.raises(InputError, match=r"read-only.*Run it on a copy"):
            command(run)


def test_a_trace_holds_the_largest_products_of_weight_and_activation(run):
    text = "cat United States red and blue"
    result, model = tempsae.trace(run, text, top=12, self_edges=True), tempsae.load(run)
    ids = torch.tensor([tiny.tokenizer()(text)["input_ids"]])
    with torch.no_grad():
        z = model.encode(tiny.network("gpt_neox")(ids, output_hidden_states=True).hidden_states[2][0])
    z[0] = 0
    every = {
        (t - lag, t, source, target): float(model.B(lag)[target, source] * z[t - lag, source])
        for t, target in z.nonzero().tolist()
        for lag in range(1, min(t, model.tau) + 1)
        for source in z[t - lag].nonzero()[:, 0].tolist()
    }
    found = {(e.source_position, e.target_position, e.source, e.target): e.contribution for e in result.edges}
    assert found == pytest.approx(dict(sorted(every.items(), key=lambda item: -abs(item[1]))[:12]), rel=1e-4)
    for firing in result.features:
        total = sum(value for (_, t, _, target), value in every.items() if (t, target) == (firing.position, firing.id))
        assert firing.from_earlier == pytest.approx(total, abs=1e-5)
    others = sorted((value for key, value in every.items() if key[2] != key[3]), key=lambda value: -abs(value))
    assert [edge.contribution for edge in tempsae.trace(run, text, top=12).edges] == pytest.approx(
        others[:12], rel=1e-4
    )
    assert len(result.to_frame()) == 12 and min(edge.lag for edge in tempsae.trace(run, text, min_lag=2).edges) == 2


def test_a_trace_keeps_whole_characters_and_its_page_keeps_text_as_text(run, tmp_path, capfd):
    text = "~/ </script> 日本語 🙂 naïve"
    result = tempsae.trace(run, text, out=tmp_path / "trace.html")
    assert "".join(result.tokens) == result.text == text
    assert {text[slice(*span)] for span in result.spans} >= {*"日本語🙂ï"}
    page = result.path.read_text("utf-8")
    assert "".join(map(unescape, re.findall(r"<text [^>]*>(.*?)</text>", page.split("<h2>Contributions")[1]))) == text
    assert "script>" not in page and "\ufffd" not in page and "<path" in page
    assert invoke(["trace", str(run), text]) == 0
    assert "«🙂»" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [("", {}, "is empty"), (" cat" * 33, {}, "context of 32 tokens"), ("cat", {"out": "a.png"}, "end in .html")],
)
def test_a_trace_that_cannot_be_made_says_why(run, text, options, message):
    with pytest.raises(InputError, match=message):
        tempsae.trace(run, text, **options)


def test_a_token_far_beyond_the_usual_norm_is_marked_and_not_read(text_run, tmp_path):
    text, manifest = "cat United States red and blue", json.loads((text_run / "run.json").read_text())
    ids = torch.tensor([tiny.tokenizer()(text)["input_ids"]])
    norms = tiny.network("gpt_neox")(ids, output_hidden_states=True).hidden_states[2][0, 1:].detach().norm(dim=-1)
    (text_run / "run.json").write_text(json.dumps(manifest | {"outlier_cutoff": float(norms.topk(2).values.sum())}))
    result = tempsae.trace(text_run, text, out=tmp_path / "trace.html")
    assert result.masked == [0, 1 + int(norms.argmax())]
    assert not [one for one in result.features if one.position in result.masked]
    assert result.path.read_text().count("not read: ") == 2


def test_search_takes_signs_as_they_are_shown_and_puts_whole_tokens_first(run):
    for query, token in {"↵": " \n", "\\n": " \n", "␣and": " and", "a": "a"}.items():
        assert token in [text for text, _ in tempsae.show(run, search=query).features[0].top_tokens[:1]], query
    assert all("United States" in str(card.contexts) for card in tempsae.show(run, search="United States").features)
