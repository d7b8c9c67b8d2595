"""What a report holds, for every kind and state of run."""

import json
import re
import shlex
import shutil

import pytest

import tempsae
from tempsae.artifacts import folders
from tempsae.errors import InputError
from tempsae.reporting.curves import POINTS


def data_of(*runs, **settings):
    page = tempsae.report(runs, **settings).path.read_text("utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def test_missing_and_outdated_results_are_named_and_not_shown(text_run):
    data = data_of(text_run)
    assert data["edges"]
    assert [gap["command"] for gap in data["missing"]] == [
        f"tempsae {step} run" for step in ("probe", "eval", "intervene")
    ]
    tempsae.probe(text_run)
    assert any(edge["examples"] for edge in data_of(text_run)["edges"])
    tempsae.aggregate(text_run, top=3)
    data = data_of(text_run)
    assert data["missing"][0]["state"] == "outdated"
    assert not any(edge["examples"] for edge in data["edges"])
    assert not any(feature["label"] for feature in data["features"].values())


def test_weights_by_lag_and_neighbours_are_the_models(text_run):
    data, model = data_of(text_run), tempsae.load(text_run)
    matrices = [model.M, *(model.B(lag) for lag in range(1, model.tau + 1))]
    for edge in data["edges"]:
        expected = [float(matrix[edge["target"], edge["source"]]) for matrix in matrices]
        assert edge["by_lag"] == pytest.approx(expected, rel=1e-3)
    top = data["edges"][0]
    link = [top["source"], top["target"], top["lag"], pytest.approx(top["strength"], abs=1e-4)]
    assert all(link in data["features"][str(top[end])]["neighbours"] for end in ("source", "target"))


def test_the_command_beside_a_longer_lag_selects_it(text_run):
    tempsae.aggregate(text_run, top=3, min_count=20)
    edge = next(edge for edge in data_of(text_run)["edges"] if edge["rank"] is None)
    words = shlex.split(edge["command"])[3:]
    flags = {flag[2:].replace("-", "_"): int(value) for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert flags["min_count"] == 20 and 2 <= flags["min_lag"] <= edge["lag"]
    chosen = tempsae.aggregate(text_run, **flags).edges
    assert (edge["source"], edge["target"], edge["lag"]) in [(e.source, e.target, e.lag) for e in chosen]


def test_an_edge_appears_once_when_probe_read_part_of_the_selection(text_run):
    tempsae.aggregate(text_run)
    tempsae.probe(text_run, top=2)
    keys = [(edge["source"], edge["target"], edge["lag"]) for edge in data_of(text_run)["edges"]]
    assert len(keys) == len(set(keys))


def test_runs_of_one_name_are_told_apart_and_may_be_unfinished(text_run, tmp_path):
    started = tmp_path / "other" / "run"
    folders.write_manifest(started, folders.RUN, {"finished": False, "settings": {"alpha": 0}})
    lines = (json.dumps({"step": step, "tokens": step, "loss": 1 / step}) for step in range(1, 1001))
    (started / "log.jsonl").write_text("\n".join(lines) + '\n{"step": 10')
    first, second = data_of(text_run, started)["runs"]
    assert (second["name"], second["finished"], second["differs"]) == ("other/run", False, ["alpha"])
    assert first["curves"]["loss"] and len(second["curves"]["loss"]) == POINTS
    assert data_of(started)["missing"][0]["step"] == "train"


def test_only_a_report_is_replaced(text_run, tmp_path):
    assert tempsae.report(text_run).path == tempsae.report(text_run).path == text_run / "report.html"
    notes = shutil.copy(text_run / "run.json", tmp_path / "notes.html")
    with pytest.raises(InputError, match="not a tempsae report"):
        tempsae.report(text_run, out=notes)
    assert notes.read_bytes() == (text_run / "run.json").read_bytes()
    with pytest.raises(InputError, match="is a folder"):
        tempsae.report(text_run, out=tmp_path)
