"""The manual's Python examples and its tutorials run."""

import json
import re
import runpy
import shlex
from pathlib import Path
from string import Template

import numpy as np
import pytest
from tempsae_cli.main import invoke

import tempsae

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_python_examples_run(tmp_path, tiny_model, monkeypatch, capsys, real):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(code if real else code.replace("pythia-70m-deduped", str(tiny_model)), {})
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("explained variance", "delayed", "prompts of held-out", "--topk 500"))


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorial_runs(tmp_path, tiny_model, text_file, monkeypatch, capsys, real):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    first, *others = "".join(blocks).splitlines()
    monkeypatch.chdir(tmp_path)
    small = [f"extract.model={tiny_model}", f"extract.data={text_file}", "layer=1", "extract.tokens=20k"]
    small += ["latents=64", "topk=4", "train.tokens=30k", "intervene.top=2"]
    changes = [] if real else [word for setting in small for word in ("--set", setting)]
    assert invoke([*re.fullmatch(r"RUN=\$\(tempsae (.*)\)", first)[1].split(), *changes]) == 0
    run = capsys.readouterr().out.strip()
    delayed = [edge for edge in tempsae.probe(run).edges if edge.lag]
    edge = next(e for e in delayed if not real or (e.source_label[0], e.target_label[0]) == ("(", ")"))
    names = {"RUN": run, "OPEN": edge.source, "CLOSE": edge.target}
    for line in others:
        assert invoke(shlex.split(Template(line).substitute(names))[1:]) == 0, (line, capsys.readouterr().err)
    assert (tmp_path / "trace.html").exists() and str(edge.source) in "".join(
        map(Path.read_text, Path("tables").glob("*.tex"))
    )
    tested = tempsae.show(run, edge=[f"{edge.source}:{edge.target}"]).edges[0]
    assert tested.mode == "patch" and (tested.finding == "model carries it") == real  # the tiny model is random


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tag_tutorial_moves_its_marker(tmp_path, tiny_model, monkeypatch, capsys, real):
    page = (ROOT / "docs/tutorial-tags.md").read_text()
    small = {"pythia-70m-deduped --layer 3": f"{tiny_model} --layer 1", "50k": "5k", "300k": "5k", "512": "32"}
    for given, smaller in {} if real else small.items():
        page = page.replace(given, smaller)
    monkeypatch.chdir(tmp_path)
    names = {"MARKER": "0"}  # the tiny model is random, so it has none
    for line in "".join(re.findall(r"```bash\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *arguments = shlex.split(Template(line).substitute(names))
        if program == "python":
            runpy.run_path(ROOT / arguments[0])
        elif program.startswith("PROMPT="):
            names["PROMPT"] = program.removeprefix("PROMPT=")
        else:
            assert invoke(arguments) == 0, (line, capsys.readouterr().err)
        if real and arguments[:1] == ["attribute"]:
            marker = json.loads(Path("tags-task/attribution.json").read_text())["features"][0]
            names["MARKER"] = "{layer}/{id}".format(**marker)
    assert Path("tags.pdf").exists() and Path("moved.pdf").exists()
    if real:
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], found := {})
        # Each row has the probabilities of the tag and of the decoy, and then the attention to each.
        as_it_is, removed, moved = (np.mean(figures, axis=0) for figures in found["rows"].values())
        assert min(as_it_is[::2]) > 0.5 > max(removed[::2]) and min(moved[1::2]) > 0.5
