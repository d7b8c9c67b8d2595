"""Stage 1's step for TopK codes on a CPU, where all but the encoder's product is bound by memory.

The gradient of each [n, d] matrix is a sparse product. So one of its rows is summed, used by Adam and dropped
while it is in the cache. The plain twin is autograd with PyTorch's AdamW, which a GPU and dense codes use.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tempsae.base.ranks import Ranks
from tempsae.fit.joint.adam import BETA1, BETA2, EPS, Adam
from tempsae.fit.joint.jitter import Jitter
from tempsae.kernels import adam_step, topk
from tempsae.kernels.threads import spread
from tempsae.model.objective import LossTerms, Objective
from tempsae.sequences.batch import Batch


class Gradient(NamedTuple):
    """Not yet added up: row j is the sum of weights[e] table[tokens[e]] for e from starts[j] to starts[j + 1]."""

    starts: Tensor
    tokens: Tensor
    weights: Tensor
    table: Tensor

    def summed(self, ranks: Ranks) -> Self:
        if ranks.size == 1:
            return self
        n = len(self.starts) - 1
        total = embedding_bag(self.tokens, self.table, self.starts[:-1], mode="sum", per_sample_weights=self.weights)
        return type(self)(torch.arange(n + 1), torch.arange(n), torch.ones(n), ranks.sum(total))


def backward(
    model: Objective,
    batch: Batch,
    jitter: Jitter | None,
    used: Tensor,
    share: float,
    weights: tuple[float, float, float],
) -> tuple[LossTerms, Gradient, Gradient]:
    """The loss's terms, and the gradients of W_enc and W_dec. The other parameters get theirs as `grad`."""
    with torch.no_grad():
        u = torch.empty(batch.activations.shape)
        spread(adam_step.normalise, len(u), batch.activations.contiguous(), model.mean, batch.mask / model.scale, u)
        read = torch.empty_like(u) if jitter else u
        if jitter:
            spread(adam_step.jitter, len(u), u, *jitter, read)
        values, indices = topk.top(read, model.W_enc, model.b_enc, model.k, model.shortlist)
        z = values.relu() * batch.mask[:, None]
        error, squares, along = torch.empty_like(u), torch.empty(len(u)), torch.empty_like(z)
        spread(
            adam_step.reconstruct, len(u), indices, z, u, batch.mask, model.W_dec, model.b_dec, error, squares, along
        )
    terms = model.terms(batch, indices, z.requires_grad_(), squares.sum(), used, share)
    terms.total(*weights).backward(inputs=[z, model.relations] if model.relates else [z])
    with torch.no_grad():
        assert z.grad is not None
        entries = (indices, z.detach(), along * (2 / used) + z.grad)
        starts, tokens, values, slopes, model.b_enc.grad = map(
            torch.from_numpy, adam_step.by_feature(*(entry.numpy() for entry in entries), len(model.W_dec))
        )
        model.b_dec.grad = error.sum(0) * (2 / used)
    return terms, Gradient(starts, tokens, slopes, read), Gradient(starts, tokens, values * (2 / used), error)


def update(model: Objective, encoder: Gradient, decoder: Gradient, adam: Adam, lr: float, pull: float) -> None:
    """An AdamW step of the two matrices, on `adam`'s own state, and then `Objective.constrain` for them."""
    for weight, gradient in ((model.W_dec, decoder), (model.W_enc, encoder)):
        state = adam.state[weight]
        step = float(state.step.add_(1))
        correction = (1 - BETA2**step) ** 0.5
        rate, eps = lr * correction / (1 - BETA1**step), EPS * correction
        kept = 1 - lr * adam.weight_decay
        constants = np.array([BETA1, 1 - BETA1, BETA2, 1 - BETA2, rate, eps, kept, pull], np.float32)
        matrices = (weight, state.exp_avg, state.exp_avg_sq)
        spread(adam_step.update, len(weight), *gradient, *matrices, constants, model.W_dec, weight is model.W_dec)
