"""Each fast path of stage 1's CPU step beside its plain twin."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.findings import Row
from benchmarks.measuring import rate
from tempsae.base import devices
from tempsae.base.ranks import ALONE
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.trainer import Trainer
from tempsae.kernels import noise, shortlist, topk
from tempsae.settings.training import TrainSettings
from tempsae.store.reader import Store
from tempsae.store.split import split

_STEPS = 40  # past the first choice of an active set


def measure(path: Path, latents: int, batch_size: int, seconds: float = 2.0) -> list[Row]:
    store, settings = Store(path), TrainSettings(path, tokens=2 * _STEPS * batch_size, batch_size=batch_size)
    plan = Plan.decided(settings, latents, store.width, store.tokens).settled()
    loader = Loader(store, split(store).training, plan, devices.CPU, ALONE)
    trainer = Trainer(plan, store.width, loader, devices.CPU, ALONE)
    list(islice(trainer.run(), _STEPS))
    model, batch = trainer.model, store.read(loader.sequences(0))
    model.shortlist = shortlist.fastest(model.W_enc, model.k, batch_size)

    def beside(what: str, fast: Callable[[], Any], plain: Callable[[], Any], is_used: bool = True) -> Row:
        fast_rate, plain_rate = (rate(work, len(batch), seconds) for work in (fast, plain))
        return Row(
            what, fast_rate, "its twin", plain_rate, 1 if is_used else None, remark="" if is_used else "not chosen"
        )

    def step() -> None:
        trainer.step = _STEPS
        trainer.take_step(batch)

    u, weight, bias = model.normalise(batch), model.W_enc.detach(), model.b_enc.detach()
    top, pre = partial(topk.top, u, weight, bias, model.k), u @ weight.T
    values, indices = top()
    codes = (values.relu(), model.relations.detach(), indices, model.targets, batch.position, batch.mask)
    rows = [
        beside(f"the {name} shortlist", partial(top, name), top, name == model.shortlist)
        for name in topk.shortlists(weight, model.k)[1:]
    ]
    return [
        *rows,
        beside("TopK", partial(topk.top_indices, pre, model.k), partial(topk.top_indices_plain, pre, model.k)),
        beside("the noise term", partial(noise.sparse_noise, *codes), partial(noise.sparse_noise_plain, *codes)),
        beside("the fused step", step, patch.object(Trainer, "_update", Trainer._update_plain)(step)),
    ]
