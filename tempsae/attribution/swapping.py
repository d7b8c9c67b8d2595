"""A batch of rows in the model: swapping parts of the corrupt prompts into the clean ones, and the gradient of that.

Integrated gradients are from Sundararajan et al. They are used on features as in Marks et al., "Sparse Feature
Circuits", and on heads, along the path between the two embeddings, as in Hanna et al., "Have Faith in Faithfulness".
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tempsae.attribution.task import PairRow
from tempsae.base import devices
from tempsae.base.chunks import chunked
from tempsae.editing.changes import Edit, SetHead, Shift
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import Hidden, Logit, NextToken
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.lm.site import HookPoint
from tempsae.model.block import Block

STEPS = 5
EMBEDDING = HookPoint(0, "input")
_CELLS = 1 << 26  # of [tokens, features] at a time


def batches(rows: Sequence[PairRow], model: LanguageModel, blocks: Sequence[Block]) -> Iterator[list[PairRow]]:
    """Of about one length."""
    tokens = min(devices.batch_tokens(model.device), _CELLS // max(block.dictionary.features for block in blocks))
    return chunked(sorted(rows, key=lambda row: len(row.clean)), lambda row: len(row.clean), tokens)


Swap = list[Edit]  # an edit of each row's clean prompt


class Swapped(NamedTuple):
    lost: np.ndarray  # of each row's margin
    seen: dict[HookPoint, Tensor]  # the activations at later points


class Swaps:
    """Activations are [rows, T, d], at the positions of the clean prompts."""

    def __init__(self, engine: Engine, rows: list[PairRow], points: Sequence[HookPoint] = ()) -> None:
        self.engine, self.model, self.rows = engine, engine.model, rows
        self._ids = {"clean": padded([row.clean for row in rows]), "corrupt": padded([row.corrupt for row in rows])}
        self._margins = [_Margin(row, row.clean) for row in rows]
        self.margin, self.clean = self._unedited(self._margins, points)
        self.corrupt_margin, corrupt = self._unedited([_Margin(row, row.corrupt) for row in rows], points)

        self._counterpart = self._send(padded([row.counterpart for row in rows]))
        self._real = self._send(padded([np.ones_like(row.clean) for row in rows])).bool()
        index = (engine.send(range(len(rows)))[:, None], self._counterpart)
        self._corrupt = {point: corrupt[point][index] for point in points}
        self._tokens = self._send(self._ids["clean"])
        self._corrupt_tokens = self._send(self._ids["corrupt"])[index]
        # Before the first difference, the two passes differ only by rounding.
        self._changed = ((self._tokens != self._corrupt_tokens).cumsum(1) > 0) & self._real
        self._spans = [np.flatnonzero(changed) for changed in self._changed.cpu().numpy()]

    def difference(self, point: HookPoint) -> Tensor:
        """Corrupt less clean."""
        return (self._corrupt[point] - self.clean[point]) * self._changed[..., None]

    def codes(self, block: Block) -> tuple[Tensor, Tensor]:
        """Where both prompts are read and may differ, and there each feature's corrupt less its clean activation."""
        point, position = block.site.point, torch.arange(self._tokens.shape[1], device=self.model.device)
        clean, used = block.read(self.model, self.clean[point], self._tokens, position)
        corrupt, also_used = block.read(self.model, self._corrupt[point], self._corrupt_tokens, self._counterpart)
        used = used & also_used & self._changed
        return used, (block.dictionary.encode(corrupt) - block.dictionary.encode(clean)) * used[..., None]

    def shift(self, point: HookPoint, change: Tensor) -> Swap:
        """Adding [rows, T, d] at a point. A row that it leaves alone is not run."""
        moves = change.detach().any(2).cpu().numpy()
        return [
            [Shift(point, positions, vectors[positions[0] : positions[-1] + 1])] if len(positions) else []
            for positions, vectors in zip(map(_first_to_last, moves), change, strict=True)
        ]

    def head(self, layer: int, head: int, heads: int, z: Tensor | None = None) -> Swap:
        """Giving one of a block's heads its output on the corrupt prompt, or its part of `z`."""
        outputs = (self._corrupt[HookPoint(layer, "z")] if z is None else z).unflatten(2, (heads, -1))[:, :, head]
        return [
            [SetHead(layer, head, span, own[span[0] : span[-1] + 1])] if len(span) else []
            for span, own in zip(self._spans, outputs, strict=True)
        ]

    def run(self, swaps: Sequence[Swap], read: Sequence[HookPoint] = ()) -> list[Swapped]:
        """All together, so that they share each prompt's clean pass."""
        edited = [(number, row) for number, swap in enumerate(swaps) for row, edit in enumerate(swap) if edit]
        arms = [self._margins[row].arm(swaps[number][row], read) for number, row in edited]
        lost = self.margin.new_zeros(len(swaps), len(self.rows))
        seen = [{point: self.clean[point].clone() for point in read} for _ in swaps]
        for batch in self.engine.batches(arms):
            for index, (scores, *later) in batch.items():
                number, row = edited[index]
                lost[number, row] = self._margins[row].from_scores(scores.clean - scores.edited)
                for point, hidden in zip(read, later, strict=True):
                    seen[number][point][row, : len(hidden.edited)] = hidden.edited
        return list(map(Swapped, lost.cpu().numpy(), seen))

    @torch.enable_grad()
    def slopes(self, path: HookPoint, points: Sequence[HookPoint]) -> dict[HookPoint, Tensor]:
        """The gradient of the margin's loss at `points`, averaged as `path` goes from clean to corrupt.

        It is 0 before a row's first difference.
        """
        difference, arms, owners = self.difference(path), [], []
        probes = {point: [torch.zeros_like(own, requires_grad=True) for own in self.clean[point]] for point in points}
        for row, span in enumerate(self._spans):
            changed = slice(len(self.rows[row].clean) - len(span), len(self.rows[row].clean))
            for step in range(STEPS):
                part_way = Shift(path, span, (step + 0.5) / STEPS * difference[row, changed])
                probed = [Shift(point, span, probes[point][row][changed]) for point in points]
                arms.append(self._margins[row].arm([part_way, *probed]))
                owners.append(self._margins[row])
        for batch in self.engine.batches(arms, gradients=True):
            margins = torch.stack([owners[index].from_scores(scores.edited) for index, (scores,) in batch.items()])
            if margins.requires_grad:
                (-margins.sum() / STEPS).backward()
        found = {point: torch.stack(list(map(_gradient, probes[point]))) for point in points}
        self.model.require_finite(torch.stack([one.abs().amax() for one in found.values()]).cpu().numpy())
        return found

    def _unedited(
        self, margins: list["_Margin"], points: Sequence[HookPoint]
    ) -> tuple[Tensor, dict[HookPoint, Tensor]]:
        scores, *hidden = zip(*self.engine.run([margin.arm([], points) for margin in margins]), strict=True)
        values = torch.stack([margin.from_scores(own.clean) for margin, own in zip(margins, scores, strict=True)])
        by_point = [pad_sequence([effect.clean for effect in own], batch_first=True) for own in hidden]
        return values, dict(zip(points, by_point, strict=True))

    def _send(self, values: Tensor) -> Tensor:
        return devices.send(values, self.model.device)


