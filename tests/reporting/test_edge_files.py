"""Edges as CSV and GraphML, and the folder that an export claims."""

import csv
import json
from dataclasses import replace

import networkx as nx
import pytest

import tempsae
from tempsae.base.errors import InputError
from tempsae.graph.edge import CausalTest, GroupCounts
from tempsae.reporting.edge_files import as_csv, as_graphml
from tempsae.results import Edge
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tests.reporting.records import TESTS

FORMATS = ("csv", "graphml")
EDGE = Edge(
    "delayed",
    1,
    2,
    3,
    -0.5,
    -0.25,
    support=7,
    beyond_token=False,
    tests={"steer": CausalTest(verdict="fail", mode="steer")},
)


def rows_of(content):
    return list(csv.DictReader(content.decode().splitlines(keepends=True)))


def test_both_files_share_a_folder_with_labels_and_evidence(text_run, tmp_path):
    tempsae.aggregate(text_run, rank="standardised", top=5)
    tempsae.probe(text_run)
    edges = tempsae.evaluate(text_run, splice_tokens=0).edges
    top, labels = edges[0], tmp_path / "labels.json"
    labels.write_text(json.dumps({top.source: "mine 🙂"}))
    table, graph = (tempsae.export(text_run, out=tmp_path, format=form, labels=labels).path for form in FORMATS)
    rows = rows_of(table.read_bytes())
    assert len(rows) == len(edges)
    assert (rows[0]["source_label"], rows[0]["target_label"].lstrip("'")) == ("mine 🙂", top.target_label)
    assert (float(rows[0]["lift_low"]), rows[0]["verdict"], rows[0]["patch_verdict"]) == (top.lift_low, "", "")
    assert [row["finding"] for row in rows] == [edge.finding for edge in edges]
    assert [row["token_lift"] for row in rows if row["token_lift"]] == [
        str(e.token_lift) for e in edges if e.token_lift
    ]
    graph = nx.read_graphml(graph, node_type=int, force_multigraph=True)
    assert graph.number_of_edges() == len(edges)
    assert graph.nodes[top.source]["label"] == "mine 🙂"
    assert graph[top.source][top.target]["e0"]["lift_low"] == top.lift_low


@pytest.mark.parametrize("label", ["=SUM(A1)", "+1", "-x", "@a", "\t=1", "\r=1", " =1"])
def test_a_cell_that_looks_like_a_formula_stays_text(trained_text_run, label):
    edge = replace(EDGE, source_label=label, target_label='a=b, "c"\n')
    (row,) = rows_of(as_csv([edge], Graph(Run(trained_text_run))))
    assert (row["source_label"], row["target_label"], row["weight"]) == (
        f"'{label}",
        edge.target_label,
        "-0.5",
    )


def test_graphml_keeps_parallel_edges_any_text_and_links(trained_text_run):
    run = Run(trained_text_run)
    run.blocks[None] = replace(run.blocks[None], neuronpedia='model/20-res"?#')
    edges = [
        replace(EDGE, source_label="\x1b[0m\0<&>\r\n🙂"),
        replace(EDGE, kind="instantaneous", lag=0, lag_low=0, lag_high=0),
    ]
    graph = nx.parse_graphml(as_graphml(edges, Graph(run)).decode(), node_type=int)
    delayed, instantaneous = graph[1][2].values()
    assert (delayed["lag"], instantaneous["lag"], delayed["beyond_token"]) == (3, 0, False)
    assert delayed["source_label"] == "\\x1b[0m\\x00<&>\\r\n🙂"
    assert graph.nodes[2]["link"] == "https://www.neuronpedia.org/model/20-res%22%3F%23/2"


