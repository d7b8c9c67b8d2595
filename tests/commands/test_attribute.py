"""`attribute` in a model whose only mechanism was planted."""

import json
import shutil
import subprocess
from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import pytest
from tempsae_cli.main import invoke

import tempsae
from tempsae import InputError
from tempsae.attribution.parts import Anatomy
from tempsae.reporting import attribution_files
from tests import planted_circuit as planted
from tests import tiny
from tests.planted_circuit import COPIED, HEAD, LAYER, WORD

RAISED = tiny.tokenizer().decode(planted.RAISED)
HOSTILE = "=</svg><b>$x$ \\input{a} 50% _&"
attribute_glued = partial(tempsae.attribute, as_written=True)  # RAISED is a token with no space before it


def pairs(count=40, words=("river",), start=" cat", seed=0):
    """The changed word is four tokens before the last, in prompts of several lengths."""
    generator, found = np.random.default_rng(seed), []
    for number in range(count):
        others = generator.choice([" dog", " over", " runs", " red"], 4 + number % 3)
        before, after = start + "".join(others[4:]), "".join(others[:4])
        prompts = {"clean": f"{before} {words[number % len(words)]}{after}", "corrupt": f"{before} blue{after}"}
        found.append(prompts | {"clean_answer": RAISED, "corrupt_answer": " cat"})
    return found


def saved(folder, records, name="pairs.jsonl"):
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / name


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(attribution_files, "_figure", lambda *_: b"")
    monkeypatch.setattr(attribution_files, "_mechanism", lambda *_: {})


