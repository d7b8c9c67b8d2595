"""Rules and labels, on planted features."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import tempsae
from tempsae.features import rules
from tempsae.features.cards import label
from tempsae.graph.features import Rule
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.sequences.codes import CodeFiles
from tests import tiny
from tests.fit.test_refit import codes_of

PLANTED = [Rule([3, 9], 0, 0), Rule([5], 1, 1), Rule([7, 8], 1, 3), Rule([11], -1, -1), Rule([2], 1, 8)]


def holds(rule, tokens):
    """[sequences, T], one place at a time."""
    places = np.zeros(tokens.shape, bool)
    for row, t in zip(*np.nonzero(np.isin(tokens, rule.tokens)), strict=True):
        places[row, max(0, t + rule.lag_low) : max(0, t + rule.lag_high + 1)] = True
    return places


def line_of(folder, seed):
    """The last feature fires at random."""
    generator = np.random.default_rng(seed)
    tokens, mask = generator.integers(60, size=(400, 40)), generator.random(16000) > 0.05
    z = np.stack([*(holds(rule, tokens) for rule in PLANTED), np.ones_like(tokens) * 0.1], axis=2).reshape(16000, -1)
    z = (generator.random(z.shape) < 0.8 * z) * generator.uniform(1, 2, z.shape)
    codes = replace(codes_of(z, [40] * 400, mask), tokens=tokens.ravel().astype(np.int32))
    save_file(codes.arrays(), folder / f"{seed}")
    return rules.TokenLine(CodeFiles([folder / f"{seed}"], 6)), tokens, z[mask], mask


def test_planted_rules_are_found_and_scored_by_their_held_out_correlation(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "_ENTRIES", 2000)
    found = [one.rule for one in rules.find_rules(line_of(tmp_path, 0)[0])]
    assert [replace(rule, tokens=sorted(rule.tokens)) for rule in found[:-1]] == PLANTED
    line, tokens, z, mask = line_of(tmp_path, 1)
    scores = [line.correlation(rule, firings) for rule, firings in zip(found, line.firings(), strict=True)]
    expected = [np.corrcoef(holds(rule, tokens).ravel()[mask], z[:, i])[0, 1] for i, rule in enumerate(found)]
    assert scores == pytest.approx(expected, abs=1e-5) and abs(scores[-1]) < 0.03
    assert line.correlation(Rule([999], 0, 0), next(line.firings())) is None


def test_a_label_says_when_and_looks_weak_if_it_is():
    assert label(Rule([], 1, 3), [" If", "If", " when"], 0.6) == "1 to 3 after If | when"
    assert label(Rule([], -1, -1), [" ("], 0.2) == "1 before ( (weak)"
    assert label(Rule([], 0, 0), ["=" * 16, "...", "100000"], 0.6) == "===… | ... | 100000"
    assert label(Rule([], 0, 0), [" "], None) == "\N{OPEN BOX} (weak)"


def test_probe_gives_every_live_feature_a_card_and_promoted_tokens_once_the_model_is_there(text_run, tiny_model):
    manifest = json.loads((text_run / "run.json").read_text())
    manifest["site"]["model"] = str(text_run / "gone")
    (text_run / "run.json").write_text(json.dumps(manifest))
    tempsae.probe(text_run, top=1)
    cards = Graph(run := Run(text_run)).cards
    assert list(cards) == np.flatnonzero(run.count).tolist()
    assert all(card.label and not card.promotes for card in cards.values())
    tempsae.probe(text_run, top=1, model=tiny_model)
    card, network = next(iter(Graph(run).cards.values())), tiny.network("gpt_neox")
    direction = run.dictionary.directions()[card.id]
    logits = network.get_output_embeddings()(direction - direction.mean()).detach().numpy()
    seen = np.bincount(np.concatenate([codes.tokens for codes in run.training_codes]), minlength=len(logits)) >= 10
    best = Vocabulary(text_run, run.site).spelled(int(np.where(seen, logits, -np.inf).argmax()))
    assert card.promotes[0] == best


def test_a_killed_probe_resumes_its_labels_and_ends_with_the_same(text_run, tmp_path, monkeypatch):
    whole, labelled = shutil.copytree(text_run, tmp_path / "whole"), []
    tempsae.probe(whole, top=1)

    def dying(line, device, features):
        labelled.append(features)
        if len(labelled) == 2:
            raise KeyboardInterrupt
        return rules.find_rules(line, device, features)

    monkeypatch.setattr("tempsae.features.cards.PIECE", 10)
    monkeypatch.setattr("tempsae.features.cards.find_rules", dying)
    with pytest.raises(KeyboardInterrupt):
        tempsae.probe(text_run, top=1)
    assert list(Graph(Run(text_run)).cards) == labelled[0]
    tempsae.probe(text_run, top=1)
    assert labelled[2] == labelled[1] and Graph(Run(text_run)).cards == Graph(Run(whole)).cards


@pytest.mark.filterwarnings("ignore:No edge")
def test_a_circuit_keeps_the_labels_of_its_runs_and_labels_only_the_rest(planted_runs, tmp_path):
    early = shutil.copytree(planted_runs[0], tmp_path / "early")
    tempsae.probe(early, top=1)
    table = Graph(Run(early)).table("cards", "features")
    table.add({}, {"2": table.latest()["2"] | {"label": "a stream"}}, overwrite=True)
    circuit = tempsae.circuit([early, planted_runs[1]], firings=8, out=tmp_path / "circuit").path
    (edge,) = tempsae.probe(circuit, top=1).edges
    assert (edge.source_label, edge.target_label.split()[-1]) == ("a stream", "river")
    kept, own = tempsae.show(circuit, feature="0/2").features[0], Graph(Run(early)).cards[2]
    assert (kept.layer, kept.label_score, kept.promotes) == (0, own.label_score, own.promotes)


def test_a_small_probe_loses_nothing(text_run, tmp_path):
    whole = tempsae.probe(text_run, threshold=0)
    (tmp_path / "one.txt").write_text("cat dog")
    for options in ({"data": tmp_path / "one.txt"}, {"top": 2}):
        small = tempsae.probe(text_run, **options)
        assert small.edges[0].source_label == whole.edges[0].source_label
        kept = tempsae.show(text_run).edges
        for edge, was in zip(kept, whole.edges, strict=True):
            assert {one.text for one in was.examples} <= {one.text for one in edge.examples}


def test_a_character_that_a_sequence_cuts_is_never_shown_as_broken(tmp_path, tiny_model):
    generator = np.random.default_rng(0)
    lines = (json.dumps({"text": "".join(generator.choice(list("日本東京山川"), 30))}) for _ in range(100))
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    text = {"model": tiny_model, "data": tmp_path / "text.jsonl", "context": 16}
    run = tempsae.train(**text, latents=32, topk=4, tau=2, tokens=6000, out=tmp_path / "run").path
    result = tempsae.probe(run, threshold=0)
    assert result.edges[0].examples and not any("<0x" in feature.label for feature in result.features)
    assert "日" in tempsae.show(run, search="日").features[0].label
    assert not any("\\ufffd" in path.read_text() for path in run.glob("*/*.json"))
