"""Saved results: a command adds what is missing, and no command, kill or full disk loses anything."""

import errno
import json
import os
import random
import shutil
from contextlib import suppress

import pytest

import tempsae
from tempsae import InputError
from tempsae.artifacts import files
from tempsae.causal import experiment
from tempsae.graph.keys import Key, Nodes
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.runs.results import ResultFiles
from tests import tiny


@pytest.fixture
def run(text_run):
    tempsae.aggregate(text_run, rank="standardised", top=4)
    return text_run


@pytest.fixture(scope="module")
def tested_run(trained_text_run, tmp_path_factory):
    run = shutil.copytree(trained_text_run, tmp_path_factory.mktemp("tested") / "run")
    tempsae.aggregate(run, rank="standardised", top=2)
    tempsae.probe(run, threshold=0)
    tempsae.intervene(run, samples=4)
    return run


def rows(run):
    graph = Graph(Run(run))
    return {
        (name, row.key, json.dumps(row.made_with)): row.values
        for name, table in graph.tables().items()
        for row in table.rows
    }


def test_nodes_at_several_sites_share_one_numbering():
    nodes = Nodes({0: 10, 3: 5})
    assert [nodes.name(node) for node in (0, 9, 10, 14)] == ["0/0", "0/9", "3/0", "3/4"]
    assert nodes.key("0/9:3/4:2-6") == Key(9, 14, 2, 6) and nodes.key_name(Key(9, 14, 0, 0)) == "0/9:3/4:0"
    for name in ("3/5", "2/0", "4", -1):
        with pytest.raises(InputError, match="0/0 to 0/9, and 3/0 to 3/4"):
            nodes.number(name)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(2))
def test_no_order_of_commands_and_mishaps_loses_changes_or_moves_a_result(run, text_store, seed, monkeypatch):
    """Commands are killed, their run is remade under them, and what they saved is damaged."""
    chance, rename, writing = random.Random(seed), os.replace, ResultFiles.writing
    saved, kills, tables = {}, [], set()
    monkeypatch.setattr(experiment, "GROUP_TRIALS", 8)
    commands = [
        lambda: tempsae.aggregate(run, rank=chance.choice(["raw", "standardised"]), top=chance.randint(1, 5)),
        lambda: tempsae.aggregate(run, edge=["1:2:1", "1:2:1-3"], name="mine"),
        lambda: tempsae.probe(run, top=chance.randint(1, 6), threshold=chance.choice([0, 1])),
        lambda: tempsae.evaluate(run, splice_tokens=0),
        lambda: tempsae.intervene(run, top=chance.randint(1, 4), samples=chance.choice([4, 5])),
        lambda: tempsae.intervene(run, edge="1:2:1", samples=4, mode=chance.choice(["patch", "steer"])),
    ]

    def kill(command):
        writes = iter(range(chance.randint(0, 4), -99, -1))

        def dying(*paths):
            if not next(writes):
                kills.append(command)
                raise Killed
            rename(*paths)

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(os, "replace", dying)
            command()

    def overwrite(command):
        writes = iter(range(chance.randint(0, 1), -99, -1))

        def too_late(self, name):
            if not next(writes):
                remake(run, text_store, seed=chance.randrange(1000))
            return writing(self, name)

        with monkeypatch.context() as patch, pytest.raises(InputError, match="was replaced while"):
            patch.setattr(ResultFiles, "writing", too_late)
            command()
            tempsae.intervene(run, top=2, samples=4, seed=chance.randrange(1000))  # it has work to save
        assert not saved_results(run)
        saved.clear()
        tempsae.aggregate(run, rank="standardised", top=4)

    def damage(command):
        """Only the damaged table loses rows, and its command makes them again as they were."""
        command()
        whole = tempsae.intervene(run, edge="3:4:1", samples=4).edges[0].tests
        damaged = [run / "evidence/patch.json", run / "work/patch.json"][: chance.randint(1, 2)]
        for path in damaged:
            path.write_bytes(path.read_bytes()[: chance.randint(0, 99)])
        with pytest.warns(UserWarning, match="is damaged"):
            with pytest.raises(InputError, match="is damaged"):
                tempsae.info(run, verify=True)
            assert tempsae.intervene(run, edge="3:4:1", samples=4).edges[0].tests == whole
        for key in [key for key in saved if key[0] == "patch"]:
            del saved[key]

    order = chance.sample([kill] * 14 + [overwrite] * 2 + [damage] * 2, 18)
    for command, mishap in zip(chance.sample(commands * 3, 18), order, strict=True):
        mishap(command)
        now = rows(run)
        assert saved.items() <= now.items()
        saved.update(now)
        tables.update(name for name, _, _ in now)
        tempsae.info(run, verify=True)
    assert len(kills) >= 3 and len(tables) >= 4