@pytest.fixture(scope="module")
def found(tested_circuit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attribute")
    circuit = shutil.copytree(tested_circuit, folder / "circuit")
    (circuit / "evidence/ablate.json").unlink()
    return attribute_glued(circuit, pairs=saved(folder, pairs()), out=folder / "out")


def test_it_finds_the_planted_features_head_and_edges_and_nothing_else(found):
    assert found.behaviour and (found.pairs, found.accuracy) == (40, 1) and found.gap > 3
    expected = [(f"0/{WORD}", -5), (f"1/{COPIED}", -1), (f"2/{COPIED}", -1)]
    assert [(one.name, one.position) for one in found.features] == expected
    assert (found.features[0].label, found.features[0].tokens) == ("river", [" river"]) and found.features[0].contexts
    assert [(one.layer, one.head) for one in found.heads] == [(LAYER, HEAD)]
    for one in found.features + found.heads:
        assert (one.share, one.share_low, one.share_high, one.swapped) == pytest.approx([1] * 4, abs=0.02)
    assert [(one.share, one.error) for one in found.blocks] == [pytest.approx((1, 0), abs=0.02)] * 3
    assert all(one.share > 0.98 and one.random < 0.75 for one in found.faithfulness)

    edges = {edge.corpus.key: edge for edge in found.edges}
    assert {key: edge.lag for key, edge in edges.items()} == {
        f"0/{WORD}:1/{COPIED}:3-6": 4,
        f"0/{WORD}:2/{COPIED}:3-6": 4,
        f"1/{COPIED}:2/{COPIED}:0": 0,
    }
    for edge in found.edges:
        assert edge.share == pytest.approx(1, abs=0.02) and edge.corpus.verdict == "pass" and edge.corpus.examples


def test_attributions_have_the_planted_sizes_and_agree_with_swaps(tmp_path, no_figures):
    network, sizes = planted.network(), {"cat": 0.4, "river": 1, "hill": -0.3, "dog": 0.7}
    weights = network.transformer.h[LAYER].attn.c_attn.weight
    value = 2 * planted.WIDTH + HEAD * planted.WIDTH // planted.HEADS
    weights[:, value] = 0
    weights[[planted.WORDS.index(word) for word in sizes], value] = weights.new_tensor(list(sizes.values()))
    weights[planted._BLANK, value] = -sum(sizes.values())
    model, text = tiny.save_network(tmp_path / "model", network), planted.text(tmp_path / "text.jsonl", 40)
    run = planted.run(tmp_path / "block-0", model, text, 0)
    result = attribute_glued(run, pairs=saved(tmp_path, pairs(160, list(sizes), " red")))
    assert [planted.WORDS[one.id] for one in result.features] == ["river", "dog", "cat", "hill"]
    for one in result.features:
        margin = 1.5 * (one.share_high - one.share)
        assert one.share == pytest.approx(sizes[planted.WORDS[one.id]] / sum(sizes.values()), abs=margin)
    assert result.blocks[0].pearson > 0.999 and result.edges == []


def test_a_feature_is_chosen_and_sized_by_its_swap_where_a_saturated_head_misleads_gradients(saturated_run, tmp_path):
    endings = [f" {one} {other} red" for one in ("cat", "over", "runs", "blue") for other in ("over", "runs", "blue")]
    answers = {"clean_answer": RAISED, "corrupt_answer": " cat"}
    records = [{"clean": f" cat dog river{end}", "corrupt": f" cat dog blue{end}"} | answers for end in endings]
    result = attribute_glued(saturated_run, pairs=saved(tmp_path, records))
    # The gap runs from the value of `river` to its opposite. The key alone moves all of that, and the value half.
    assert [(one.id, one.share, one.swapped) for one in result.features[:2]] == [
        pytest.approx((planted.MARKER, 1, 1), abs=0.02),
        pytest.approx((planted.CONTENT, 0.5, 0.5), abs=0.02),
    ]
    assert result.features[0].positions == [pytest.approx((-4, 1), abs=0.02)]
    assert (result.routes[0].id, result.routes[0].head, result.routes[0].share) == pytest.approx(
        (planted.MARKER, HEAD, 1), abs=0.02
    )
    assert result.summary().endswith(
        "100% of clean prompts and 100% of corrupt ones. Of the gap, the listed features together move 100% at block 0"
    )
    assert f"from 0/{planted.MARKER}: 100%" in (result.path / "mechanism.html").read_text()
    assert (result.path / "mechanism.pdf").read_bytes().startswith(b"%PDF")


def test_shuffled_answers_and_random_weights_have_no_behaviour(planted_runs, trained_text_run, tmp_path, capsys):
    turned = {"clean_answer": " cat", "corrupt_answer": RAISED}
    generator = np.random.default_rng(0)
    shuffled = [one | turned if generator.integers(2) else one for one in pairs()]
    for run, records in ((planted_runs[0], shuffled), (trained_text_run, pairs())):
        assert invoke(["attribute", str(run), "--pairs", str(saved(tmp_path, records)), "--json"]) == 0
        printed = capsys.readouterr()
        result = json.loads(printed.out)
        assert "no behaviour to explain" in printed.err and not result["behaviour"]
        assert result["features"] == result["heads"] == result["edges"] == result["faithfulness"] == []
        assert [path.name for path in (tmp_path / result["path"]).glob("[!.]*")] == ["attribution.json"]


def test_a_file_that_cannot_show_the_behaviour_is_not_taken_for_a_model_that_lacks_it(planted_runs, tmp_path):
    def attribute(records, **options):
        path = saved(tmp_path, records)
        return tempsae.attribute(planted_runs[0], pairs=path, out="out", overwrite=True, **options)

    def with_ids(right, wrong):
        ids = {"correct_idx": right, "incorrect_idx": wrong}
        return [{"clean": one["clean"], "corrupted": one["corrupt"]} | ids for one in pairs()]

    cat, dog, part_of_a_word = (tiny.tokenizer().encode(text)[-1] for text in (" cat", " dog", "e"))
    one_way = [
        {"clean": one["corrupt"], "clean_answer": (" dog", " red")[number % 2], "corrupt_answer": " cat"}
        for number, one in enumerate(pairs())
    ]
    for records, cause in [
        (one_way, "no other has the answers reversed. Add a field 'corrupt'"),
        (with_ids(cat, dog), "ids may be another tokenizer's"),
        (with_ids(cat, part_of_a_word), "line 1: .* ids seem to be another tokenizer's"),
        (with_ids(cat, 50_000), "line 1: this model has no token id 50000"),
    ]:
        with pytest.raises(InputError, match=cause):
            attribute(records)
        assert not (tmp_path / "out").exists()

    exchanged = [one | {"clean_answer": " cat", "corrupt_answer": RAISED} for one in pairs()]
    assert attribute(exchanged, as_written=True).summary().startswith("The gap runs backwards")
    no_contrast = [one | {"corrupt": one["clean"].replace(" cat", " dog")} for one in pairs()]
    assert (
        attribute(no_contrast, as_written=True)
        .summary()
        .startswith("The corrupt prompts do not change the model's answer")
    )


@pytest.mark.parametrize("form", ["csv", "latex"])
def test_an_export_and_an_attribution_share_a_folder_in_either_order(found, tmp_path, no_figures, form):
    circuit, options = found.path.parent / "circuit", {"pairs": saved(tmp_path, pairs()), "top": 1, "overwrite": True}
    name = "edges.csv" if form == "csv" else "edges.tex"
    first = shutil.copytree(found.path, tmp_path / "first")
    exported = tempsae.export(circuit, format=form, out=first, overwrite=True).path
    assert exported.name == f"selected-{name}" and (first / name).read_bytes() == (found.path / name).read_bytes()

    second = tempsae.export(circuit, format=form, out="second").path
    for _ in range(2):
        attribute_glued(circuit, out="second", **options)
    assert second.name == name and second.read_bytes() == exported.read_bytes()
    assert "pass" in (tmp_path / f"second/task-{name}").read_text()
    assert tempsae.export(circuit, format=form, out="second").path == second


def test_held_out_pairs_choose_nothing(planted_runs, tmp_path, no_figures, monkeypatch):
    seen = []
    in_batches = Anatomy.in_batches
    monkeypatch.setattr(Anatomy, "in_batches", lambda self, *given: seen.append(given) or in_batches(self, *given))
    attribute_glued(planted_runs[:2], pairs=saved(tmp_path, pairs()))
    prompts = {stage: {row.clean.tobytes() for row in rows} for stage, rows in seen}
    held_out = prompts.pop("Testing on held-out pairs")
    assert prompts["Choosing"] and prompts["Choosing edges"] and not any(own & held_out for own in prompts.values())


@pytest.mark.parametrize("form", ["one prompt", "first token", "lengths", "ids", "one answer"])
def test_other_forms_of_pair_find_the_same_feature(planted_runs, tmp_path, no_figures, form):
    (cat,) = tiny.tokenizer().encode(" cat")
    records = {
        "one prompt": [{"clean": one["clean"], "clean_answer": RAISED, "corrupt_answer": " cat"} for one in pairs()]
        + [{"clean": one["corrupt"], "clean_answer": " cat", "corrupt_answer": RAISED} for one in pairs(seed=1)],
        "first token": pairs(90, start="")[::3],
        "lengths": [one | {"corrupt": one["corrupt"].replace("blue", "blue blue")} for one in pairs()],
        "ids": [
            {"clean": one["clean"], "corrupted": one["corrupt"], "correct_idx": planted.RAISED, "incorrect_idx": cat}
            for one in pairs()
        ],
        "one answer": [
            {"two_prefix_prefix_good": one["clean"], "two_prefix_prefix_bad": one["corrupt"], "two_prefix_word": RAISED}
            for one in pairs()
        ],
    }[form]
    result = attribute_glued(planted_runs[0], pairs=saved(tmp_path, records))
    assert result.features[0].id == WORD and result.features[0].swapped == pytest.approx(1, abs=0.1)
    assert result.accuracy == 1 and (result.corrupt_accuracy is None) == form.startswith("one")
    assert result.settings["opening"] == (tiny.END if form == "first token" else "")


def test_unusable_pairs_are_counted_and_too_few_are_refused(planted_runs, tmp_path, no_figures):
    good = pairs(20)
    faults = {
        "corrupt is missing": {"corrupt": None},
        "prompts are the same": {"corrupt": good[0]["clean"]},
        "answers are the same": {"clean_answer": " cat"},
        "longer than": {"clean": " dog" * 30},
        "shares a token": {"clean": " cat riv", "clean_answer": "er"},
    }
    bad = [good[0] | fault for fault in faults.values()]
    with pytest.warns(UserWarning, match="5 of 25 pairs"):
        result = attribute_glued(planted_runs[0], pairs=saved(tmp_path, good + bad))
    for line, (reason, one) in enumerate(zip(faults, result.skipped, strict=True), 21):
        assert one.where.endswith(f"line {line}") and reason in one.reason
    assert result.pairs == 20 and len(pd.read_csv(result.path / "skipped.csv")) == 5
    with pytest.raises(InputError, match=r"3 usable pairs.*too few for an interval.*line 10: corrupt is missing"):
        attribute_glued(planted_runs[0], pairs=saved(tmp_path, good[:3] * 3 + bad), out="none")
    assert not (tmp_path / "none").exists()


def test_it_replaces_only_its_own_files(found, planted_runs, tested_circuit, tmp_path):
    path = saved(tmp_path, pairs())
    (tmp_path / "features.csv").write_text("mine")
    for runs, out, cause in [
        (planted_runs[0], tmp_path, "would replace its features.csv"),
        (planted_runs[0], found.path, "different settings"),
        ([tested_circuit, planted_runs[0]], None, "Give it alone"),
    ]:
        with pytest.raises(InputError, match=cause):
            attribute_glued(runs, pairs=path, out=out)
    assert (tmp_path / "features.csv").read_text() == "mine"


def test_its_files_hold_the_result_and_labels_stay_text(found, tmp_path):
    edges = pd.read_csv(found.path / "edges.csv")
    assert list(edges) == list(found.to_frame("edges")) and set(edges.corpus_verdict) == {"pass"}
    assert (edges.seed[0], edges.held_out_pairs[0]) == (123, found.held_out_pairs) and "river" in repr(found)
    assert json.loads((found.path / "attribution.json").read_text())["heads"][0]["head"] == HEAD

    result = deepcopy(found)
    result.path = tmp_path
    result.features[0].label = result.edges[0].source_label = result.settings["pairs"] = HOSTILE
    attribution_files.write(result)
    assert pd.read_csv("features.csv").label[0] == f"'{HOSTILE}" and result.to_frame().label[0] == HOSTILE
    assert "<b>" not in (tmp_path / "mechanism.html").read_text()
    if shutil.which("pdflatex"):
        parts = "".join(rf"\input{{{path.name}}}" for path in tmp_path.glob("*.tex"))
        paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{parts}\end{{document}}"
        subprocess.run(["pdflatex", "-halt-on-error", paper], check=True, capture_output=True, input=b"")


def test_it_is_a_step_of_recipes(planted_runs, tmp_path, no_figures):
    folder = planted_runs[0].parent
    steps = {
        "extract": {"model": str(folder.parent / "model"), "layer": 0, "context": planted.CONTEXT},
        "train": {"sae": str(folder / "sae"), "tau": 1},
        "attribute": {"pairs": "absent.jsonl"},
    }
    steps["extract"]["data"] = str(planted.text(tmp_path / "text.jsonl", 40))
    (tmp_path / "recipe.yaml").write_text(json.dumps(steps))
    with pytest.raises(InputError, match=r"attribute\.pairs is absent"):
        tempsae.run("recipe.yaml")
    (point,) = tempsae.run("recipe.yaml", set=f"pairs={saved(tmp_path, pairs())}").points
    assert point.steps["attribute"].features[0].id == WORD and point.edges == []
