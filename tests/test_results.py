"""The command that makes the measured tables, and a real model's guard on what they say."""

import pytest

import tempsae
from benchmarks.results import tables
from benchmarks.results.__main__ import main
from tempsae.lm import hub
from tempsae.lm.language_model import LanguageModel


@pytest.mark.slow
def test_one_command_makes_every_table_and_makes_nothing_twice(tiny_model, text_file, tmp_path, monkeypatch):
    small = ["extract.tokens=12k", "train.latents=32", "train.topk=4", "train.tokens=12k", "aggregate.top=3"]
    small += ["circuit:extract.layer=[0, 2]", "quickstart:extract.layer=1"]
    arguments = [
        f"--out={tmp_path}",
        f"--model={tiny_model}",
        f"--data={text_file}",
        *(f"--set={one}" for one in small),
    ]
    assert main(arguments) == 0
    page = (tmp_path / "results.md").read_text()
    assert all(
        part in page for part in ("shuffled | 0 | 0", "no gain from context", "by total effect", "loss recovered")
    )
    monkeypatch.setattr(LanguageModel, "tracer", None)
    assert main([*arguments, "--only=circuit", "--only=block"]) == 0
    assert page.startswith((tmp_path / "results.md").read_text())


@pytest.mark.real
def test_a_real_pythia_has_its_known_mechanisms_and_beats_its_controls(tmp_path):
    try:
        hub.revision(hub.canonical("pythia-70m-deduped"))
    except tempsae.InputError as error:
        pytest.skip(f"The real model cannot be fetched, so nothing guards the README's figures: {error}")
    (point,) = tempsae.run("circuit", out=tmp_path).points
    made, tested = point.steps["circuit"], point.steps["intervene"]

    def is_found(source, raised):
        own = [edge for edge in tested.edges if source in edge.source_label.split(" | ") and edge.verdict == "pass"]
        return any(edge.heads and any(token.startswith(raised) for token in edge.through_predicts) for edge in own)

    known = {"(": ")", "[": "]", '"': '"', "#": "\n", "def": "(", "if": ":"}  # each opens what the other closes
    assert sum(map(is_found, known, known.values())) >= 4
    assert tested.passed >= 28 and tables.shuffled_passes(made.path, tested.samples) <= 3
    assert made.context.gain_low > 0.4 and made.context_explained > max(0.45, 1.5 * made.context.curve[-1].random)
    assert tested.listed_targets > tested.listed_edges > 0.05
