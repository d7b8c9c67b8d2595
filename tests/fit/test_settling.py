"""The training of long runs: its plan, its noise, its lead-in, and what it leaves alone."""

import shutil
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tempsae
from tempsae.base import devices
from tempsae.base.ranks import ALONE, Ranks
from tempsae.fit.joint.jitter import JitterSource
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.trainer import Trainer
from tempsae.kernels import shortlist, topk
from tempsae.pipeline import sweep
from tempsae.pipeline.recipe import read_recipe
from tempsae.runs.folder import Run, read_log
from tempsae.sequences.batch import Batch
from tempsae.settings.recipe import RunSettings
from tempsae.settings.training import TrainSettings
from tempsae.store.split import split
from tempsae.synthetic.sparse import SparseWorld
from tests.test_release import FORMAT_1


@pytest.fixture
def every_run_settles(monkeypatch):
    for name, value in {"_SETTLING_TOKENS": 1, "_SETTLING_BATCH": 256, "_LEAST_JOINT_STEPS": 10}.items():
        monkeypatch.setattr(f"tempsae.fit.joint.plan.{name}", value)


def plan_of(latents, text, **options):
    return Plan.decided(TrainSettings("store", **options), latents, 512, text, 128)


def test_a_small_store_is_repeated_for_longer_and_a_large_one_is_not():
    plan = plan_of(2048, 1_800_000)
    assert (plan.tokens, plan.batch_size) == (8_192_000, 1024)
    assert plan_of(8192, 1_800_000).tokens == 16_000_000
    assert plan.jitter and plan.pull and plan.lead_in == pytest.approx(0.8 * plan.steps, abs=1)
    long, before = plan_of(3072, 50_000_000), plan_of(3072, 50_000_000, settle=False)
    assert long.jitter and (long.tokens, long.steps) == (before.tokens, before.steps)


@pytest.mark.parametrize(("latents", "options"), [(32, {}), (2048, {"tokens": "750k"}), (2048, {"topk": 0})])
def test_short_runs_and_dense_codes_train_plainly(latents, options):
    assert plan_of(latents, 1_800_000, **options) == plan_of(latents, 1_800_000, settle=False, **options)


@pytest.mark.parametrize("recipe", ["paper", "paper-grid"])
def test_the_papers_recipes_keep_its_training(recipe):
    for point in sweep.plan(read_recipe(recipe), RunSettings(recipe)).jobs:
        plan = Plan.decided(point.steps["train"], 3072, 768, 49_000_000, 128)
        assert (plan.tokens, plan.batch_size, plan.jitter, plan.pull, plan.lead_in) == (50_000_000, 8192, 0, 0, 0)


def test_the_noise_has_its_length_and_is_new_for_each_token_step_and_seed():
    batch = Batch.of_array(torch.ones(8, 32, 400) * torch.arange(1, 33)[:, None])
    u, noises = batch.activations, []
    for seed, step in (0, 0), (0, 1), (1, 0):
        jitter = JitterSource(0.3, 400, seed, 2, devices.CPU).at(step, batch)
        noises.append((jitter.added_to(u) - u) / u.norm(dim=1, keepdim=True))
    noise = torch.cat(noises)
    assert noise.norm(dim=1).mean() == pytest.approx(0.3, rel=0.02)
    assert (torch.corrcoef(noise).triu(1).abs() > 0.3).sum() < 20  # about 3 of the pairs share a window
    assert torch.corrcoef(noise.T).triu(1).abs().max() < 0.25


