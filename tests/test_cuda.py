"""The CUDA path against the CPU's."""

import numpy as np
import pytest
import torch

import tempsae
from tempsae.activations.split import split
from tempsae.fit.feed import Feed
from tempsae.fit.joint import Trainer
from tempsae.fit.moments import Moments
from tempsae.fit.plan import Plan
from tempsae.fit.refit import refit
from tempsae.ranks import ALONE
from tempsae.settings.fitting import TrainSettings
from tests.test_refit import TAU, N, short_sequences, weights_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device")
SMALL = {"latents": 32, "topk": 4, "tau": 8, "tokens": "100k"}


def test_a_step_reads_no_value_back_from_its_device():
    """Tensors on the meta device have no values, so any host sync or stray CPU tensor raises."""
    from tests.test_objective import batch_of, random_objective

    model, batch = random_objective(37, 5).to("meta"), batch_of([9, 17], "meta")
    model(batch, batch.mask.sum()).total(0.1, 0.01, 0.01).backward()
    model.constrain()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


@needs_cuda
def test_a_cuda_step_never_syncs(array_store):
    store, device = tempsae.open_store(array_store), torch.device("cuda", 0)
    plan = Plan.of(TrainSettings("store", **SMALL), 32, store.width, store.tokens)
    feed = Feed(store, split(store).training, plan, device, ALONE)
    trainer = Trainer(plan, store.width, feed, device, ALONE)
    next(trainer.run())
    batch = next(feed.batches(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = trainer.take_step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms.reconstruction.isfinite() and trainer.model.W_enc.dtype == torch.float32


@needs_cuda
def test_the_refit_matches():
    cpu, cuda = (refit(Moments([short_sequences()], N, TAU, torch.device(name)), 0.02) for name in ("cpu", "cuda"))
    np.testing.assert_allclose(weights_of(cuda), weights_of(cpu), atol=1e-3)


@needs_cuda
def test_training_reaches_the_same_quality(tmp_path, array_store):
    cpu, cuda = (tempsae.train(array_store, out=tmp_path / name, device=name, **SMALL) for name in ("cpu", "cuda"))
    assert cuda.explained_variance == pytest.approx(cpu.explained_variance, abs=0.02)


@needs_cuda
def test_extraction_and_analysis_match(tmp_path, tiny_model, text_file, text_run):
    stores = [
        tempsae.extract(model=tiny_model, data=text_file, tokens=2000, out=tmp_path / name, device=name).path
        for name in ("cpu", "cuda")
    ]
    for one, other in zip(*map(tempsae.open_store, stores), strict=True):
        torch.testing.assert_close(one.activations, other.activations, atol=1e-4, rtol=2e-3)
    cpu, cuda = (tempsae.evaluate(text_run, device=name) for name in ("cpu", "cuda"))
    assert (cuda.r2, cuda.ce_recovered) == pytest.approx((cpu.r2, cpu.ce_recovered), abs=0.01)
    assert tempsae.intervene(text_run, top=2, device="cuda").tested == 2