def test_a_second_selection_computes_only_its_new_edges(run):
    first = tempsae.intervene(run, samples=8).edges
    tempsae.evaluate(run, splice_tokens=0)
    assert tempsae.intervene(run, samples=8, top=1).tested == 1
    tempsae.aggregate(run, rank="standardised", top=5)
    events = []
    with tempsae.listen(events.append):
        second = tempsae.intervene(run, samples=8).edges
        tempsae.evaluate(run, splice_tokens=0)
    assert [edge.tests for edge in second[:4]] == [edge.tests for edge in first[:4]] and second[4].verdict
    assert [event.total for event in events if event.text == "Patching"] == [1]
    assert not [event for event in events if "Refit" in event.text]


def test_top_neither_shortens_a_selection_nor_outdates_a_result(text_run):
    assert len(tempsae.probe(text_run, top=2).edges) == 4 < len(tempsae.show(text_run).edges)
    tempsae.aggregate(text_run, top=2)
    tempsae.evaluate(text_run, splice_tokens=0)
    tempsae.probe(text_run, top=3)
    assert [edge.supported is not None for edge in tempsae.show(text_run).edges] == [True, True, False] * 2


def test_a_pair_has_one_rule_for_its_lags_and_each_range_is_an_edge(run):
    assert [edge.key for edge in tempsae.aggregate(run, edge=["14:4:1", "14:4:1-3"], name="a").edges] == [
        "14:4:1",
        "14:4:1-3",
    ]
    tested = tempsae.intervene(run, edge="5:6:2-4", samples=4).edges[0]
    shown, chosen = tempsae.show(run, edge="5:6").edges[0], tempsae.aggregate(run, edge="5:6", rank="raw").edges[0]
    assert shown.key == chosen.key == "5:6:2-4" and shown.tests == chosen.tests == tested.tests
    assert tested.reason in tempsae.export(run, format="csv", out=run / "out").path.read_text()
    assert tempsae.show(run, edge="7:8").edges[0].key == tempsae.aggregate(run, edge="7:8", rank="raw").edges[0].key


def test_each_passage_knows_its_text(run, tmp_path):
    (path := tmp_path / "new.txt").write_text(" ".join(tiny.documents(3, seed=5)))
    held_out, new = tempsae.probe(run, threshold=0).edges[0], tempsae.probe(run, data=path, threshold=0).edges[0]
    assert {one.origin for one in held_out.examples} == {"held-out text"}
    assert {one.origin for one in new.examples} == {"new text"}
    path.write_text(" ".join(tiny.documents(3, seed=6)))
    newer = tempsae.probe(run, data=path, threshold=0).edges[0]
    assert tempsae.show(run).edges[0].examples == newer.examples + new.examples + held_out.examples


@pytest.mark.parametrize("name", ["features/cards.json", "evidence/passages.json", "selections/a/selection.json"])
def test_a_damaged_file_is_named_blocks_nothing_else_and_is_made_again(run, name):
    def make():
        tempsae.aggregate(run, rank="raw", top=2, name="a")
        return tempsae.probe(run).edges

    whole = make()
    (run / name).write_bytes(b"" if "selection" in name else (run / name).read_bytes()[:99])
    with pytest.warns(UserWarning, match=f"{name} is damaged"):
        with pytest.raises(InputError, match=f"{name} is damaged"):
            tempsae.info(run, verify=True)
        assert tempsae.report(run).path.exists() and make() == whole
    assert tempsae.info(run, verify=True).finished


def test_a_full_disk_leaves_aggb_and_the_selection_as_they_were(run, monkeypatch):
    def full(*_):
        raise files.write_failure(run, OSError(errno.ENOSPC, "No space left"))

    before = {path: path.read_bytes() for path in run.glob("*.*")}
    monkeypatch.setattr(files, "write_json", full)
    with pytest.raises(tempsae.TempsaeError, match="disk is full"):
        tempsae.aggregate(run, min_lag=2)
    assert {path: path.read_bytes() for path in run.glob("*.*")} == before