def test_a_lead_in_draws_pieces_of_all_the_training_text_and_no_other(text_store):
    store = tempsae.open_store(text_store)
    training = split(store).training
    plan = replace(plan_of(8, 1, tokens="300k", batch_size=1024), lead_in=200)
    loader = Loader(store, training, plan, devices.CPU, ALONE)
    drawn = [loader.pieces(step) for step in range(plan.lead_in)]
    assert np.mean([pieces.length.sum() for pieces in drawn]) == pytest.approx(1024, rel=0.02)
    assert set(np.concatenate([pieces.ids for pieces in drawn])) == set(training)

    last, joint = islice(loader.batches(199), 2)
    rows = [
        store.read(np.array([sequence])).activations[first : first + length]
        for sequence, first, length in zip(*vars(drawn[-1]).values(), strict=True)
    ]
    assert torch.equal(last.activations, torch.cat(rows))
    assert torch.equal(joint.tokens, store.read(loader.sequences(200)).tokens)

    shares = [Loader(store, training, plan, devices.CPU, Ranks(rank, 2)).pieces(0) for rank in range(2)]
    assert sorted(np.concatenate([share.ids for share in shares])) == sorted(drawn[0].ids)


def test_relations_are_learnt_after_the_lead_in(every_run_settles, monkeypatch, tmp_path, array_store):
    monkeypatch.setattr("tempsae.fit.joint.plan._LEAST_JOINT_STEPS", 300)
    run = tempsae.train(array_store, out=tmp_path, latents=32, topk=4, tau=8, refit=False, tokens="200k").path
    world = SparseWorld.draw(16, np.random.default_rng(0))
    truth = (tempsae.load(run).dictionary.directions().numpy() @ world.directions.T).argmax(1)
    found = [(truth[e.source], truth[e.target], e.lag) for e in tempsae.aggregate(run, top=3).edges if e.lag]
    # Plain training also gives three of these triggers a weight over 0.1. The others need the refit.
    assert len(found) == 3 and set(found) <= {trigger[:3] for trigger in world.triggers}
    lead_in = Run(run).manifest.plan["lead_in"]
    assert lead_in > 400 and not any(entry["delayed_l1"] for entry in read_log(run) if entry["step"] <= lead_in)


@pytest.mark.parametrize("stop", [25, 35], ids=["in the lead-in", "after it"])
def test_resuming_is_exact_and_keeps_its_shortlist(every_run_settles, monkeypatch, tmp_path, array_store, stop):
    options = {"latents": 300, "topk": 4, "tau": 3, "tokens": 40 * 256, "checkpoint_every": 4, "refit": False}
    chosen = topk.shortlists(torch.empty(300, 16), 4)[-1]
    monkeypatch.setattr(shortlist, "fastest", lambda *_: chosen)
    whole, take_step = tempsae.train(array_store, out=tmp_path / "whole", **options).path, Trainer.take_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "take_step", lambda self, batch: take_step(self, batch) if self.step < stop else 1 / 0)
        tempsae.train(array_store, out=tmp_path / "resumed", **options)
    monkeypatch.setattr(shortlist, "fastest", lambda *_: "float32")
    resumed = tempsae.train(array_store, out=tmp_path / "resumed", **options)
    assert resumed.resumed_from_step and Run(resumed.path).manifest.plan["shortlist"] == chosen
    assert Run(resumed.path).identity == Run(whole).identity


@pytest.mark.parametrize("settle", [True, False])
def test_an_earlier_releases_run_goes_on_as_it_began(every_run_settles, tmp_path, settle):
    options = {"latents": 16, "topk": 2, "tau": 3, "tokens": 10000, "batch_size": 256, "settle": settle}
    store, run = FORMAT_1 / "store", shutil.copytree(FORMAT_1 / "unfinished-run", tmp_path / "run")
    assert tempsae.train(store, out=run, **options).resumed_from_step == 20
    expected = load_file(FORMAT_1 / "resumed-dictionary.safetensors")
    torch.testing.assert_close(tempsae.load(run).dictionary.weights, expected, atol=1e-3, rtol=0)
    assert tempsae.train(store, out=run, **options).resumed_from_step == 40

    tempsae.train(store, out=run, overwrite=True, **options)
    assert bool(Run(run).manifest.plan["jitter"]) == settle
    with pytest.raises(tempsae.InputError, match="settle is"):
        tempsae.train(store, out=run, **options | {"settle": not settle})
