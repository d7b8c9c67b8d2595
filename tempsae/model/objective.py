"""Stage 1's parameters and loss, on activations u = (x - mean) / scale with a mean square norm of 1.

    loss = |u - decode(z)|^2 + alpha |e|_1 / sqrt(k) + beta (|B|_1 + |M|_1) / n + gamma |z|_1 / sqrt(k)

The terms in u, e and z are means over the used tokens. With unit decoder rows |z|_1 is near sqrt(k), so each
term is near 1 at any width. For dense codes (k = 0), read n for k.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tempsae.base import devices
from tempsae.kernels import noise, topk
from tempsae.model.dictionary import Dictionary
from tempsae.model.relations import Entries
from tempsae.sequences.batch import Batch

SLOTS = 8  # targets in the active set, for each source and lag


class LossTerms(NamedTuple):
    """The loss's terms, before their weights."""

    reconstruction: Tensor
    noise: Tensor
    delayed_l1: Tensor
    instantaneous_l1: Tensor
    code_l1: Tensor

    def total(self, alpha: float, beta: float, gamma: float) -> Tensor:
        sparsity = beta * (self.delayed_l1 + self.instantaneous_l1) + gamma * self.code_l1
        return self.reconstruction + alpha * self.noise + sparsity


class Objective(nn.Module):
    mean: Tensor
    scale: Tensor
    targets: Tensor  # [tau + 1, n, slots] the active set; empty for dense codes
    order: Tensor  # [n] each feature's place in M's order

    def __init__(self, width: int, n: int, k: int, tau: int, relate: bool) -> None:
        """Without `relate` there are no relations, and e is z."""
        super().__init__()
        self.k = k
        self.relates = relate  # a trainer may turn it off while the relations are all 0
        self.shortlist = "float32"  # as in `topk.top`
        slots = (min(SLOTS, n) if k else n) if relate else 0
        self.W_enc = nn.Parameter(torch.zeros(n, width))
        self.b_enc = nn.Parameter(torch.zeros(n))
        self.W_dec = nn.Parameter(torch.zeros(n, width))
        self.b_dec = nn.Parameter(torch.zeros(width))
        # [lag, source, slot] for TopK codes, and [lag, target, source] for dense ones.
        self.relations = nn.Parameter(torch.zeros(tau + 1, n, slots))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("targets", torch.zeros(tau + 1, n, slots if k else 0, dtype=torch.int32))
        self.register_buffer("order", torch.arange(n))

    def normalise(self, batch: Batch) -> Tensor:
        """u, with masked rows at zero."""
        return (batch.activations - self.mean).mul_((batch.mask / self.scale)[:, None])

    def autoencode(self, u: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes' features and values, [N, k] and zero at masked tokens, and their decoding without b_dec."""
        if not self.k:
            with devices.autocast(u.device):
                z = nn.functional.linear(u, self.W_enc, self.b_enc).to(u.dtype) * mask[:, None]
                return torch.arange(z.shape[1], device=z.device).expand_as(z), z, (z @ self.W_dec).to(u.dtype)
        values, indices = topk.TopK.apply(u, self.W_enc, self.b_enc, self.k, self.shortlist)
        z = values.relu() * mask[:, None]
        return indices, z, topk.Decode.apply(indices, z, self.W_dec)

    def forward(
        self, batch: Batch, used: Tensor, share: float = 1.0, disturb: Callable[[Tensor], Tensor] | None = None
    ) -> LossTerms:
        """`used` counts the used tokens of the whole step. Of the penalty on B and M, this batch bears `share`.

        With `disturb`, the encoder reads disturb(u), and the decoder must still rebuild u.
        """
        u = self.normalise(batch)
        indices, z, decoded = self.autoencode(disturb(u) if disturb else u, batch.mask)
        squared_error = ((decoded + self.b_dec - u) * batch.mask[:, None]).square().sum()
        return self.terms(batch, indices, z, squared_error, used, share)

    def terms(
        self, batch: Batch, indices: Tensor, z: Tensor, squared_error: Tensor, used: Tensor, share: float
    ) -> LossTerms:
        code_l1 = z.abs().sum()
        if not self.relates:
            noise_l1 = code_l1
        elif self.k:
            noise_l1 = noise.sparse_noise(z, self.relations, indices, self.targets, batch.position, batch.mask)
        else:
            noise_l1 = noise.dense_noise(z, self.relations, batch.position, batch.mask)
        n = len(self.W_dec)
        per_code = used * (self.k or n) ** 0.5
        # TopK codes' weights are never negative, and the plain sum has the right slope at 0.
        sizes = (self.relations if self.k else self.relations.abs()).sum((1, 2)) * (share / n)
        return LossTerms(squared_error / used, noise_l1 / per_code, sizes[1:].sum(), sizes[0], code_l1 / per_code)

    @torch.no_grad()
    def constrain(self, pull: float = 0.0) -> None:
        """Unit decoder rows, and `constrain_relations`. An encoder row loses `pull` of its part off its decoder row."""
        self.W_dec.div_(self.W_dec.norm(dim=1, keepdim=True))
        if pull:
            self.W_enc.lerp_(torch.linalg.vecdot(self.W_enc, self.W_dec)[:, None] * self.W_dec, pull)
        self.constrain_relations()

    @torch.no_grad()
    def constrain_relations(self) -> None:
        """An acyclic M, and for TopK codes no negative weight."""
        if self.relates and self.k:
            self.relations.clamp_(min=0)
            self.relations[0].mul_(self.order[self.targets[0]] > self.order[:, None])
        elif self.relates:
            self.relations[0].mul_(self.order[:, None] > self.order)

    @torch.no_grad()
    def dictionary(self) -> Dictionary:
        """The same features over raw activations, with the normalisation folded in."""
        b_dec = self.mean + self.scale * self.b_dec
        b_enc = self.scale * self.b_enc + self.W_enc @ (b_dec - self.mean)
        weights = {"W_enc": self.W_enc, "b_enc": b_enc, "b_in": b_dec, "W_dec": self.W_dec, "b_dec": b_dec}
        return Dictionary("topk" if self.k else "linear", self.k, {name: w.detach() for name, w in weights.items()})

    def edges(self) -> Entries:
        if not self.k:
            return Entries.of_dense(self.relations.detach().cpu().numpy())
        lag, source, slot = self.relations.nonzero(as_tuple=True)
        columns = (source, self.targets[lag, source, slot], lag, self.relations.detach()[lag, source, slot])
        return Entries(*(column.cpu().numpy() for column in columns))
