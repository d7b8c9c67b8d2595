"""What a report holds, for every kind and state of run."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from tempsae_cli.main import invoke

import tempsae
from tempsae.artifacts import folders
from tempsae.edges import FeatureCard
from tempsae.errors import InputError
from tempsae.reporting.contents import NEIGHBOURS
from tempsae.reporting.curves import POINTS
from tempsae.runs.cards import write_cards
from tempsae.runs.folder import Run


def data_of(*runs, **settings):
    page = tempsae.report(runs, **settings).path.read_text("utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def first_of(run, **settings):
    return data_of(run, **settings)["selections"][0]


def test_missing_and_outdated_results_are_named_and_not_shown(text_run):
    shown = first_of(text_run)
    assert shown["edges"] and [gap["step"] for gap in shown["missing"]] == ["probe", "eval", "intervene"]
    tempsae.probe(text_run)
    assert any(edge["examples"] for edge in first_of(text_run)["edges"])
    tempsae.aggregate(text_run, top=3)
    shown = first_of(text_run)
    assert shown["missing"][0]["state"] == "outdated"
    assert not any(edge["examples"] for edge in shown["edges"])


def test_weights_by_lag_and_neighbours_are_the_models(text_run):
    data, model = data_of(text_run), tempsae.load(text_run)
    matrices = np.stack([model.M, *(model.B(lag) for lag in range(1, model.tau + 1))])
    for edge in data["selections"][0]["edges"]:
        assert edge["by_lag"] == pytest.approx(matrices[:, edge["target"], edge["source"]], rel=1e-3)
    count, sd = model.relations.count, model.relations.sd
    assert set(map(str, np.flatnonzero(count))) <= data["features"].keys()
    for source in np.flatnonzero(count):
        targets = [target for target in np.flatnonzero(count >= 100) if target != source]
        strengths = sorted(abs(matrices[1:, target, source]).max() * sd[source] / sd[target] for target in targets)
        found = [link for link in data["features"][str(source)]["neighbours"] if link[0] == source and link[2]]
        expected = [strength for strength in strengths[::-1][:NEIGHBOURS] if strength]
        assert [abs(link[3]) for link in found] == pytest.approx(expected, abs=1e-4)


def test_a_users_label_comes_before_a_card_and_a_card_before_an_earlier_probe(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/run", tmp_path / "run")
    mine, carded, old, *_ = json.loads((run / "probe.json").read_bytes())["result"]["features"]
    write_cards(Run(run), [FeatureCard(one["id"], 1, "card") for one in (mine, carded)])
    (tmp_path / "labels.json").write_text(json.dumps({mine["id"]: "mine"}))
    data = data_of(run, labels=tmp_path / "labels.json")
    assert [data["features"][str(one["id"])]["label"] for one in (mine, carded, old)] == ["mine", "card", old["label"]]
    assert list(data["selections"][0]["edges"][0]["tests"]) == ["steer"]


def test_general_edges_lead_unless_a_selection_is_named(text_run):
    assert "--rank general" in data_of(text_run)["general"]
    tempsae.aggregate(text_run, top=3, name="a")
    tempsae.aggregate(text_run, top=3, rank="general", name="b")
    data = data_of(text_run)
    assert [one["name"] for one in data["selections"]] == ["b", "", "a"] and data["general"] is None
    assert first_of(text_run, name="a")["commands"]["intervene"] == "tempsae intervene RUN --mode patch --name a"
    assert (text_run / "selections/a/report.html").exists()
    with pytest.raises(InputError, match="The choices are: a, b"):
        tempsae.report(text_run, name="other")


def test_the_command_beside_a_longer_lag_tests_it_and_outdates_nothing(text_run):
    tempsae.aggregate(text_run, top=3, min_count=20)
    before = first_of(text_run)
    edge = next(edge for edge in before["edges"] if edge["rank"] is None)
    for call in edge["command"].split(" | "):
        words = [str(text_run) if word in ("RUN", "-") else word for word in shlex.split(call)[1:]]
        assert invoke(words + ["--samples", "4"] * (words[0] == "intervene")) == 0
    own, added = data_of(text_run)["selections"]
    assert own["options"] == before["options"] and added["options"]["min_count"] == 20 and not added["missing"]
    (found,) = (one for one in added["edges"] if one["key"] == edge["key"])
    assert found["rank"] and "patch" in found["tests"]
    assert added["name"] + " " not in next(one for one in own["edges"] if one["key"] == edge["key"])["command"]


def test_an_edge_appears_once_when_probe_read_part_of_the_selection(text_run):
    tempsae.aggregate(text_run)
    tempsae.probe(text_run, top=2)
    keys = [edge["key"] for edge in first_of(text_run)["edges"]]
    assert len(keys) == len(set(keys))


@pytest.mark.parametrize(("name", "form"), [("figure.pdf", "figures"), ("a.SVG", "figures"), ("table.tex", "latex")])
def test_a_file_of_another_kind_is_refused(tmp_path, name, form):
    with pytest.raises(InputError, match=f"export --format {form}"):
        tempsae.report("run", out=tmp_path / name)


def test_runs_of_one_name_are_told_apart_and_may_be_unfinished(text_run, tmp_path):
    started = tmp_path / "other" / "run"
    folders.write_manifest(started, folders.RUN, {"finished": False, "settings": {"alpha": 0}})
    lines = (json.dumps({"step": step, "tokens": step, "loss": 1 / step}) for step in range(1, 1001))
    (started / "log.jsonl").write_text("\n".join(lines) + '\n{"step": 10')
    first, second = data_of(text_run, started)["runs"]
    assert (second["name"], second["finished"], second["differs"]) == ("other/run", False, ["alpha"])
    assert first["curves"]["loss"] and len(second["curves"]["loss"]) == POINTS
    assert first_of(started)["missing"][0]["step"] == "train"


def test_only_a_report_is_replaced(text_run, tmp_path):
    assert tempsae.report(text_run).path == tempsae.report(text_run).path == text_run / "report.html"
    notes = shutil.copy(text_run / "run.json", tmp_path / "notes.html")
    with pytest.raises(InputError, match="not a tempsae report"):
        tempsae.report(text_run, out=notes)
    assert notes.read_bytes() == (text_run / "run.json").read_bytes()
    with pytest.raises(InputError, match="is a folder"):
        tempsae.report(text_run, out=tmp_path)
