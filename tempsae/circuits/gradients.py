"""One forward pass that serves many backward passes, from a point of the model to earlier ones."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tempsae.editing.shortcuts import shortcuts
from tempsae.kernels.sparse_backward import SparseBackward
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint


class Gradients:
    """For [rows, T] ids. A gradient is with respect to an edit at a source, so it is what `LanguageModel.run` shows."""

    def __init__(
        self,
        model: LanguageModel,
        tokens: Tensor,
        sources: Sequence[HookPoint],
        target: HookPoint,
        read: np.ndarray | None = None,
        plain: bool = False,
    ) -> None:
        """With `read`, the target may be right only at those places, with the rows laid end to end."""
        self._edits: dict[HookPoint, Tensor] = {}
        edits = {point: partial(self._empty_edit, point) for point in sources}
        tracer = model.tracer()
        with ExitStack() as faster:
            if not plain:
                faster.enter_context(SparseBackward())
            if read is not None and all(point.hook == "output" for point in (*sources, target)):
                faster.enter_context(shortcuts(tracer, tokens, target.layer, torch.from_numpy(read)))
            seen = tracer.run(tokens, [*sources, target], edits, gradients=True).activations
        self._target = seen[target]
        self.activations = {point: hidden.detach() for point, hidden in seen.items()}

    def _empty_edit(self, point: HookPoint, hidden: Tensor) -> Tensor:
        self._edits[point] = torch.zeros_like(hidden, requires_grad=True)
        return self._edits[point]

    def back_from(self, rows: Tensor, positions: Tensor, directions: Tensor) -> dict[HookPoint, Tensor]:
        """The gradient of the sum of `directions[i] . target[rows[i], positions[i]]`, as [rows, T, d] at each source.

        Rows do not affect each other, so one call serves one direction in each.
        """
        seed = torch.zeros_like(self._target).index_put_((rows, positions), directions)
        found = torch.autograd.grad(self._target, list(self._edits.values()), seed, retain_graph=True)
        return dict(zip(self._edits, found, strict=True))
