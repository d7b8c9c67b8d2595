"""The command that makes the measured tables, and a real model's guard on what they say."""

import pytest

from benchmarks.results.__main__ import main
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
