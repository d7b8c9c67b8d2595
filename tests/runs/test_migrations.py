"""What earlier releases stored opens whole. All the fixtures were made by the released code."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tempsae_cli.main import invoke

import tempsae
from tempsae.artifacts import files

FIXTURES = Path(__file__).parents[1] / "fixtures"
OWN = {
    "edges": "kind source target lag lag_low lag_high weight strength support lift overlap repeated_share",
    "probe": "source_label target_label",
    "eval": "lift_low lift_high documents phrase_share lift_within general supported doubts groups recurs "
    "partial_correlation beyond_token",
}


@pytest.fixture
def old(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / getattr(request, "param", "format-1-results"), tmp_path / "old"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def stored_edges():
    for path in sorted(Path("run").rglob("*.json")):
        record = json.loads(path.read_text())
        for edge in record.get("result", record).get("edges", []) if isinstance(record, dict) else []:
            lags = f"{edge.get('lag_low', edge['lag'])}-{edge.get('lag_high', edge['lag'])}".replace("0-0", "0")
            yield path.stem, f"{edge['source']}:{edge['target']}:{lags}", edge


def within(stored, shown):
    """Whether all that was stored is shown, beside whatever has been added."""
    if isinstance(stored, dict):
        return all(within(value, shown[name]) for name, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(shown) and all(map(within, stored, shown))
    return stored == shown


def check_whole(stored):
    keys = list(dict.fromkeys(key for _, key, _ in stored))
    shown = {key: json.loads(files.to_json(tempsae.show("run", edge=key).edges[0])) for key in keys}
    for stem, key, edge in stored:
        own = {name: edge[name] for name in OWN.get(stem, "").split() if edge.get(name) not in (None, [], {})}
        assert within(own, shown[key]), (stem, key)
        if stem == "probe" and edge["weight"] >= 0:
            assert not edge["examples"] or shown[key]["examples"]
        if stem.startswith("intervene") and edge["verdict"]:
            mode = edge.get("mode") or "steer"
            rows = json.dumps([row for row in all_rows(mode) if row["key"].startswith(key.split("-")[0])])
            assert json.dumps(edge["effect"]) in rows and shown[key]["tests"][mode]["verdict"]
            assert mode in shown[key]["needs_retest"] and "model" not in shown[key]["finding"]


def all_rows(table):
    from tempsae.runs.folder import Run
    from tempsae.runs.graph import Graph

    return json.loads(files.to_json(Graph(Run("run")).table(table).rows))


@pytest.mark.parametrize("old", ["format-1", "format-1-results"], indirect=True)
def test_every_saved_result_is_shown_before_and_after_the_first_write(old, monkeypatch):
    stored, before = list(stored_edges()), sorted(Path("run").rglob("*"))
    scores = json.loads(Path("run/eval.json").read_text())["result"]
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        check_whole(stored)
        page = tempsae.report("run", out="report.html").path.read_text()
        assert all(json.dumps(scores[name]) in page for name in ("r2", "r2_added", "shuffled_max_strength"))
        assert tempsae.info("run", verify=True).details["results"]["intervene"] == "outdated"
    assert sorted(Path("run").rglob("*")) == before
    edges = tempsae.show("run").edges
    tempsae.aggregate("run", edge="2:3:2", name="new")
    assert tempsae.info("run", verify=True).format_version == 3 and tempsae.show("run").edges == edges
    assert Path("run/format-1/eval.json").exists() and not Path("run/eval.json").exists()
    check_whole(stored)


def test_an_old_verdict_is_marked_in_every_view_until_it_is_tested_again(old, capfd):
    assert invoke(["show", "run", "--name", "mine"]) == invoke(["show", "run", "--edge", "0:16:1-2"]) == 0
    assert all(words in capfd.readouterr().err for words in ["pass, retest"])
    for form, words in {"csv": "patch", "graphml": "needs_retest", "latex": "patch: pass, needs a new test"}.items():
        assert words in tempsae.export("run", name="mine", format=form, out="out").path.read_text()
    assert tempsae.show("run", name="mine").to_frame()["needs_retest"][0] == "patch"
    tempsae.intervene("run", mode="ablate", top=1, samples=12)
    sound = tempsae.show("run").edges[0]
    assert (sound.mode, sound.verdict, sound.needs_retest) == ("ablate", "pass", ["patch", "steer"])
    edge = tempsae.intervene("run", name="mine", samples=24).edges[0]
    assert (edge.key, edge.finding, edge.needs_retest) == ("0:16:1-2", "model carries it", [])
    assert len([row for row in all_rows("patch") if row["key"] == edge.key]) == 2


def test_unfinished_work_is_finished_by_the_same_command(old):
    training = {"latents": 16, "topk": 2, "tau": 2, "tokens": 10240, "batch_size": 256}
    assert tempsae.train("store", out="unfinished-run", **training).resumed_from_step == 20
    found = tempsae.load("unfinished-run").dictionary.weights
    torch.testing.assert_close(found, load_file("resumed-dictionary.safetensors"), atol=1e-3, rtol=0)
    assert tempsae.intervene("run", mode="patch", samples=8).tested == 4 and not [*Path("run").glob("intervene*")]


def test_a_damaged_old_file_is_named_and_made_again(old):
    for name in ("features.json", "probe.json", "selections/mine/edges.json"):
        Path("run", name).write_bytes(Path("run", name).read_bytes()[:50])
    with pytest.warns(UserWarning, match="is damaged"):
        with pytest.raises(tempsae.InputError, match="is damaged"):
            tempsae.info("run", verify=True)
        assert tempsae.show("run", name="moved-on").edges
        assert tempsae.probe("run", threshold=0).edges[0].source_label
    assert tempsae.info("run", verify=True).details["results"]["probe"] == "current"
