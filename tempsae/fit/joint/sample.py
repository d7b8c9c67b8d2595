"""Some training tokens through the current dictionary, for the work between gradient steps. It stays on the device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.kernels import lag_sums
from tempsae.model.objective import Objective
from tempsae.sequences.batch import Batch
from tempsae.sequences.codes import Codes

_CACHED_BYTES = 24 << 20  # of lag sums at a time, on a CPU


@dataclass(frozen=True)
class Sample:
    n: int
    batch: Batch  # with the reconstruction's error for activations: in the objective's units, and zero where masked
    indices: Tensor  # [N, k]
    z: Tensor  # [N, k]

    @classmethod
    def encoded(cls, model: Objective, batches: Iterable[Batch]) -> Self:
        pieces = []
        for batch in batches:
            u = model.normalise(batch)
            indices, z, decoded = model.autoencode(u, batch.mask)
            errors = replace(batch, activations=(u - decoded - model.b_dec) * batch.mask[:, None])
            pieces.append((indices, z, *vars(errors).values()))
        indices, z, *columns = map(torch.cat, zip(*pieces, strict=True))
        return cls(len(model.W_dec), Batch(*columns), indices, z)

    @property
    def error(self) -> Tensor:
        return self.batch.activations

    @cached_property
    def codes(self) -> Codes:
        """For the CPU's kernels."""
        row, slot = self.z.nonzero(as_tuple=True)
        return Codes.of_active(self.batch, (row, self.indices[row, slot], self.z[row, slot]), self.n)

    def total(self, values: Tensor, part: slice = slice(None)) -> Tensor:
        """Per-firing values [N, k], summed for each feature."""
        return values.new_zeros(self.n).index_add(0, self.indices[part].flatten(), values.flatten())

    def order(self) -> Tensor:
        """As `Usage.order`."""
        square = self.z.double().square()
        count, second, fourth = map(self.total, (square.sign(), square, square * square))
        by_size = (second**2 / (fourth + 1e-300)).argsort(stable=True)
        return by_size[count[by_size].argsort(stable=True)].argsort()

    def blocks(self, lags: int) -> Iterator[slice]:
        """Of as many sources as have room for their lag sums."""
        step = max(1, max(_CACHED_BYTES, devices.working_bytes(self.z.device)) // (4 * lags * self.n))
        return (slice(first, min(first + step, self.n)) for first in range(0, self.n, step))

    def lag_counts(self, lags: int) -> Iterator[tuple[slice, Tensor]]:
        """For each block of sources, how often each feature follows them: [sources, lags, n]."""
        fired = replace(self.codes, z=self.codes.z.sign()) if self.z.is_cpu else None
        for block in self.blocks(lags):
            counts = torch.zeros(block.stop - block.start, lags, self.n, device=self.z.device)
            if fired:
                lag_sums.add_lag_sums(counts, fired.z[:, block], fired)
            else:
                lag_sums.add_topk_lag_sums(counts, block.start, self.indices, self.z.sign(), self.batch.position)
            yield block, counts
