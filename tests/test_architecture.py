"""What docs/architecture.md promises."""

import ast
import re
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path

from tempsae_cli.terminal import console
from tempsae_cli.views import view

import tempsae
from tempsae.edges import AggregateResult, Edge, Overlap
from tempsae.evidence.selection import Selection
from tempsae.registry import COMMANDS, Saves, command
from tempsae.runs.folder import Run
from tempsae.runs.saved import Saved
from tempsae.settings import common
from tempsae.settings.selection import SelectionName

ROOT = Path(__file__).parent.parent


def test_imports_point_up_the_list():
    section = (ROOT / "docs/architecture.md").read_text().split("## Where things are")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    level = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    wrong = []
    for path in (ROOT / "tempsae").rglob("*.py"):
        own = Path(path.relative_to(ROOT).parts[1]).stem
        for node in ast.parse(path.read_text()).body if own != "__init__" else ():
            if isinstance(node, ast.ImportFrom) and (parts := node.module.split("."))[0] == "tempsae":
                used = parts[1:2] or [alias.name for alias in node.names]
                wrong += [f"{path.relative_to(ROOT)} imports {name}" for name in used if level[name] > level[own]]
    assert not wrong


def test_no_two_records_of_an_edge_share_a_field():
    assert max(Counter(field.name for record in Edge.__bases__ for field in fields(record)).values()) == 1


def test_one_declaration_makes_an_analysis_that_is_saved_printed_and_outdated(text_run, request, capsys):
    @dataclass
    class Settings(SelectionName):
        run: common.Run

    class Result(AggregateResult):
        pass

    request.addfinalizer(lambda: COMMANDS.pop("mine"))

    @command("mine", Settings, saves=Saves(("mine",), (Overlap,), "a constant"))
    def mine(settings: Settings) -> Result:
        selection = Selection.ensure(saved := Saved.writable(Run(settings.run), settings.name))
        edges = [edge.joined(Overlap(0.4321)) for edge in selection.edges]
        return saved.save("mine", settings, selection.options.essential(), Result(saved.run.path, edges, ""))

    console().print(view(mine(text_run)))
    assert re.search(r"overlap.*0\.4321", capsys.readouterr().err, re.DOTALL)
    assert "0.4321" in tempsae.export(text_run, format="csv", out=text_run / "edges.csv").path.read_text()
    tempsae.aggregate(text_run, top=3)
    assert Saved(Run(text_run)).state("mine") == "outdated"


def test_asking_for_more_edges_than_were_named_outdates_nothing(text_run):
    tempsae.aggregate(text_run, edge=["1:2:1"])
    tempsae.evaluate(text_run, splice_tokens=0)
    tempsae.probe(text_run, top=200)
    assert Saved(Run(text_run)).state("eval") == "current"
