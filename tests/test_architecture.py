"""What docs/architecture.md promises."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from tempsae_cli.terminal import console
from tempsae_cli.views import view

import tempsae
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.settings.registry import COMMANDS

ROOT = Path(__file__).parent.parent


def test_imports_point_up_the_list():
    section = (ROOT / "docs/architecture.md").read_text().split("## Where things are")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    level = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    wrong = []
    for path in (ROOT / "tempsae").rglob("*.py"):
        own = Path(path.relative_to(ROOT).parts[1]).stem
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else ():
            if isinstance(node, ast.ImportFrom) and (parts := node.module.split("."))[0] == "tempsae":
                used = parts[1:2] or [alias.name for alias in node.names]
                wrong += [f"{path.relative_to(ROOT)} imports {name}" for name in used if level[name] > level[own]]
    assert not wrong


def test_the_analysis_in_the_docs_is_saved_and_shown(text_run, tmp_path, monkeypatch, request, capsys):
    _, code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    request.addfinalizer(lambda: COMMANDS.pop("rarity"))
    (tmp_path / "rarity.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("rarity")
    result, count = tempsae.rarity(text_run), tempsae.load(text_run).relations.count
    ratio = count[result.edges[0].source] / count[result.edges[0].target]
    console().print(view(result))
    assert result.edges[0].extra == {"rarity": ratio} and "rarity" in capsys.readouterr().err
    assert str(ratio) in tempsae.export(text_run, format="csv", out=text_run / "out").path.read_text()
    assert tempsae.info(text_run).details["results"]["rarity"] == "current"


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("tempsae/**/__init__.py")} <= {*listed}


def test_the_causal_test_in_the_docs_finds_the_planted_effect(tested_circuit):
    code, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    exec(code, names := {})
    circuit = Run(tested_circuit)
    planted, other = names["after_removal"](circuit, Graph(circuit).links(["0/2:2/8:3-6", "0/1:2/8:3-6"]))
    assert (planted[0] - planted[1] > 0.9).all() and other[0] == pytest.approx(other[1], abs=0.01)


def test_no_two_public_classes_share_a_name():
    sources = [path.read_text() for folder in ("tempsae", "cli") for path in (ROOT / folder).rglob("*.py")]
    names = Counter(name for source in sources for name in re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
