"""`circuit`, and the other commands on its folder, in a model whose only mechanism was planted."""

import csv
import json
import shutil

import numpy as np
import pytest
from tempsae_cli.main import invoke

import tempsae
from tempsae import InputError
from tempsae.circuits import making, weighing
from tempsae.circuits.stored import Stored
from tempsae.graph.edge import CARRIED
from tempsae.lm.language_model import LanguageModel
from tempsae.model.block import encode
from tempsae.runs.folder import Run
from tempsae.sequences.codes import Codes
from tempsae.settings.model import ModelOptions
from tests import planted_circuit as planted
from tests import tiny
from tests.planted_circuit import COPIED, HEAD, LAGS, LAYER, WORD

PLANTED = f"0/{WORD}:2/{COPIED}:3-6"


def test_it_finds_the_planted_edge_with_its_lags_and_its_head_and_nothing_else(tested_circuit):
    found = {edge.key: edge for edge in tempsae.show(tested_circuit).edges}
    assert len(found) == len(Run(tested_circuit).circuit.tables.edges)
    # At one token, the stream only hands each feature on.
    pairs = [(0, 1), (0, 2), (1, 2)]
    handed_on = {f"{one}/{word}:{other}/{word}:0" for one, other in pairs for word in range(len(planted.WORDS))}
    assert found.keys() == {PLANTED, f"0/{WORD}:1/{COPIED}:3-6", f"1/{COPIED}:2/{COPIED}:0"} | handed_on
    assert {edge.finding for edge in found.values()} == {CARRIED}

    edge = found[PLANTED]
    assert (edge.source_layer, edge.source, edge.target_layer, edge.target) == (0, WORD, 2, COPIED)
    assert (edge.lag_low, edge.lag_high) == LAGS
    (head,) = edge.heads
    assert (head.layer, head.head, head.via) == (LAYER, HEAD, "value")
    assert (head.share, head.swapped_share) == pytest.approx((1, 1), abs=0.01)
    assert edge.predicts[0] == tiny.tokenizer().decode(planted.RAISED) and edge.prediction_kl > 0.01
    assert edge.effect == pytest.approx(edge.weight, rel=0.25)

    # A word is at 1 where it fires, and its usual level is an eighth.
    passing = found[f"0/{WORD}:1/{WORD}:0"]
    assert (passing.share, passing.effect_share) == pytest.approx((7 / 8, 1), abs=0.01) and passing.heads == []
    (card,) = tempsae.show(tested_circuit, feature=f"2/{WORD}").features
    assert card.unexplained == pytest.approx({"0": 1 / 8, "1": 1 / 8}, abs=0.01) and card.label == "river"


def test_a_pair_that_is_no_edge_fails_and_a_plain_patch_finds_the_same_head(tested_circuit, planted_runs, tmp_path):
    circuit, run = shutil.copytree(tested_circuit, tmp_path / "c"), shutil.copytree(planted_runs[2], tmp_path / "r")
    others = [f"0/1:2/{COPIED}:3-6", f"0/{WORD}:2/{COPIED}:7-12", f"1/{WORD}:2/{COPIED}:3-6"]
    for edge in tempsae.intervene(circuit, edge=others).edges:
        assert (edge.weight, edge.verdict, edge.heads, edge.finding) == (0, "fail", [], "not confirmed")
    (edge,) = tempsae.intervene(run, edge=f"{WORD}:{COPIED}:3-6", samples=16).edges
    # A patch also removes some of the token's position, which the same head reads by key.
    assert edge.mode == "patch" and {(head.layer, head.head) for head in edge.heads} == {(LAYER, HEAD)}
    assert edge.heads[0].via == "value" and edge.heads[0].swapped_share == pytest.approx(edge.heads[0].share, rel=0.01)
    assert edge.predicts[0] == tiny.tokenizer().decode(planted.RAISED)


def test_it_resumes_after_a_kill_and_a_target_alone_gets_the_same_edges(
    tested_circuit, planted_runs, tmp_path, monkeypatch
):
    monkeypatch.setattr(weighing, "PIECE_BYTES", 40_000)
    weighed = []

    def weigh(model, sources, target, firings, advance):
        if len(weighed) == 4 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            raise KeyboardInterrupt
        weighed.append({(target.layer, feature) for feature in firings.table["feature"]})
        return weighing.weigh(model, sources, target, firings, advance)

    monkeypatch.setattr(making, "weigh", weigh)
    with pytest.raises(KeyboardInterrupt):
        tempsae.circuit(planted_runs, all=True, out=tmp_path / "c")
    with pytest.raises(InputError, match="same `tempsae circuit` again"):
        tempsae.aggregate(tmp_path / "c")
    result = tempsae.circuit(planted_runs[::-1], all=True, out=tmp_path / "c")
    assert len(weighed) > 4 and sum(map(len, weighed)) == result.targets == 18
    assert not list(result.path.glob("weights-*"))
    whole, resumed = Run(tested_circuit).circuit.tables.edges, Run(result.path).circuit.tables.edges
    np.testing.assert_allclose(resumed.tolist(), whole.tolist(), rtol=1e-4)
    alone = Run(tempsae.circuit(planted_runs, target=f"2/{COPIED}", out=tmp_path / "one").path).circuit.tables.edges
    own = whole[(whole["target_layer"] == 2) & (whole["target"] == COPIED)]
    np.testing.assert_allclose(alone.tolist(), own.tolist(), rtol=1e-4)