class _Margin:
    """How to read a row's margin after one of its prompts."""

    def __init__(self, row: PairRow, ids: np.ndarray) -> None:
        from_end, self._tokens, self._signs = np.array(row.terms).T
        self._ids, positions = ids, len(ids) + from_end
        # Where each prediction scores both answers, the other tokens cancel.
        cancels = not np.bincount(positions, self._signs).any()
        self._reading = Logit(self._tokens, positions) if cancels else NextToken(positions)

    def arm(self, edit: Edit, points: Sequence[HookPoint] = ()) -> Arm:
        return Arm(self._ids, edit, [self._reading, *(Hidden(point, np.arange(len(self._ids))) for point in points)])

    def from_scores(self, scores: Tensor) -> Tensor:
        """From the first reading of its arm."""
        tokens, signs = devices.send(torch.from_numpy(np.array([self._tokens, self._signs])), scores.device)
        if isinstance(self._reading, NextToken):
            scores = scores.gather(1, tokens[:, None])[:, 0]
        return (scores * signs).sum()


def _first_to_last(marked: np.ndarray) -> np.ndarray:
    positions = np.flatnonzero(marked)
    return np.arange(positions[0], positions[-1] + 1) if len(positions) else positions


def _gradient(probe: Tensor) -> Tensor:
    return torch.zeros_like(probe) if probe.grad is None else probe.grad
