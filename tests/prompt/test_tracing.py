"""`trace` in models whose mechanisms were planted."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest
from tempsae_cli.main import invoke

import tempsae
from tempsae import InputError
from tempsae.prompt import neuronpedia, shortlist
from tempsae.runs.folder import Run
from tests import planted_circuit as planted
from tests import tiny
from tests.planted_circuit import ASKER, CONTENT, COPIED, HEAD, LAYER, MARKER, WORD

RAISED = tiny.tokenizer().decode(planted.RAISED)
TEXT = " cat dog over river blue runs red"  # for the saturated head: the decoy is at 1, and the marker at 3
COPYING = " cat dog river red red red"


def test_a_saturated_head_is_followed_by_key_value_and_query(saturated_run):
    result = tempsae.trace(saturated_run, TEXT)
    word = result.predictions[0]
    assert word.token == RAISED and not result.shortlisted and not result.caveats
    assert [(one.id, one.position) for one, _ in word.sources[:1]] == [(MARKER, 3)]
    found = {one.id: (effect, heads) for (one, effect), heads in zip(word.sources, word.heads, strict=True)}
    # Without the key the head reads the opposite value, and without the value it reads nothing.
    assert found[MARKER][0] == pytest.approx(2 * found[CONTENT][0], rel=0.01)
    assert {feature: list(map(str, heads)) for feature, (_, heads) in found.items()} == {
        MARKER: [f"{LAYER}.{HEAD} by key (100%)"],
        CONTENT: [f"{LAYER}.{HEAD} by value (100%)"],
        ASKER: [f"{LAYER}.{HEAD} by query (100%)"],
    }
    assert word.embeddings[0][0].position == 3 and len(word.embeddings) == 7
    assert len(word.errors) == 6 and max(abs(effect) for _, effect in word.errors) < 0.01 * found[MARKER][0]


@pytest.mark.parametrize("limit", ["--removals", "the work"])
def test_a_shortlist_keeps_what_gradients_miss_and_says_that_it_is_one(saturated_run, monkeypatch, limit):
    monkeypatch.setattr(shortlist, "WORK", {"cpu": 0})
    monkeypatch.setattr(shortlist, "_FEWEST", 6 if limit == "the work" else 100)
    result = tempsae.trace(saturated_run, TEXT, removals=6 if limit == "--removals" else None)
    assert result.predictions[0].sources[0][0].id == MARKER
    assert result.shortlisted and "shortlisted 6 of the 20" in result.caveats[0] and "shortlist" in result.summary()
    assert None in [one.answer_effect for one in result.features]


def test_moving_the_marker_moves_the_head_and_the_word(saturated_run, capfd):
    edits = ["--remove", str(MARKER), "--set", f"0/{MARKER}@-5=1", "--answer", RAISED]
    assert invoke(["trace", str(saturated_run), TEXT, *edits, "--json"]) == 0
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    assert [(one["position"], round(one["before"]), one["after"]) for one in result["edits"]] == [(2, 0, 1), (3, 1, 0)]
    before, after = (result[name][0] for name in ("unedited", "predictions"))
    assert before["id"] == after["id"] == planted.RAISED and before["probability"] > 0.99 > 0.01 > after["probability"]
    assert result["next_tokens"][0].items() >= {"before": before["probability"], "after": after["probability"]}.items()
    (head,) = result["changed_heads"]
    assert (head["layer"], head["head"]) == (LAYER, HEAD)
    np.testing.assert_allclose([head["before"], head["after"]], np.eye(7)[[3, 2]], atol=1e-3)
    assert "3 « river»: 1.00 to 0.00" in printed.err
    # In the edited model, the marker that was set is what keeps the head off the decoy.
    assert [(one["id"], one["position"]) for one, _ in after["sources"][:1]] == [(MARKER, 2)]
    assert [(one["id"], one["position"]) for one, _ in before["sources"][:1]] == [(MARKER, 3)]


def test_an_edit_changes_the_later_blocks_features(tested_circuit):
    result = tempsae.trace(tested_circuit, COPYING, remove=f"0/{WORD}@2", removals=0)
    changed = {(one.name, one.position) for one in result.changed_features if one.after == 0 < one.before}
    assert changed == {(f"{layer}/{feature}", at) for layer in (1, 2) for feature, at in ((WORD, 2), (COPIED, 5))}
    assert result.unedited[0].token == RAISED and result.next_tokens[0].after < 0.01
    assert result.removals == 0 and result.caveats == ["No removals were tried, so no sources are given."]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"remove": 8}, "no feature 8. Its features are 0 to 7"),
        ({"remove": "1/2"}, "no feature 1/2"),
        ({"remove": "2@7"}, "has 7 tokens, so a position is 0 to 6"),
        ({"set": "2@-8=1"}, "or -1 to -7"),
        ({"set": "2@0=1"}, "cannot read ' cat'"),
        ({"set": "2=1"}, "--set must be FEATURE@POSITION=VALUE"),
        ({"set": "2@1=nan"}, "--set must be"),
        ({"remove": "2@1=1"}, "--remove must be"),
        ({"remove": "2@3", "set": "2@-4=2"}, "a second value"),
        ({"answer": ""}, "--answer is empty"),
    ],
)
def test_an_edit_that_cannot_be_made_is_refused_with_the_cause(saturated_run, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        tempsae.trace(saturated_run, TEXT, out=tmp_path / "trace.html", **options)
    assert not list(tmp_path.iterdir())


def test_removing_what_does_not_fire_says_so(saturated_run):
    with pytest.warns(UserWarning) as warned:
        result = tempsae.trace(saturated_run, TEXT, remove=[f"{MARKER}@2", 0], removals=0)
    assert [str(one.message).split(": ")[1] for one in warned] == [
        "the feature does not fire there. It fires at 3.",
        "the feature does not fire in this text.",
    ]
    assert result.edits == result.changed_heads == [] and result.predictions == result.unedited


def test_an_answer_is_explained_first_with_the_space_that_it_needs(saturated_run):
    with pytest.warns(UserWarning, match="is 2 tokens, so its first is explained: ' dog'"):
        result = tempsae.trace(saturated_run, " cat river", answer=["river", " dog runs"], removals=0)
    assert [word.token for word in result.predictions[:2]] == [" river", " dog"]


def test_a_circuits_path_leads_from_the_word_through_the_head(tested_circuit):
    result = tempsae.trace(tested_circuit, COPYING, top=1)
    sources = {(one.name, one.position) for one, effect in result.predictions[0].sources if effect > 1}
    assert sources == {(f"0/{WORD}", 2), (f"1/{COPIED}", 5), (f"2/{COPIED}", 5)}
    (carried,) = [edge for edge in result.paths if edge.lag]
    assert (carried.source_place, carried.target_place) == ((0, 2, WORD), (1, 5, COPIED))
    assert list(map(str, carried.heads)) == [f"{LAYER}.{HEAD} by value (100%)"]
    fed = {one.target.place: (one.source.kind, one.source.position) for one in result.inflows}
    assert fed[0, 2, WORD] == ("embedding", 2)


def share_from_embeddings(graph):
    """Of all that flows into the words. It is what the site calls the replacement score."""
    kinds = {node["node_id"]: node["feature_type"] for node in graph["nodes"]}

    def share(name):
        links = [link for link in graph["links"] if link["target"] == name]
        if not links:
            return float(kinds[name] == "embedding")
        return np.average([share(link["source"]) for link in links], weights=[abs(link["weight"]) for link in links])

    return share(next(node["node_id"] for node in graph["nodes"] if node.get("is_target_logit")))


def test_neuronpedias_graph_runs_from_the_embeddings_and_shows_what_is_unexplained(tested_circuit, tmp_path):
    graph = json.loads(tempsae.trace(tested_circuit, COPYING, out=tmp_path / "my graph (1).json").path.read_text())
    links = {(link["source"], link["target"]) for link in graph["links"]}
    river = planted.ids()[WORD]
    assert links >= set(
        pairwise([f"E_{river}_2", f"0_{WORD}_2", f"1_{COPIED}_5", f"2_{COPIED}_5", f"3_{planted.RAISED}_5"])
    )
    named = {end for link in links for end in link} | set(graph["qParams"]["pinnedIds"])
    assert named <= {node["node_id"] for node in graph["nodes"]}
    assert graph["metadata"]["slug"] == "my-graph-1" and "feature_details" not in graph["metadata"]
    # The head needs the word, and the two positions that it matches. No feature holds a position.
    assert share_from_embeddings(graph) == pytest.approx(1 / 3, abs=0.01)

    # No dictionary reads the first token, so nothing explains this.
    unread = json.loads(tempsae.trace(tested_circuit, " river red red red", out=tmp_path / "b.json").path.read_text())
    assert share_from_embeddings(unread) < 0.01


@pytest.mark.parametrize(
    ("model", "page", "scan", "source_set"),
    [("openai-community/gpt2", None, "gpt2-small", None), ("/my gpt2", "gpt2-small/0-res-jb", "gpt2-small", "res-jb")],
)
def test_neuronpedia_is_given_its_own_names(saturated_run, model, page, scan, source_set):
    run, result = Run(saturated_run), tempsae.trace(saturated_run, TEXT, removals=0)
    object.__setattr__(run.site, "model", model)
    object.__setattr__(run.blocks[None], "neuronpedia", page)
    found = neuronpedia._metadata("日本語", run, result)
    assert found["scan"] == scan and re.fullmatch(r"[\w.-]+", found["slug"], re.ASCII)
    assert found.get("feature_details", {}).get("neuronpedia_source_set") == source_set


def test_it_replaces_only_its_own_files_and_none_for_a_run_that_was_replaced(saturated_run, tmp_path, monkeypatch):
    (tmp_path / "labels.json").write_text("{}")
    with pytest.raises(InputError, match="not written by tempsae"):
        tempsae.trace(saturated_run, TEXT, out=tmp_path / "labels.json")
    for name in ("graph.pdf", "graph.pdf", "graph.json", "graph.json"):
        tempsae.trace(saturated_run, " cat", out=tmp_path / name)
    assert (tmp_path / "graph.pdf").read_bytes().startswith(b"%PDF")

    def replace_the_run(_):
        monkeypatch.setattr(Run, "_time_of_writing", lambda _: 0)

    monkeypatch.setattr("tempsae.reporting.trace_files.require_replaceable", replace_the_run)
    with pytest.raises(InputError, match="was replaced while"):
        tempsae.trace(saturated_run, TEXT, out=tmp_path / "late.html")
    assert not (tmp_path / "late.html").exists()
