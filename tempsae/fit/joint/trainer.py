"""Stage 1: Adam on the joint objective. Every rank holds the same parameters, and sums its gradients with the rest."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tempsae.base.ranks import Ranks
from tempsae.fit.joint import active_set, fused
from tempsae.fit.joint.adam import Adam
from tempsae.fit.joint.jitter import Jitter, JitterSource
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.recycling import recycle, retire_copies
from tempsae.fit.joint.sample import Sample
from tempsae.model.objective import LossTerms, Objective
from tempsae.sequences.batch import Batch

_SAMPLE_TOKENS = 16_384
_REFRESH_TOKENS = 262_144  # between refreshes of the active set, or 64 steps if that is longer
_REFRESH_SHARE = 0.8  # of the steps; a later change would have no time to settle
_SETTLING_STEPS = 120  # before which every feature looks merged, and recycling only undoes progress
_SHORT_RUN_STEPS = 800
_DEAD_AFTER = 500  # times the average feature's wait between firings
_RELATIONS_LR = 0.02  # a weight of B or M is near 1 at any width


class Trainer:
    def __init__(self, plan: Plan, width: int, loader: Loader, device: torch.device, ranks: Ranks) -> None:
        self.plan, self.step = plan, 0
        self._loader, self._ranks = loader, ranks
        self.model = model = Objective(width, plan.latents, plan.topk, plan.tau, plan.alpha > 0).to(device)
        self._idle = torch.zeros(plan.latents, dtype=torch.int64, device=device)  # steps since each feature fired
        self._jitter = JitterSource(plan.jitter, width, plan.seed, plan.lead_in, device) if plan.jitter else None
        self._relations_lr = _RELATIONS_LR / (1 if plan.topk else ((plan.tau + 1) * plan.latents) ** 0.5)
        self._dictionary = [model.W_enc, model.b_enc, model.W_dec, model.b_dec]
        self._trained = self._dictionary + [model.relations] * model.relates
        self._adam = Adam(self._trained, plan.weight_decay)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that, with `step`, decide all that follows."""
        state = {**self.model.state_dict(), "idle": self._idle}
        for name, parameter in self.model.named_parameters():
            if own := self._adam.state.get(parameter):
                state |= {f"{name}.{key}": tensor for key, tensor in own._asdict().items()}
        return state

    def restore(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        self.step = step
        for name, tensor in self.state().items():
            tensor.copy_(torch.from_numpy(arrays[name]))

    @property
    def dead(self) -> Tensor:
        wait = self.plan.latents / (self.plan.topk or self.plan.latents)
        return self._idle * self.plan.batch_size >= _DEAD_AFTER * wait

    def run(self) -> Iterator[LossTerms]:
        """Take the remaining steps, yielding this rank's share of the loss terms after each."""
        for batch in self._loader.batches(self.step):
            self.model.relates = self.plan.alpha > 0 and self.step >= self.plan.lead_in
            self._maintain()
            yield self.take_step(batch)

    def take_step(self, batch: Batch) -> LossTerms:
        """One update. It never waits for the device."""
        self._adam.zero_grad()
        used = self._ranks.sum(batch.mask.sum()).clamp(min=1)
        # Noise in the codes would shrink the weights of B and M, so it ends where they start.
        jitter = self._jitter.at(self.step, batch) if self._jitter and self.step < self.plan.lead_in else None
        terms = (self._update if self.plan.topk and used.is_cpu else self._update_plain)(batch, jitter, used)
        self._idle.add_(1).mul_(self.model.b_enc.grad == 0)
        self.step += 1
        return LossTerms(*(term.detach() for term in terms))

    def _update(self, batch: Batch, jitter: Jitter | None, used: Tensor) -> LossTerms:
        model, plan, ranks = self.model, self.plan, self._ranks
        terms, encoder, decoder = fused.backward(model, batch, jitter, used, 1 / ranks.size, plan.weights_at(self.step))
        lr, pull = plan.lr * plan.rate(self.step), plan.pull_at(self.step)
        fused.update(model, encoder.summed(ranks), decoder.summed(ranks), self._adam, lr, pull)
        self._sum_gradients()
        self._step_adam()  # it passes over the two matrices, which have no `grad`
        model.constrain_relations()
        return terms

    def _update_plain(self, batch: Batch, jitter: Jitter | None, used: Tensor) -> LossTerms:
        model = self.model
        terms = model(batch, used, 1 / self._ranks.size, jitter.added_to if jitter else None)
        terms.total(*self.plan.weights_at(self.step)).backward(inputs=self._trained)
        self._sum_gradients()
        # Only the turning of a unit row counts; Adam would waste its scale on the part that lengthens it.
        turn, unit = model.W_dec.grad, model.W_dec.detach()
        assert turn is not None
        turn.addcmul_(torch.linalg.vecdot(turn, unit)[:, None], unit, value=-1)
        self._step_adam()
        model.constrain(self.plan.pull_at(self.step))
        return terms

    def _step_adam(self) -> None:
        plan = self.plan
        self._adam.step(self._dictionary, plan.lr * plan.rate(self.step))
        if self.model.relations.grad is not None:
            self._adam.step([self.model.relations], self._relations_lr * max(0.0, plan.rate(self.step, plan.lead_in)))

    def _sum_gradients(self) -> None:
        for parameter in self._trained:
            if parameter.grad is not None:
                self._ranks.sum(parameter.grad)

    @torch.no_grad()
    def _maintain(self) -> None:
        """Each rank does the same work on the same sample, and then all take the leader's result."""
        plan, model, step = self.plan, self.model, self.step
        interval = min(max(64, _REFRESH_TOKENS // plan.batch_size), max(32, plan.steps // 12))
        due, joint_steps = step % interval == 0, plan.steps - plan.lead_in
        recycles = due and plan.topk > 0 and _SETTLING_STEPS <= step < _REFRESH_SHARE * plan.steps
        refreshes = (
            model.relates and (due or step == plan.lead_in) and step - plan.lead_in < _REFRESH_SHARE * joint_steps
        )
        if not (due or refreshes):
            return
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([plan.seed, step]).generate_state(1)[0]))
        sample_tokens = min(_SAMPLE_TOKENS, max(2048, interval * plan.batch_size // 12))
        if step == 0:
            active_set.initialise(
                model, self._loader.sample(step, _SAMPLE_TOKENS), generator, plan.steps < _SHORT_RUN_STEPS
            )
        elif recycles or refreshes:
            last = step + interval >= _REFRESH_SHARE * plan.steps
            self._renew(self._loader.sample(step, sample_tokens), generator, recycles, last)
        model.constrain()
        self._ranks.agree(*self.state().values())

    def _renew(self, batches: Iterator[Batch], generator: torch.Generator, recycles: bool, last: bool) -> None:
        sample = Sample.encoded(model := self.model, batches)
        if model.relates:
            self._refresh(sample)
        if recycles:
            self._forget(retire_copies(model, sample) if last else recycle(model, sample, self.dead, generator))

    def _refresh(self, sample: Sample) -> None:
        model = self.model
        model.order[:], targets = active_set.choose_active_set(model, sample)
        if model.k:
            active_set.move_slots(model.targets, targets, [model.relations, *self._moments(model.relations)])
            model.targets[:] = targets

    def _forget(self, replaced: Tensor) -> None:
        """Drop what was learnt about the features of this mask."""
        model = self.model
        self._idle.masked_fill_(replaced, 0)
        model.relations.masked_fill_(replaced[:, None], 0)
        for parameter in (model.W_enc, model.b_enc, model.W_dec):
            (first, second), rows = self._moments(parameter), replaced.view(-1, *[1] * (parameter.dim() - 1))
            first.masked_fill_(rows, 0)
            second.copy_(second.mean().where(rows, second))

    def _moments(self, parameter: Tensor) -> tuple[Tensor, Tensor]:
        return self._adam.state[parameter].exp_avg, self._adam.state[parameter].exp_avg_sq
