"""`compare`, on runs whose features and edges are known."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from tempsae_cli.main import invoke
from tokenizers import Tokenizer, normalizers

import tempsae
from tempsae import InputError
from tempsae.artifacts import files, folders
from tempsae.evidence.recurrence import counterparts, short_names
from tempsae.evidence.shared_text import shared_codes
from tempsae.graph import matching
from tempsae.graph.keys import Key, Link
from tempsae.model.relations import Entries
from tempsae.runs.folder import Run
from tempsae.sequences.codes import CodeFiles, Codes
from tests import planted_circuit as planted
from tests import tiny
from tests.graph import worlds


def rewritten(run, out, codes, relations=lambda same: same):
    """A copy of a run, with each chunk of its codes and its relations changed."""
    shutil.copytree(run, out)
    old, manifest = Run(run), json.loads((out / "run.json").read_bytes())
    for part in (old.training_codes, old.held_out_codes):
        for path, chunk in zip(part.paths, CodeFiles(part.paths, part.n), strict=True):
            name = f"codes/{path.name}"
            manifest["files"][name] = files.write_arrays(out / name, codes(chunk).arrays())
    name = "relations.safetensors"
    manifest["files"][name] = files.write_arrays(out / name, relations(old.relations).arrays())
    files.write_json(out / "run.json", manifest)
    return out


def test_every_edge_recurs_with_its_features_permuted_and_rescaled(text_run, tmp_path):
    generator = np.random.default_rng(0)
    new, scale = generator.permutation(96), (10 ** generator.uniform(-2, 2, 96)).astype(np.float32)
    mixing = sparse.csr_array((scale, (np.arange(96, dtype=np.int32), new.astype(np.int32))))

    def relations(old):
        source, target, lag, weight = old.edges
        edges = Entries(new[source], new[target], lag, weight * scale[target] / scale[source])
        return replace(old, edges=edges, sd=(old.sd * scale)[new.argsort()], order=old.order[new.argsort()])

    other = rewritten(text_run, tmp_path / "other", lambda codes: replace(codes, z=codes.z @ mixing), relations)
    before = sorted(other.rglob("*"))
    for rank in ("general", "standardised"):
        tempsae.aggregate(text_run, rank=rank, top=30)
        result = tempsae.compare(text_run, other)
        (totals,) = result.runs
        assert totals.delayed + totals.instantaneous == len(result.edges) > 30 and totals.matched_share == 1
        assert totals.delayed_by_chance < totals.delayed / 4
        for edge in result.edges:
            (one,) = edge.counterparts
            assert one.key == f"{new[edge.source]}:{new[edge.target]}:{edge.lags}" and edge.recurs == 1
            assert (one.strength_ratio, one.source_correlation) == pytest.approx((1, 1), abs=1e-3)
            assert one.lift == pytest.approx(edge.lift)
    assert (totals.matched_correlation, totals.matched_on) == (pytest.approx(1), "held-out text")
    (partner,) = tempsae.show(text_run, feature=edge.source).features[0].partners
    assert (partner.run, partner.feature, partner.correlation) == ("other", str(new[edge.source]), 1)
    assert sorted(other.rglob("*")) == before


def test_an_edge_does_not_recur_where_it_is_weaker_reversed_absent_or_at_other_lags(text_run):
    run, other = Run(text_run), Run(text_run)
    ends = np.argsort(-run.count)[:12].reshape(6, 2).T
    run.relations = replace(run.relations, edges=Entries(*ends, np.full(6, 2), np.ones(6)))
    weights, lags = np.array([1, 0.6, 0.4, -1, 0, 1]), np.array([2, 2, 2, 2, 2, 3])
    other.relations = replace(run.relations, edges=Entries(*ends, lags, weights))
    found, _ = counterparts(run, run.weights.links([Key(*pair, 2, 2) for pair in ends.T.tolist()]), other, "other")
    assert [one.recurs for one in found] == [True, True, False, False, False, False]
    assert [one.strength_ratio for one in found[:3]] == pytest.approx([1, 0.6, 0.4])
    assert "under half" in found[2].reason and "no weight" in found[5].reason


def test_an_edge_whose_features_both_split_in_three_keeps_its_whole_strength():
    generator = np.random.default_rng(0)
    own = worlds.fire(generator, (60_000, 2), 0.01)
    parts = np.concatenate([own[:, [end]] * (generator.integers(3, size=(60_000, 1)) == range(3)) for end in (0, 1)], 1)
    matches = matching.match(sparse.csr_array(own), sparse.csr_array(parts), signed=False)
    source, target = np.mgrid[0:3, 3:6].reshape(2, -1)
    theirs = matching.Strengths(Entries(source, target, np.ones(9, int), np.full(9, 0.3 / 3)), 6, range(6))
    kept = matching.kept(Link("delayed", 0, 1, 1, 1, 0.3), 0.3, matches.take(0), matches.take(np.array([1])), theirs)
    assert kept.share == pytest.approx([1], abs=0.01)


def test_planted_edges_recur_in_another_mixture_and_not_in_an_independent_world(tmp_path):
    def trained(name, world, mixture):
        (tmp_path / name).mkdir()
        z = worlds.pairs(np.random.default_rng(world), 300, 6, 2, 4, rate=0.03)
        options = {"latents": 24, "topk": 2, "tau": 4, "tokens": "100k", "batch_size": 256, "lr": 0.02}
        return worlds.trained(z, 24, np.random.default_rng(mixture), tmp_path / name, **options)

    (run, truth), (same, _), (independent, _) = trained("a", 0, 1), trained("b", 0, 2), trained("c", 5, 1)
    tempsae.aggregate(run, top=6)
    with pytest.warns(UserWarning, match="same sequences"):
        result = tempsae.compare(run, [same, independent])
    real = [edge for edge in result.edges if edge.lag and truth[edge.target] == truth[edge.source] + 6]
    assert len(real) >= 5 and all(edge.counterparts[0].recurs for edge in real)
    assert result.runs[0].delayed_by_chance < 1
    unrelated = result.runs[1]  # although its directions and its relations are the same
    assert (unrelated.delayed, unrelated.delayed_by_chance, unrelated.matched_share) == (0, 0, 0)


@pytest.fixture(scope="module")
def by_letters(trained_text_run, tmp_path_factory):
    """The same run as if its tokenizer had only bytes, each feature firing on its token's last."""
    run, tokenizer = Run(trained_text_run), tiny.tokenizer()
    letters = [
        tokenizer.convert_tokens_to_ids(list(name)) for name in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    ]

    def spelled_out(codes):
        sizes = np.array([len(letters[token]) for token in codes.tokens])
        last = (sizes.cumsum() - 1).astype(np.int32)
        spread = sparse.csr_array((np.ones(len(codes), np.float32), (last, np.arange(len(codes), dtype=np.int32))))
        starts = (last + 1 - sizes)[np.arange(len(codes)) - codes.position]
        position = (np.arange(sizes.sum()) - starts.repeat(sizes)).astype(np.int32)
        tokens = np.concatenate([letters[token] for token in codes.tokens]).astype(np.int32)
        return type(codes)(spread @ codes.z, codes.mask.repeat(sizes), position, tokens, codes.document.repeat(sizes))

    other = Run(rewritten(trained_text_run, tmp_path_factory.mktemp("letters") / "run", spelled_out))
    other.site = replace(run.site, tokenizer="letters")
    return run, other