def test_the_codes_that_the_runs_stored_are_those_of_a_new_pass(tested_circuit, planted_runs):
    circuit, runs = Run(tested_circuit), list(map(Run, planted_runs))
    model = LanguageModel.for_run(circuit.site, ModelOptions(device="cpu"))
    text = Codes.joined([*circuit.held_out_codes, *circuit.training_codes])
    stored, (sequences,) = Stored(runs, text), text.by_sequence("tokens")
    blocks = [run.block(None, model.device) for run in runs]
    found, plain = stored.codes(text, None, blocks), encode(model, blocks, sequences, text.document[text.offsets[:-1]])
    assert found.z.nnz and np.array_equal(found.mask, plain.mask) and np.array_equal(found.document, plain.document)
    np.testing.assert_allclose(found.z.toarray(), plain.z.toarray(), rtol=2e-3, atol=1e-4)
    runs[1].held_out_codes = []  # so that the model must give some of one block's
    np.testing.assert_allclose(
        Stored(runs, text).codes(text, model, blocks).z.toarray(), plain.z.toarray(), rtol=2e-3, atol=1e-4
    )


def test_further_text_is_held_out_unless_a_run_trained_on_it(tested_circuit, planted_runs, tmp_path):
    more = planted.text(tmp_path / "more.jsonl", 30, seed=1)
    more.write_text(more.read_text() + (planted_runs[0].parent.parent / "text.jsonl").read_text())
    result = tempsae.circuit(planted_runs[:2], target=f"1/{COPIED}", data=more, out=tmp_path / "c")
    assert result.held_out_documents == Run(tested_circuit).manifest.quality.documents + 30


def test_a_trace_has_the_contributions_of_that_text(tested_circuit, tmp_path):
    result = tempsae.trace(tested_circuit, " cat dog hill river red red red blue", out=tmp_path / "trace.html")
    edges = [edge for edge in result.edges if abs(edge.contribution) > 0.01]
    assert {(edge.source_name, edge.source_position) for edge in edges} == {(f"0/{WORD}", 3)}
    expected = {(f"{layer}/{COPIED}", lag) for layer in (1, 2) for lag in (3, 4)}
    assert {(edge.target_name, edge.lag) for edge in edges} == expected
    assert [edge.contribution / edge.target_activation for edge in edges] == pytest.approx([1] * 4, abs=0.01)
    assert f"#2/{COPIED}" in result.path.read_text()


def test_the_other_commands_read_it(tested_circuit, tmp_path, capsys):
    circuit = shutil.copytree(tested_circuit, tmp_path / "c")
    assert [edge.key for edge in tempsae.aggregate(circuit, target=f"2/{COPIED}", name="one").edges] == [PLANTED]
    assert [edge.lag_low for edge in tempsae.aggregate(circuit, rank="raw", name="raw").edges] == [3, 3]
    (tmp_path / "labels.json").write_text(json.dumps({f"2/{COPIED}": "a river lately"}))
    path = tempsae.export(circuit, name="one", format="csv", labels=tmp_path / "labels.json", out=tmp_path).path
    (row,) = csv.DictReader(path.read_text().splitlines())
    expected = {
        "target_layer": "2",
        "target_label": "a river lately",
        "heads": "1.2 by value (100%)",
        "verdict": "pass",
    }
    assert row.items() >= expected.items()
    for form, file, content in (
        ("graphml", "*.graphml", f"2/{COPIED}"),
        ("latex", "*.tex", "head 1.2"),
        ("figures", "*.pdf", "%PDF"),
    ):
        tempsae.export(circuit, name="one", format=form, out=tmp_path / form)
        assert any(content.encode() in path.read_bytes() for path in (tmp_path / form).glob(file))
    assert tempsae.info(circuit, verify=True).details["edges"] == {"at one token": 25, "at lag 1": 0, "later": 2}
    more = tempsae.probe(circuit, name="one", data=planted.text(tmp_path / "more.jsonl", 5, seed=1), threshold=0.5)
    assert more.edges[0].examples[0].origin == "new text"
    capsys.readouterr()
    assert invoke(["show", str(circuit), "--edge", PLANTED, "--feature", f"2/{COPIED}"]) == 0
    printed = capsys.readouterr().err
    assert "1.2 by value" in printed and "Unexplained" in printed


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda circuit, runs: tempsae.circuit(runs[:1]), "two or more blocks"),
        (lambda circuit, runs: tempsae.circuit([circuit, runs[0]]), "is a circuit"),
        (lambda circuit, runs: tempsae.circuit(runs, target="0/1"), "0/1 cannot be a target"),
        (lambda circuit, runs: tempsae.circuit(runs, target="12"), "LAYER/ID"),
        (lambda circuit, runs: tempsae.circuit(runs, out=runs[0], overwrite=True), "one of the runs"),
        (lambda circuit, runs: tempsae.intervene(circuit, mode="steer"), "tested by ablation"),
        (lambda circuit, runs: tempsae.show(circuit, edge="2/1:0/1"), "earlier block"),
        (lambda circuit, runs: tempsae.show(circuit, feature=1), "0/0 to 0/7"),
        (lambda circuit, runs: tempsae.evaluate(circuit), "is a circuit"),
        (lambda circuit, runs: tempsae.export(circuit, out="sae"), "is a circuit"),
        (lambda circuit, runs: tempsae.load(circuit), "is a circuit"),
    ],
)
def test_what_makes_no_sense_is_refused_with_nothing_written(
    tested_circuit, planted_runs, tmp_path, monkeypatch, call, cause
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        call(tested_circuit, planted_runs)
    assert not list(tmp_path.iterdir())
