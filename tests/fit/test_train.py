"""Training, judged by what it recovers of planted truth."""

import json

import numpy as np
import pytest
import torch

import tempsae
from tempsae import InputError
from tempsae.base.ranks import ALONE
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.plan import Plan
from tempsae.runs.folder import Run, read_log
from tempsae.settings.training import TrainSettings
from tempsae.store.split import split
from tempsae.synthetic.sparse import TAU, SparseWorld
from tests import tiny

SMALL = {"latents": 32, "topk": 4, "tau": 3, "tokens": "20k"}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A run on a sparse world whose free features also make a border trap and an inhibition."""
    generator, folder = np.random.default_rng(1), tmp_path_factory.mktemp("planted")
    world = SparseWorld.draw(48, generator)
    z = world.codes(1000, generator)
    taken = {feature for source, target, *_ in world.triggers for feature in (source, target)}
    last, first, blocker, blocked = sorted(set(range(96)) - taken)[:4]
    z[:, -1, last], z[:, 0, first] = 1, 1
    z[:, :, blocker] = generator.random((1000, 64)) < 0.1
    z[:, 3:, blocked] = (generator.random((1000, 61)) < 0.3) * (z[:, :-3, blocker] == 0)
    store = tiny.store_of(z @ world.directions, folder)
    run = tempsae.train(store, out=folder / "run", latents=96, topk=8, tau=TAU).path
    truth = (tempsae.load(run).dictionary.directions().numpy() @ world.directions.T).argmax(1)
    edges = [(truth[e.source], truth[e.target], e.lag, e.weight) for e in tempsae.aggregate(run, top=10_000).edges]
    return world, edges, (last, first), (blocker, blocked)


def test_planted_edges_come_out_on_top_with_their_lags(planted):
    world, edges, *_ = planted
    wanted = {trigger[:3] for trigger in world.triggers if trigger[2]}
    assert {lag for *_, lag in wanted} == set(range(1, 13))
    assert len({edge[:3] for edge in edges[: len(wanted)]} & wanted) >= 0.95 * len(wanted)


def test_planted_pairs_come_out_in_m(planted):
    world, edges, *_ = planted
    wanted = {frozenset(trigger[:2]) for trigger in world.triggers if not trigger[2]}
    found = [frozenset(edge[:2]) for edge in edges if not edge[2]][: len(wanted)]
    assert len(set(found) & wanted) >= 0.9 * len(wanted)


def test_no_edge_spans_two_sequences(planted):
    _, edges, border, _ = planted
    assert not [edge for edge in edges if edge[:2] == border and edge[2]]


def test_a_negative_edge_keeps_its_sign(planted):
    _, edges, _, inhibition = planted
    (edge,) = [edge for edge in edges if edge[:2] == inhibition and edge[2]]
    assert edge[2] == 3 and edge[3] < -0.1


def test_the_joint_stage_alone_learns_triggers(tmp_path, array_store):
    run = tempsae.train(array_store, out=tmp_path, latents=32, topk=4, tau=8, refit=False, tokens="200k").path
    world = SparseWorld.draw(16, np.random.default_rng(0))
    truth = (tempsae.load(run).dictionary.directions().numpy() @ world.directions.T).argmax(1)
    found = [(truth[e.source], truth[e.target], e.lag) for e in tempsae.aggregate(run, top=4).edges if e.lag]
    assert len(found) == 4 and set(found) <= {trigger[:3] for trigger in world.triggers}
    assert read_log(run)[-1]["noise"] < read_log(run)[-1]["code_l1"]


def test_the_reported_figures_are_those_of_the_loaded_model_on_held_out_documents(text_store, trained_text_run):
    store, model, run = tempsae.open_store(text_store), tempsae.load(trained_text_run), Run(trained_text_run)
    parts = split(store)
    assert len(set(store.index.document[parts.held_out])) == 20
    assert not set(store.index.document[parts.held_out]) & set(store.index.document[parts.training])
    batch, quality = store.read(parts.held_out), run.manifest.quality
    for x, key in [(batch.activations[batch.mask], ""), (batch.activations, "_unmasked")]:
        explained = 1 - (x - model.decode(model.encode(x))).square().sum() / (x - x.mean(0)).square().sum()
        assert getattr(quality, "explained_variance" + key) == pytest.approx(float(explained), abs=1e-4)
    fired = model.encode(batch.activations[batch.mask]) > 0
    assert quality.l0 == pytest.approx(float(fired.sum(1).double().mean()), abs=0.01)
    assert quality.dead_share == pytest.approx(float((~fired.any(0)).double().mean()))
    assert set(read_log(trained_text_run)[-1]) >= {
        "reconstruction",
        "noise",
        "delayed_l1",
        "instantaneous_l1",
        "code_l1",
    }


def test_an_entry_is_source_j_to_target_i(trained_text_run):
    model, (codes,) = tempsae.load(trained_text_run), Run(trained_text_run).held_out_codes
    t = int(np.flatnonzero(codes.used_at(1) & codes.mask)[0])
    source = int(model.B(1).abs().sum(0).argmax())
    pushed = codes.z.tolil()
    pushed[t, source] += 1
    moved = model.relations.predict(
        type(codes)(pushed.tocsr(), codes.mask, codes.position, codes.tokens, codes.document)
    )
    change = moved - model.relations.predict(codes)
    np.testing.assert_allclose(change[t + 1], model.B(1)[:, source], atol=1e-5)
    np.testing.assert_allclose(change[t], model.M[:, source], atol=1e-5)
    order = np.argsort(model.relations.order)
    assert model.M.any() and not model.M[order][:, order].triu().any()


def test_each_epoch_holds_every_training_sequence_once_in_a_new_order(text_store):
    store = tempsae.open_store(text_store)
    ids = split(store).training
    plan = Plan.decided(TrainSettings("store", tokens="100k", batch_size=200), 8, 32, 1)
    loader = Loader(store, ids, plan, torch.device("cpu"), ALONE)
    seen = np.concatenate([loader.sequences(step) for step in range(plan.steps)])
    first, second = seen[: len(ids)], seen[len(ids) : 2 * len(ids)]
    assert sorted(first) == sorted(second) == sorted(ids) and (first != second).mean() > 0.9


@pytest.mark.parametrize("changes", [{"topk": 0, "gamma": 0.01}, {"alpha": 0}, {"batch_size": 16, "tokens": 2000}])
def test_other_paths_give_runs_that_can_be_evaluated(tmp_path, array_store, changes):
    result = tempsae.train(array_store, out=tmp_path, **SMALL | changes)
    z = tempsae.load(tmp_path).encode(next(iter(tempsae.open_store(array_store))).activations)
    dense = changes.get("topk") == 0
    assert (z < 0).any() == dense and ((z != 0).sum(1).max() <= 4) != dense
    edges = tempsae.evaluate(result.path).edges
    assert edges and all((edge.support is None) == dense for edge in edges)
    assert (read_log(tmp_path)[-1]["delayed_l1"] == 0) == (changes.get("alpha") == 0)


def test_finished_work_is_kept_and_other_settings_are_refused(text_store, text_run):
    written = (text_run / "dictionary.safetensors").stat().st_mtime_ns
    again = tempsae.train(text_store, out=text_run, **tiny.TRAINING)
    assert (
        again.resumed_from_step == again.steps and (text_run / "dictionary.safetensors").stat().st_mtime_ns == written
    )
    with pytest.raises(InputError, match=r"seed is 123 there and 4 here"):
        tempsae.train(text_store, out=text_run, seed=4, **tiny.TRAINING)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"topk": 33}, "--topk 33 is above"),
        ({"topk": 65, "latents": None}, "above the 64 features"),
        ({"tau": 64}, "not below the length of the longest sequence, 64"),
        ({"latents": "500M"}, r"needs about .* of memory.*--latents"),
        ({"keep": 5}, "--keep would have no effect"),
        ({"lr": "nan"}, "must be a number"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(tmp_path, array_store, changes, message):
    with pytest.raises(InputError, match=message):
        tempsae.train(array_store, out=tmp_path / "run", **SMALL | changes)
    assert not (tmp_path / "run").exists()


def test_a_stream_trains_as_its_store_would_and_keeps_no_activations(tmp_path, tiny_model, text_file):
    source = {"model": tiny_model, "layer": 1, "data": text_file, "context": 32}
    common = {"latents": 64, "topk": 4, "tau": 4, "tokens": 9000}
    streamed = tempsae.train(**source, **common, out=tmp_path / "streamed")
    store = tempsae.extract(**source, tokens=10_000, out=tmp_path / "store").path
    stored = tempsae.train(store, **common, out=tmp_path / "stored")
    assert streamed.explained_variance == pytest.approx(stored.explained_variance, abs=0.02)
    assert sum(path.stat().st_size for path in (streamed.path / "text").glob("shard-*")) < 8 * 10_000
    assert tempsae.probe(streamed.path).edges and tempsae.evaluate(streamed.path).ce_recovered is not None
    assert tempsae.train(**source, **common, out=streamed.path).resumed_from_step == streamed.steps


def test_weights_and_biases_gets_the_log_offline(tmp_path, array_store, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    tempsae.train(array_store, out=tmp_path, wandb="project", **SMALL)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(read_log(tmp_path)[-1]["reconstruction"]).encode() in record.read_bytes()
    first = (tmp_path / "wandb.json").read_text()
    tempsae.train(array_store, out=tmp_path, wandb="project", overwrite=True, **SMALL)
    assert json.loads(first) in record.name and (tmp_path / "wandb.json").read_text() != first


def test_weights_and_biases_leaves_the_callers_run_alone_and_hears_of_a_failure(tmp_path, array_store, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    ended, finish = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, code=0: (ended.append((run.id, code)), finish(run, code)))
    monkeypatch.setattr("tempsae.fit.joint.trainer.Trainer.take_step", lambda *_: 1 / 0)
    callers = wandb.init(dir=tmp_path, settings=wandb.Settings(silent=True, console="off"))
    with pytest.raises(ZeroDivisionError):
        tempsae.train(array_store, out=tmp_path / "run", wandb="project", **SMALL)
    assert wandb.run is callers and ended == [(json.loads((tmp_path / "run/wandb.json").read_text()), 1)]
    callers.finish()


def test_text_with_no_pair_of_used_tokens_is_refused(tmp_path, tiny_model):
    (tmp_path / "text.jsonl").write_text((json.dumps({"text": " cat dog"}) + "\n") * 200)
    with pytest.raises(InputError, match="0 pairs of used tokens lie within --tau"):
        tempsae.train(model=tiny_model, data=tmp_path / "text.jsonl", out=tmp_path / "run", **SMALL | {"tau": 1})


def test_text_whose_every_other_token_is_masked_gets_a_warning(tmp_path, tiny_model):
    lines = (json.dumps({"text": f" cat {word}{tiny.END} hill{tiny.END}"}) for word in ["dog", "runs"] * 100)
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match="0 pairs of used tokens"):
        result = tempsae.train(
            model=tiny_model, data=tmp_path / "text.jsonl", out=tmp_path / "run", **SMALL | {"tau": 1, "tokens": 900}
        )
    assert 1e8 < result.peak_memory < 1e11