def test_new_evidence_follows_the_released_columns(trained_text_run):
    released = (
        "kind,source,target,lag,source_label,target_label,weight,strength,support,lift,overlap,lift_low,lift_high,"
        "documents,partial_correlation,beyond_token,recurs,effect,effect_low,effect_high,p_value,verdict,example,"
        "source_link,target_link,"
    )
    groups = {"legal\x1b": GroupCounts(5, 3, 2.5)}
    rich = Edge("delayed", 1, 2, 3, 0.5, 0.25, lag_low=2, lag_high=6, doubts=["a", "b"], groups=groups, tests=TESTS)
    edges, names = [EDGE, replace(rich, extra={"novelty": 0.0})], Graph(Run(trained_text_run))
    assert as_csv(edges, names).startswith(released.encode()) and as_csv([], names).startswith(released.encode())
    old, new = rows_of(as_csv(edges, names))
    assert (old["steer_verdict"], old["patch_verdict"]) == ("fail", "")
    assert [new[f"{mode}_verdict"] for mode in ("patch", "ablate", "steer")] == ["pass", "inconclusive", "fail"]
    assert (new["lag_high"], new["doubts"], new["novelty"]) == ("6", "a; b", "0.0")
    assert (new["group_legal\x1b_lift_within"], new["patch_after_activation"]) == ("2.5", "0.5")
    found = nx.parse_graphml(as_graphml(edges, names).decode(), node_type=int)[1][2]["e1"]
    assert (found["patch_effect_share"], found["group_legal\\x1b_support"], found["novelty"]) == (0.75, 5, 0)


def test_a_named_selection_is_exported_and_the_run_is_only_read(text_run, tmp_path):
    edges = tempsae.aggregate(text_run, name="long", min_lag=2, top=3).edges
    before = {path: path.stat().st_mtime_ns for path in (text_run, *text_run.rglob("*"))}
    for form in ("saelens", "latex", "graphml", "csv"):
        path = tempsae.export(text_run, out=tmp_path / "out", format=form, name="long").path
    assert [int(row["source"]) for row in rows_of(path.read_bytes())] == [edge.source for edge in edges]
    tempsae.export(text_run, out=tmp_path / "out", format="csv", name="long", top=1)
    assert [row["kind"] for row in rows_of(path.read_bytes())] == ["delayed", "instantaneous"]
    assert before == {path: path.stat().st_mtime_ns for path in (text_run, *text_run.rglob("*"))}
    with pytest.raises(InputError, match="Did you mean 'long'"):
        tempsae.export(text_run, out=tmp_path, format="csv", name="longg")


@pytest.mark.parametrize(("form", "name"), [("csv", "edges.csv"), ("graphml", "edges.graphml"), ("latex", "edges.tex")])
def test_another_programs_file_needs_overwrite(text_run, tmp_path, form, name):
    path = tmp_path / name
    path.write_text("source,target\n")
    with pytest.raises(InputError, match="--overwrite"):
        tempsae.export(text_run, out=tmp_path, format=form)
    assert path.read_text() == "source,target\n"
    tempsae.export(text_run, out=tmp_path, format=form, overwrite=True)
    assert tempsae.export(text_run, out=tmp_path, format=form).path == path


def test_a_finished_saelens_export_is_left_alone_and_checked(trained_text_run, tmp_path):
    weights = tempsae.export(trained_text_run, out=tmp_path).path / "sae_weights.safetensors"
    before = weights.stat().st_ino
    tempsae.export(trained_text_run, out=tmp_path)
    assert weights.stat().st_ino == before and (tmp_path / "relations.safetensors").exists()
    weights.write_bytes(b"cut")
    with pytest.raises(InputError, match="damaged"):
        tempsae.export(trained_text_run, out=tmp_path)
    tempsae.export(trained_text_run, out=tmp_path, overwrite=True)


def test_a_dense_dictionary_exports_its_edges_only(tmp_path):
    run = tempsae.synth(dim=3, samples=20_000, min_mcc=0, out=tmp_path / "run").path
    with pytest.raises(InputError, match="--format csv"):
        tempsae.export(run, out=tmp_path / "sae")
    assert not (tmp_path / "sae").exists()
    rows = rows_of(tempsae.export(run, out=tmp_path, format="csv").path.read_bytes())
    assert rows and all(row["lift"] == "" for row in rows)