def test_features_match_across_tokenizers_and_lags_stretch(by_letters):
    run, other = by_letters
    nodes = np.flatnonzero(run.count > 100)
    shared = shared_codes(run, other, nodes)
    assert np.allclose(shared.own.toarray(), shared.other[:, nodes].toarray()) and shared.own.shape[0] > 5000
    assert 2 < shared.stretch < 4
    assert matching.stretched(Link("delayed", 0, 1, 2, 1, 1, lag_low=2, lag_high=4), 3).key[2:] == (4, 12)


def test_another_block_and_context_and_a_part_of_the_text(text_run, tiny_model, text_file, tmp_path):
    part = tmp_path / "part.jsonl"
    part.write_text("".join(text_file.read_text().splitlines(keepends=True)[:50:-1]))
    store = tempsae.extract(model=tiny_model, layer=0, data=part, context=48, out=tmp_path / "store").path
    other = tempsae.train(store, out=tmp_path / "other", **tiny.TRAINING | {"latents": 64, "tokens": "30k"}).path
    tempsae.aggregate(text_run, rank="standardised", top=20)
    (totals,) = tempsae.compare(text_run, other).runs
    assert totals.matched_share > 0.8 and totals.delayed >= 10 > 3 * totals.delayed_by_chance


def test_runs_that_share_no_text_are_refused(text_run, tmp_path):
    other = rewritten(text_run, tmp_path / "other", lambda codes: replace(codes, tokens=codes.tokens[::-1].copy()))
    with pytest.raises(InputError, match="share no text"):
        tempsae.compare(text_run, other)
    assert not (text_run / "evidence/recurrence.json").exists()