def test_a_finished_command_writes_nothing_and_a_kills_leavings_go(run):
    (left := run / "evidence" / f".passages.json.0a{files.PARTIAL_SUFFIX}").touch()
    commands = (tempsae.probe, tempsae.evaluate, lambda run: tempsae.intervene(run, samples=4))
    first = [command(run) for command in commands]
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*.*s*")}
    shutil.move(model := Run(run).site.model, f"{model}-away")
    try:
        tempsae.aggregate(run, rank="standardised", top=4)
        assert [command(run) for command in commands][-1] == first[-1]
    finally:
        shutil.move(f"{model}-away", model)
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*.*s*")} == before and not left.exists()


def test_a_name_that_no_folder_could_have_is_refused(run):
    with pytest.raises(InputError, match="--name must be"):
        tempsae.aggregate(run, name="\U00020000" * 64)


def test_a_pass_among_few_edges_must_survive_the_correction_for_more(run):
    graph = Graph(Run(run))
    links = graph.links(graph.selection(None).keys)

    def tested(some):
        rows = [{"passes": len(some) < 3, "among": len(some)}] * len(some)
        return graph.fill_together("test", some, {}, lambda: rows, lambda row: row["passes"])[0]

    assert [tested(links[:count])["among"] for count in (1, 2, 4, 1, 8)] == [1, 1, 4, 4, 4]
    assert not graph.edges(links)[0].extra["passes"]


def test_show_judges_a_selected_edge_as_eval_will(run):
    keys = [edge.key for edge in tempsae.aggregate(run, rank="standardised", top=40, min_count=5).edges][::8]
    shown = {edge.key: edge.doubts for key in keys for edge in tempsae.show(run, edge=key).edges}
    assert shown.items() <= {edge.key: edge.doubts for edge in tempsae.evaluate(run, splice_tokens=0).edges}.items()


@pytest.mark.parametrize("row", [{"weight": 1.0}, {"documents": 0.5}])
def test_a_column_that_would_spoil_an_edge_is_not_saved(run, row):
    graph = Graph(Run(run))
    with pytest.raises(tempsae.TempsaeError, match="The table mine has"):
        graph.fill("mine", graph.links(["1:2:1"]), {}, lambda _: [row])
    assert "mine" not in graph.tables()


def test_an_analysis_does_not_replace_a_damaged_selection(run):
    (run / "selection.json").write_text("{")
    with pytest.warns(UserWarning), pytest.raises(InputError, match="Run `aggregate` again"):
        tempsae.probe(run)
    assert (run / "selection.json").read_text() == "{"


def remake(run, store, **changes):
    tempsae.train(store, out=run, overwrite=True, **tiny.TRAINING | {"tokens": "2k"} | changes)


def saved_results(run):
    patterns = ("evidence/*", "features/*", "work/*.json", "**/selection.json")
    return [path.name for pattern in patterns for path in run.glob(pattern)]


@pytest.mark.parametrize(
    "command",
    [
        lambda run: tempsae.intervene(run, samples=4),
        lambda run: tempsae.probe(run),
        lambda run: tempsae.aggregate(run, rank="raw", top=2),
    ],
    ids=["intervene", "probe", "aggregate"],
)
def test_no_result_reaches_a_run_that_took_the_folder_meanwhile(run, text_store, command, monkeypatch):
    writing = ResultFiles.writing

    def too_late(self, name):
        remake(run, text_store)
        return writing(self, name)

    monkeypatch.setattr(ResultFiles, "writing", too_late)
    with pytest.raises(InputError, match="was replaced while"):
        command(run)
    assert not saved_results(run) and tempsae.info(run, verify=True).finished


def test_a_run_that_was_deleted_is_not_brought_back_by_a_result(run):
    graph = Graph(Run(run))
    shutil.rmtree(run)
    with pytest.raises(InputError, match="was replaced while"):
        graph.table("mine").add({}, {"1:2:1": {"mine": 1}})
    assert not run.exists()


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("evidence/passages.json", '"examples"', '"exampels"'),
        ("evidence/passages.json", '"origin"', '"orign"'),
        ("evidence/counts.json", '"lift"', '"lfit"'),
        ("evidence/counts.json", '"key": "', '"key": "9'),
        ("evidence/patch.json", '"verdict"', '"verdct"'),
        ("features/cards.json", '"label"', '"lable"'),
    ],
)
def test_a_misspelt_key_names_its_file(tested_run, tmp_path, name, right, wrong):
    run = shutil.copytree(tested_run, tmp_path / "run")
    (run / name).write_text((run / name).read_text().replace(right, wrong))
    with pytest.warns(UserWarning, match=f"{name} is damaged"):
        with pytest.raises(InputError, match=f"{name} is damaged"):
            tempsae.info(run, verify=True)
        assert tempsae.show(run, edge="1:2:1", feature=1).edges
