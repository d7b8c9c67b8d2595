"""What each feature is worth to the prediction, in nats a token, from training text outside repeated passages.

Changing a feature by c at one token moves the predictions by a KL of about c^2 s / 2. Its *sensitivity* s is the Fisher
information along its decoder row: the mean of (decoder . g)^2, where g is the gradient of the log probabilities under
noise that has the covariance of a sampled token. One backward pass serves all the features. Then

    worth          = s / 2 x the mean square of its activation                      what removing it would cost
    context worth  = s / 2 x the mean square of what cutting the context changes    why it is chosen as a target

Where context has made the model sure, its gradients vanish, though losing that context would cost much. The KL of a
whole removal is, to third order, what s gives a third of the way there. So s is taken a third of the way to the cut.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.circuits.cut import CutBatch, CutModel
from tempsae.kernels import matmul
from tempsae.lm.site import HookPoint
from tempsae.model.block import Block
from tempsae.sequences.codes import CodeFiles, Codes

HELD = 0.9  # of a block's context worth, which its targets hold by default
_PART_WAY = 1 / 3
_PRIOR = 4  # firings, at which a feature is taken to have its sensitivity over all tokens


def sample_size(blocks: Sequence[Block]) -> int:
    """In tokens. A larger dictionary has rarer features."""
    return int(np.clip(4 * max(block.dictionary.features for block in blocks), 6144, 16_384))


def worths(model: CutModel, text: Codes, training: Sequence[CodeFiles], seed: int) -> dict[str, np.ndarray]:
    """`worth`, and if the model can be cut, `context_worth`. `text` is a sample of the later blocks' `training`."""
    is_cut = not model.why_not
    generator = torch.Generator().manual_seed(seed)
    sums = [torch.zeros(4, block.dictionary.features, device=model.model.device) for block in model.targets]
    for batch in model.batches(text, "Finding what matters"):
        batch.whole(logits="none")
        if is_cut:
            batch.cut(logits="none")
        hidden = batch.cut_hidden if is_cut else batch.hidden
        gradients, cut = _fisher_gradients(model, batch, hidden, generator), batch.encoded(hidden)
        for block, gradient, total in zip(model.targets, gradients, sums, strict=True):
            z, change = batch.codes[block.layer], batch.codes[block.layer] - cut[block.layer]
            z, change = z * batch.counted[..., None], change * batch.counted[..., None]
            slopes = matmul.linear(gradient * batch.counted[..., None], block.decoder, None).square()
            parts = (slopes, z.square() * slopes, z.square(), change.square())
            total += torch.stack([part.sum((0, 1)) for part in parts])

    tokens, (square, rate) = text.fresh.sum(), np.concatenate(list(map(_usage, training)), axis=1)
    everywhere, at_firings, seen, changed = torch.cat(sums, 1).cpu().numpy().astype(np.float64)
    model.model.require_finite(at_firings)
    prior = _PRIOR * square / np.maximum(rate, 1e-12)
    sensitivity = (at_firings + prior * everywhere / tokens) / np.maximum(seen + prior, 1e-30)
    found = {"worth": sensitivity * square / 2}
    return found | {"context_worth": sensitivity * changed / tokens / 2} if is_cut else found


def _usage(training: CodeFiles) -> np.ndarray:
    """[2, n]: each feature's mean square, and its firings a token."""
    sums, tokens = np.zeros((2, training.n)), 0
    for codes in training:
        z, tokens = codes.z[np.flatnonzero(codes.fresh)], tokens + codes.fresh.sum()
        sums += [np.bincount(z.indices, z.data**2, training.n), np.bincount(z.indices, minlength=training.n)]
    return sums / tokens


def holding_most(context_worth: np.ndarray) -> np.ndarray:
    """The fewest features that hold HELD of it. If none has any, all of them."""
    order = np.argsort(-context_worth, kind="stable")
    total = np.cumsum(context_worth[order])
    return order[: np.searchsorted(total, HELD * total[-1]) + 1] if total[-1] > 0 else order


@torch.enable_grad()
def _fisher_gradients(
    model: CutModel, batch: CutBatch, cut: Mapping[HookPoint, Tensor], generator: torch.Generator
) -> Sequence[Tensor]:
    """[rows, T, d] at each later block.

    The noise is sqrt(p) times random signs, less its mean. A sampled token would have the same covariance, but where
    the model is sure of itself, all of that would come from a few rare draws.
    """
    device = model.model.device
    shapes = {block.site.point: (*batch.tokens.shape, block.site.width) for block in model.targets}
    probes = {point: torch.zeros(shape, device=device, requires_grad=True) for point, shape in shapes.items()}
    last = model.targets[-1].site.point
    added = probes | {last: probes[last] + _PART_WAY * (cut[last] - batch.hidden[last])}
    edits: Any = {point: lambda _, vectors=vectors: vectors for point, vectors in added.items()}
    logits = model.edited(batch, edits)

    def signs(*shape: int) -> Tensor:
        return devices.send(2.0 * torch.randint(2, shape, generator=generator) - 1, device)

    rows, length, vocabulary = logits.shape
    chances = logits.detach().float().softmax(-1)
    noise = chances.sqrt().mul_(signs(rows, 1, vocabulary))
    noise.sub_(chances.mul_(noise.sum(-1, keepdim=True))).mul_(signs(rows, length, 1) * batch.used[..., None])
    return torch.autograd.grad(logits, list(probes.values()), noise.to(logits.dtype))
