"""The CPU's fused step against autograd and PyTorch's AdamW."""

from dataclasses import replace

import pytest
import torch

from tempsae.base.ranks import ALONE
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.trainer import Trainer
from tempsae.settings.training import TrainSettings
from tests.model.test_objective import TAU, WIDTH, batch_of, random_objective


def trainer_of(n, k, alpha, settled=True):
    settings = TrainSettings("store", topk=k, tau=TAU, alpha=alpha, gamma=0.02, weight_decay=0.1, tokens=2000)
    plan = Plan.decided(settings, n, WIDTH, 2000)
    trainer = Trainer(plan.settled() if settled else plan, WIDTH, None, torch.device("cpu"), ALONE)
    start = random_objective(n, k).state_dict()
    start["b_enc"] -= 0.4  # so that ReLU drops some of the k
    trainer.model.load_state_dict(
        {name: start[name] for name, own in trainer.state().items() if own.numel() and name in start}, strict=False
    )
    return trainer


def after_steps(trainer):
    batches = [batch_of([1, 9, 3, 17, 5]), batch_of([2]), batch_of([31, 40]), batch_of([7, 7])]
    batches[1] = replace(batches[1], mask=torch.zeros(2, dtype=torch.bool))
    return [trainer.take_step(batch) for batch in batches], trainer.state()


@pytest.mark.parametrize(("n", "k"), [(37, 5), (301, 3), (9, 9)])
@pytest.mark.parametrize(("alpha", "settled"), [(0, True), (0.3, True), (0.3, False)])
def test_the_fused_step_matches_its_twin(n, k, alpha, settled, monkeypatch):
    fused = after_steps(trainer_of(n, k, alpha, settled))
    monkeypatch.setattr(Trainer, "_update", Trainer._update_plain)
    plain = after_steps(trainer_of(n, k, alpha, settled))
    assert not torch.equal(plain[1]["W_enc"], trainer_of(n, k, alpha).model.W_enc)
    torch.testing.assert_close(fused[0], plain[0])
    for name, theirs in plain[1].items():
        scale = float(theirs.abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(fused[1][name], theirs, rtol=0, atol=1e-4 * scale, msg=name)


def test_the_number_of_threads_changes_nothing():
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(after_steps(trainer_of(301, 3, 0.3)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
