"""A batch of rows in the model: swapping parts of the corrupt prompts into the clean ones, and the gradient of that.

Integrated gradients are from Sundararajan et al. They are used on features as in Marks et al., "Sparse Feature
Circuits", and on heads, along the path between the two embeddings, as in Hanna et al., "Have Faith in Faithfulness".
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tempsae.attribution.task import PairRow
from tempsae.base import devices
from tempsae.base.chunks import chunked
from tempsae.kernels.sparse_backward import SparseBackward
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.lm.scoring import logits_only_at
from tempsae.lm.site import Point
from tempsae.model.block import Block

STEPS = 5
EMBEDDING = Point(0, "input")
_CELLS = 1 << 26  # of [tokens, features] at a time


def batches(rows: Sequence[PairRow], model: LanguageModel, blocks: Sequence[Block]) -> Iterator[list[PairRow]]:
    """Of about one length."""
    tokens = min(devices.batch_tokens(model.device), _CELLS // max(block.dictionary.features for block in blocks))
    return chunked(sorted(rows, key=lambda row: len(row.clean)), lambda row: len(row.clean), tokens)


class Swaps:
    """Activations are [rows, T, d], at the positions of the clean prompts."""

    def __init__(self, model: LanguageModel, rows: list[PairRow], points: Sequence[Point] = ()) -> None:
        self.model, self.rows = model, rows
        self._ids = {"clean": padded([row.clean for row in rows]), "corrupt": padded([row.corrupt for row in rows])}
        self._every = np.arange(len(rows))
        streams = [point.stream_before for point in points if point.stream_before.layer >= 0]
        self.margin, self.clean = self._run(self._every, [*points, *streams])
        self.corrupt_margin, corrupt = self._run(self._every, points, prompt="corrupt")

        self._counterpart = self._send(padded([row.counterpart for row in rows]))
        self._real = self._send(padded([np.ones_like(row.clean) for row in rows])).bool()
        index = (self._send(self._every)[:, None], self._counterpart)
        self._corrupt = {point: corrupt[point][index] for point in points}
        self._tokens = self._send(self._ids["clean"])
        self._corrupt_tokens = self._send(self._ids["corrupt"])[index]
        # Before the first difference, the two passes differ only by rounding.
        self._changed = ((self._tokens != self._corrupt_tokens).cumsum(1) > 0) & self._real

    def difference(self, point: Point) -> Tensor:
        """Corrupt less clean."""
        return (self._corrupt[point] - self.clean[point]) * self._changed[..., None]

    def codes(self, block: Block) -> tuple[Tensor, Tensor]:
        """Where both prompts are read and may differ, and there each feature's corrupt less its clean activation."""
        point, position = block.site.point, torch.arange(self._tokens.shape[1], device=self.model.device)
        clean, used = block.read(self.model, self.clean[point], self._tokens, position)
        corrupt, also_used = block.read(self.model, self._corrupt[point], self._corrupt_tokens, self._counterpart)
        used = used & also_used & self._changed
        return used, (block.dictionary.encode(corrupt) - block.dictionary.encode(clean)) * used[..., None]

    def swap(self, point: Point, change: Tensor, read: Sequence[Point] = ()) -> tuple[np.ndarray, dict[Point, Tensor]]:
        """How much of each row's margin is lost when `change` is added, and the activations at later points."""
        lost, seen = torch.zeros_like(self.margin), {later: self.clean[later].clone() for later in read}
        if len(chosen := change.flatten(1).any(1).nonzero()[:, 0]):
            margin, found = self._run(chosen.cpu().numpy(), read, {point: change[chosen]}, self._start(point))
            lost[chosen] = self.margin[chosen] - margin
            for later in read:
                seen[later][chosen] = found[later]
        return lost.cpu().numpy(), seen

    def slopes(self, path: Point, points: Sequence[Point]) -> dict[Point, Tensor]:
        """The gradient of the margin's loss at `points`, averaged as `path` goes from clean to corrupt."""
        found = {point: torch.zeros_like(self.clean[point]) for point in points}
        for step in range(STEPS):
            with torch.enable_grad():
                probes = {point: torch.zeros_like(self.clean[point], requires_grad=True) for point in points}
                edits = probes | {path: probes.get(path, 0) + (step + 0.5) / STEPS * self.difference(path)}
                loss = -self._run(self._every, (), edits, self._start(path), gradients=True)[0].sum()
            for point, gradient in zip(points, torch.autograd.grad(loss, list(probes.values())), strict=True):
                found[point] += gradient / STEPS
        self.model.require_finite(torch.stack([one.abs().amax() for one in found.values()]).cpu().numpy())
        return found

    def _start(self, edited: Point) -> Point | None:
        """An edit changes nothing before it, so a pass can go on from the clean stream there."""
        stream, tracer = edited.stream_before, self.model.tracer(whole=True)
        return stream if stream.layer >= 0 and tracer.can_resume(stream.layer, tracer.layout.depth - 1) else None

    def _run(
        self,
        chosen: np.ndarray,
        read: Sequence[Point],
        added: Mapping[Point, Tensor] | None = None,
        start: Point | None = None,
        prompt: str = "clean",
        gradients: bool = False,
    ) -> tuple[Tensor, dict[Point, Tensor]]:
        """The margins of the chosen rows."""
        tokens, terms = self._ids[prompt][chosen], []
        for number, row in enumerate(self.rows[index] for index in chosen):
            end = number * tokens.shape[1] + len(getattr(row, prompt))
            terms += [(number, end + position, token, sign) for position, token, sign in row.terms]
        owner, place, token, sign = np.array(terms).T
        places, which = np.unique(place, return_inverse=True)
        needed = None
        if not np.bincount(which, sign).any():  # each prediction scores both answers, so the other tokens cancel
            needed, token = np.unique(token, return_inverse=True)

        edits: Any = {point: lambda _, change=change: change for point, change in (added or {}).items()}
        after = start and (start.layer, self.clean[start][self._send(chosen)])
        with logits_only_at(self.model, places[None], needed), SparseBackward() if gradients else nullcontext():
            done = self.model.tracer(whole=True).run(tokens, read, edits, "all", gradients=gradients, after=after)
        scores = done.logits[0].float().log_softmax(-1)[self._send(which), self._send(token)] * self._send(sign)
        self.model.require_finite(scores.detach().cpu().numpy())
        return scores.new_zeros(len(chosen)).index_add(0, self._send(owner), scores), done.activations

    def _send(self, values: np.ndarray | Tensor) -> Tensor:
        return devices.send(torch.as_tensor(values), self.model.device)