def test_a_circuit_is_compared_with_a_circuit(tested_circuit, planted_runs, tmp_path):
    circuit = shutil.copytree(tested_circuit, tmp_path / "all")
    fewer = tempsae.circuit(planted_runs[:2], firings=16, out=tmp_path / "fewer").path
    edges = {edge.key: edge for edge in tempsae.compare(circuit, [tested_circuit, fewer]).edges}
    assert all(edge.counterparts[0].recurs for edge in edges.values())
    same, earlier = edges[f"0/{planted.WORD}:2/{planted.COPIED}:3-6"].counterparts
    assert same.verdict == "pass" and earlier.recurs and earlier.key == f"0/{planted.WORD}:1/{planted.COPIED}:3-6"
    one_target = tempsae.circuit(planted_runs, target=f"2/{planted.COPIED}", firings=16, out=tmp_path / "one").path
    result = tempsae.compare(circuit, one_target)
    for edge in result.edges:
        assert edge.counterparts[0].recurs or edge.counterparts[0].reason == "not weighed there"
    assert result.runs[0].delayed == result.runs[0].delayed_compared > 0 and result.runs[0].not_weighed > 5
    with pytest.raises(InputError, match="circuits with circuits"):
        tempsae.compare(circuit, planted_runs[2])


def test_it_is_printed_and_exported_without_a_local_path(text_run, trained_text_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")  # so that the path's length breaks no phrase
    tempsae.aggregate(text_run, rank="standardised", top=3)
    with pytest.raises(InputError, match="Run `compare`"):
        tempsae.export(text_run, format="comparison", out=tmp_path / "out")
    assert invoke(["compare", str(text_run), str(trained_text_run), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["runs"][0]["delayed"] == 3 and "by chance" in printed.err
    for _ in range(2):  # it knows its own files
        out = tempsae.export(text_run, format="comparison", out=tmp_path / "out").path
    rows = list(csv.DictReader((out / "comparison.csv").read_text().splitlines()))
    assert [(row["run"], row["key"]) for row in rows] == [(trained_text_run.name, row["edge_key"]) for row in rows]
    assert len(rows) == 6 and (out / "comparison.pdf").read_bytes().startswith(b"%PDF")
    assert short_names([tmp_path / "a/run", tmp_path / "b/run"]) == ["a/run", "b/run"]


def test_a_recipe_compares_each_point_of_its_grid_with_the_others(tiny_model, text_file, tmp_path):
    steps = {
        "extract": {"model": str(tiny_model), "layer": 1, "data": str(text_file), "context": 32},
        "train": tiny.TRAINING | {"tokens": "10k", "latents": 32},
        "aggregate": {"rank": "standardised", "top": 3},
        "compare": None,
        "grid": {"train.seed": [1, 2]},
    }
    (recipe := tmp_path / "seeds.yaml").write_text(json.dumps(steps))
    assert "compare" not in tempsae.run(recipe, out=tmp_path / "out", index=0).points[0].steps
    points = tempsae.run(recipe, out=tmp_path / "out").points
    assert [point.edges[0].counterparts[0].run for point in points] == ["seed-2", "seed-1"]


def tokenized(run, out, texts, normalizer):
    """A copy of a run that read these texts under other rules, with one feature that fires on `x`."""
    backend = Tokenizer.from_file(str(run / "tokenizer.json"))
    backend.normalizer = normalizer
    ids = [backend.encode(text).ids for text in texts]
    tokens, lengths = np.concatenate(ids).astype(np.int32), list(map(len, ids))
    z = np.zeros((len(tokens), 96), np.float32)
    z[:, 0] = tokens == backend.token_to_id("x")
    position = np.concatenate(list(map(np.arange, lengths))).astype(np.int32)
    codes = Codes(sparse.csr_array(z), np.ones(len(z), bool), position, tokens, np.arange(len(ids)).repeat(lengths))
    shutil.copytree(run, out)
    backend.save(str(out / "tokenizer.json"))
    opened = Run(out)
    opened.manifest.files["tokenizer.json"] = files.checksum_of(out / "tokenizer.json")
    opened.held_out_codes, opened.training_codes = [codes], []
    return opened


@pytest.mark.parametrize(
    "normalizer",
    [
        normalizers.NFC(),
        normalizers.NFKC(),
        normalizers.BertNormalizer(strip_accents=True, lowercase=True),
        normalizers.Replace("\n", " "),
    ],
    ids=["composed", "compatible", "uncased", "no line ends"],
)
def test_a_document_is_the_same_under_any_tokenizers_rules(trained_text_run, tmp_path, normalizer):
    words = ["cafe\u0301", "E\u0301te\u0301", "\ufb01n", "\uff21\u00a0b", "x", "x\n", "\u1112\u1161\u11ab", "日本"]
    texts = [" ".join(np.random.default_rng(seed).choice(words, 60)) for seed in range(20)]
    plain = tokenized(trained_text_run, tmp_path / "plain", texts, normalizers.Sequence([]))
    shared = shared_codes(plain, tokenized(trained_text_run, tmp_path / "other", texts, normalizer))
    assert (shared.own != shared.other).nnz == 0 and shared.own.sum() == "".join(texts).count("x")
    assert shared.own.max() == 1


def test_the_pairing_is_the_best_one_to_one():
    generator = np.random.default_rng(0)
    own = worlds.fire(generator, (4000, 90), 0.05)
    other = own @ (generator.random((90, 70)) < 0.03) * (generator.random((4000, 70)) < 0.8)
    own[:, 0] = 0
    found = matching.one_to_one(sparse.csr_array(own), sparse.csr_array(other), signed=False)
    live = other[:, other.any(0)]
    dense = np.corrcoef(own[:, 1:].T, live.T)[:89, 89:].clip(min=0)
    assert found.mean == pytest.approx(dense[linear_sum_assignment(dense, maximize=True)].mean(), abs=1e-3)
    partners = found.partner[found.partner >= 0]
    assert len(set(partners)) == len(partners) and np.isnan(found.correlation[0]) and found.mean < dense.max(0).mean()


def fewer_features(old):
    kept = np.arange(0, old.n, 2)
    return replace(old, kept=kept, edges=old.edges.take((old.edges.source % 2 == 0) & (old.edges.target % 2 == 0)))


def fewer_lags(old):
    return replace(old, edges=old.edges.take(old.edges.lag <= 1), offset=old.offset[:2])


@pytest.mark.parametrize(
    ("narrowed", "weighed"),
    [(fewer_features, lambda edge: not (edge.source % 2 or edge.target % 2)), (fewer_lags, lambda edge: edge.lag < 2)],
)
def test_what_the_other_run_did_not_weigh_is_left_out_of_the_count(text_run, tmp_path, narrowed, weighed, capsys):
    other = rewritten(text_run, tmp_path / "other", lambda same: same, narrowed)
    tempsae.aggregate(text_run, rank="standardised", top=30)
    result = tempsae.compare(text_run, other)
    left_out = [edge for edge in result.edges if edge.counterparts[0].recurs is None]
    assert len(left_out) == result.runs[0].not_weighed > 0
    assert left_out == [edge for edge in result.edges if not weighed(edge)]
    assert all(edge.counterparts[0].reason.startswith("not weighed there") for edge in left_out)
    assert all(edge.counterparts[0].recurs_by_weight for edge in result.edges if weighed(edge))
    assert result.runs[0].delayed_compared + result.runs[0].instantaneous_compared + len(left_out) == len(result.edges)
    assert b"not weighed elsewhere" in tempsae.export(text_run, format="latex", out=tmp_path).path.read_bytes()


def test_a_pair_that_was_not_weighed_is_not_shown_as_having_no_weight(text_run, tmp_path):
    run = rewritten(text_run, tmp_path / "fewer", lambda same: same, fewer_features)
    (edge,) = tempsae.show(run, edge="1:2:1").edges
    assert (edge.weighed, edge.finding, edge.total_effect) == (False, "not weighed", None)


@pytest.mark.parametrize("fate", ["remade", "being remade", "moved with it and remade"])
def test_counterparts_in_a_run_that_was_replaced_are_outdated(text_run, text_store, tmp_path, fate):
    other = shutil.copytree(text_run, tmp_path / "other")
    edge = tempsae.aggregate(text_run, rank="standardised", top=2).edges[0]
    tempsae.compare(text_run, other)
    if fate == "moved with it and remade":
        text_run, other = (shutil.copytree(run, tmp_path / "moved" / run.name) for run in (text_run, other))
    assert not tempsae.show(text_run).edges[0].needs_retest
    if fate == "being remade":
        folders.write_manifest(other, folders.RUN, {"finished": False, "settings": {}})
    else:
        tempsae.train(text_store, out=other, overwrite=True, **tiny.TRAINING | {"tokens": "2k"})
    out = tempsae.export(text_run, format="comparison", out=tmp_path / "out").path
    assert {row["outdated"] for row in csv.DictReader((out / "comparison.csv").read_text().splitlines())} == {"True"}
    assert b"outdated" in tempsae.export(text_run, format="latex", out=out).path.read_bytes()
    assert tempsae.show(text_run, feature=edge.source).features[0].partners[0].outdated


def test_eval_sets_an_edge_of_m_beside_the_plain_correlation(text_run, tmp_path):
    tempsae.aggregate(text_run, rank="standardised", top=8)
    result = tempsae.evaluate(text_run, splice_tokens=0)
    z = np.concatenate([codes.z.toarray()[codes.mask] for codes in Run(text_run).held_out_codes])
    with np.errstate(invalid="ignore"):
        plain = np.nan_to_num(np.corrcoef(z.T)) - 2 * np.eye(96)
    of_m = [edge for edge in result.edges if edge.is_of_m and edge.weight > 0]
    assert [edge.correlation for edge in of_m] == pytest.approx([plain[e.source, e.target] for e in of_m], abs=1e-4)
    assert result.m_most_correlated >= sum(plain[edge.source].argmax() == edge.target for edge in of_m) > 0
    assert all((edge.correlation_rank == 1) == (plain[edge.source].argmax() == edge.target) for edge in of_m)
    assert b"no evidence of cause" in tempsae.export(text_run, format="latex", out=tmp_path).path.read_bytes()
