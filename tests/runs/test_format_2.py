"""What format 2 stored opens whole, and only the results that its faults may have spoiled are marked."""

import json
import os
import shutil
from pathlib import Path

import pytest

import tempsae
from tempsae.artifacts import files
from tests import planted_circuit, tiny
from tests.features.mock_server import serving
from tests.lm import families
from tests.runs.test_migrations import FIXTURES, within

KEY = "2:8:3-6"


@pytest.fixture(autouse=True)
def model(tmp_path, hub_cache, monkeypatch):
    """Works in a copy of the fixtures. Gives the folder of their model, in a Hub cache."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2", tmp_path / "old"))
    folder = families.cached(hub_cache, "example/copier", "main", "3" * 40)
    tiny.save_network(folder, planted_circuit.network())
    return folder


def edit(path, change):
    change(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


def marks(run="run-2"):
    return {mark for edge in tempsae.show(run).edges for mark in edge.needs_retest}


def content(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*.*")}


@pytest.mark.parametrize("run", ["run-2", "circuit"])
def test_sound_results_are_shown_unmarked_before_and_after_the_first_write(run, monkeypatch):
    def check():
        shown = json.loads(files.to_json(tempsae.show(run)))["edges"]
        assert within(json.loads(Path("shown.json").read_text())[run]["edges"], shown) and not marks(run)
        assert "outdated" not in tempsae.info(run, verify=True).details["results"].values()

    before = content(run)
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        check()
    assert content(run) == before
    tempsae.aggregate(run, top=1, min_count=10, name="new")
    assert tempsae.info(run).format_version == 3
    check()


def test_sound_tests_are_not_made_again(model):
    shutil.rmtree(model)
    assert tempsae.intervene("run-2", samples=16).passed == 1 and tempsae.intervene("circuit", samples=16).passed == 4


def without_counts(model):
    Path("run-2/evidence/counts.json").unlink()


def of_another_feature(model):
    edit("run-2/work/patch.json", lambda rows: rows[0]["values"]["edited"]["before"].update(source_span=[0, 5]))


def latent_attention(model):
    edit(model / "config.json", lambda config: config.update(kv_lora_rank=8))


@pytest.mark.parametrize("spoil", [without_counts, of_another_feature, latent_attention])
def test_a_doubtful_verdict_is_marked_and_then_measured_again(spoil, model):
    edit("run-2/work/patch.json", lambda rows: rows[0]["values"]["effect"].update(mean=99.0))
    config = (model / "config.json").read_text()
    spoil(model)
    tempsae.aggregate("run-2", edge=KEY)
    (model / "config.json").write_text(config)
    (old,) = tempsae.show("run-2").edges
    assert (old.needs_retest, old.verdict, old.finding) == (["patch"], "pass", "text regularity")
    (new,) = tempsae.intervene("run-2", samples=16).edges
    assert not new.needs_retest and new.effect == pytest.approx(old.effect, rel=0.01)


def test_linear_attention_marks_a_circuits_tests(model):
    edit(model / "config.json", lambda config: config.update(text_config={"layer_types": ["linear_attention"]}))
    assert marks("circuit") == {"ablate"}


def test_an_unchecked_precision_marks_what_ran_the_model():
    edit("run-2/run.json", lambda manifest: manifest["site"].update(dtype="bfloat16"))
    assert marks() == {"patch"} and "bfloat16" in tempsae.info("run-2").details["doubts"][0]


def test_the_figures_of_one_document_are_marked():
    edit("run-2/run.json", lambda manifest: manifest.update(documents=1))
    assert marks() == {"eval"} and "nothing is held out" in tempsae.info("run-2").details["doubts"][0]
    with pytest.raises(tempsae.InputError, match="one document"):
        tempsae.evaluate("run-2")


@pytest.mark.parametrize("upgraded_first", [False, True])
def test_a_comparison_with_a_run_that_was_replaced_is_marked(upgraded_first):
    if upgraded_first:
        tempsae.aggregate("run-2", edge=KEY, name="new")
    shutil.rmtree("run-1")
    shutil.copytree("run-0", "run-1")
    assert marks() == {"compare"} and tempsae.show("run-2").edges[0].counterparts[0].outdated
    tempsae.compare("run-2", "run-1")
    assert not marks()


@pytest.mark.parametrize(("tau", "marked"), [(6, set()), (4, {"compare"})])
def test_an_absence_is_marked_only_where_it_was_not_weighed(tau, marked):
    edit("run-2/evidence/recurrence.json", lambda rows: rows[0]["values"]["counterparts"][0].update(recurs=False))
    edit("run-1/run.json", lambda manifest: manifest.update(tau=tau))
    assert marks() == marked


def test_too_little_evidence_is_still_the_finding():
    edit("run-2/evidence/patch.json", list.clear)
    doubts = ["Not enough evidence: it occurs in 1 of the held-out documents, repeats aside."]
    edit("run-2/evidence/held-out.json", lambda rows: rows[0]["values"].update(supported=False, doubts=doubts))
    assert tempsae.show("run-2").edges[0].finding == "not enough evidence"


def test_an_explanation_is_kept_and_marked_and_its_saved_replies_are_not_used():
    (old,) = tempsae.show("run-2", feature=2).features
    assert (old.explanation, old.explanation_score, old.needs_retest) == ("It fires on river.", 1, ["explain"])
    assert tempsae.explain("run-2", feature=2).features[0].needs_retest == ["explain"]
    saved = Path("run-2/work/replies.jsonl").read_text()
    with serving(lambda data: old.explanation if isinstance(data, list) else "no") as server:
        result = tempsae.explain("run-2", endpoint=server.url, explainer="mock", feature=2, passages=10)
    (new,) = result.features
    assert (new.explanation_score, new.needs_retest) == (0.5, [])
    assert result.requests == len(saved.strip().splitlines()) - 1  # all but the opening request
    assert Path("run-2/work/replies.jsonl").read_text().startswith(saved)


def test_an_attribution_is_marked_until_it_is_made_again(monkeypatch):
    monkeypatch.setattr("tempsae.reporting.attribution_files._figure", lambda *_: b"")
    before, old = content("attribution"), tempsae.info("attribution").details
    assert old["results"] == {"attribute": "outdated"} and content("attribution") == before
    result = tempsae.attribute("circuit", pairs="pairs.jsonl", as_written=True, out="attribution", overwrite=True)
    assert result.gap == pytest.approx(old["gap"], rel=1e-4)
    assert tempsae.info("attribution").details["results"] == {"attribute": "current"}
