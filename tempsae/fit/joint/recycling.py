"""Moving features that do no work to where the dictionary needs them, which gradients alone do not do.

Two features that often fire together tend to be learnt as one, and then M cannot show their relation. Such
a feature's error lies along the difference of the two, so it can be found, and split with a spare feature.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tempsae.batch import Batch
from tempsae.codes import Codes
from tempsae.kernels import topk
from tempsae.model.objective import Objective

_ENOUGH_FIRINGS = 20  # in the sample, to judge a feature at all
_ALIKE = 0.35  # the cosine between two features' contributions that makes them copies
_MERGED = 2.5  # times the median feature's error along its main axis
_POWER_STEPS = 5


@dataclass(frozen=True)
class Sample:
    """Some training tokens through the current dictionary, in the objective's units."""

    codes: Codes
    indices: Tensor  # [N, k]
    z: Tensor  # [N, k]
    error: Tensor  # [N, d], zero at masked tokens

    @classmethod
    def of(cls, model: Objective, batches: Iterable[Batch]) -> Self:
        pieces = []
        for batch in batches:
            u = model.normalise(batch)
            indices, z, decoded = model.autoencode(u, batch.mask)
            row, slot = z.nonzero(as_tuple=True)
            codes = Codes.of_active(batch, (row, indices[row, slot], z[row, slot]), len(model.W_dec))
            pieces.append((codes, indices, z, (u - decoded - model.b_dec) * batch.mask[:, None]))
        every, *tensors = zip(*pieces, strict=True)
        return cls(Codes.joined(every), *map(torch.cat, tensors))

    def total(self, values: Tensor, part: slice = slice(None)) -> Tensor:
        """Per-firing values [N, k], summed for each feature."""
        return values.new_zeros(self.codes.z.shape[1]).index_add(0, self.indices[part].flatten(), values.flatten())


def retire_copies(model: Objective, sample: Sample) -> Tensor:
    """Silence the lesser of each two near copies, whose relation would crowd the top of M. Returns them."""
    copies = _copies(model, sample).nonzero()[:, 0]
    model.W_enc[copies], model.b_enc[copies] = 0, -1
    return copies


def recycle(model: Objective, sample: Sample, dead: Tensor, generator: torch.Generator) -> Tensor:
    """Split merged features, and point the other spares at the largest errors. Returns the features moved.

    Dead features and copies are spare. So is any feature that explains less than a split would.
    """
    spare = dead | _copies(model, sample)
    axis, spread, gain = _error_axes(sample, generator)
    merged = (spread > _MERGED * spread.nanmedian()) & ~spare
    whole = (gain * merged).argsort(descending=True, stable=True)[: int(merged.sum())]
    judged = (sample.total(sample.z.sign()) >= _ENOUGH_FIRINGS) & ~merged
    worth = torch.where(spare, 0, torch.where(judged, sample.total(sample.z**2), torch.inf))
    halves = worth.argsort(stable=True)[: len(whole)]
    pays = worth[halves] < gain[whole]
    whole, halves = whole[pays], halves[pays]
    model.b_enc[halves] = model.b_enc[whole]
    for weight in (model.W_enc, model.W_dec):
        middle, offset = weight[whole], axis[whole] * weight[whole].norm(dim=1, keepdim=True)
        weight[whole], weight[halves] = (middle + offset) * 0.5**0.5, (middle - offset) * 0.5**0.5

    size = sample.error.norm(dim=1).double().cpu()
    others = spare.index_fill(0, halves, False).nonzero()[: int((size > 0).sum()), 0]
    if len(others):
        chosen = torch.multinomial((size / size.max()) ** 4, len(others), generator=generator)
        model.W_dec[others] = normalize(sample.error[chosen.to(others.device)], dim=1)
        model.W_enc[others] = model.W_dec[others] * model.W_enc.norm(dim=1).median()
        model.b_enc[others] = model.b_enc.median()
    return torch.cat([halves, others])


def _copies(model: Objective, sample: Sample) -> Tensor:
    """A mask. The cosine of two contributions z[i] W_dec[i] is that of their codes times that of their rows."""
    z = sample.codes.z
    products = (z.T @ z).tocoo()
    size, judged = (
        np.sqrt(products.diagonal()),
        np.bincount(z.indices, minlength=z.shape[1]) >= _ENOUGH_FIRINGS,
    )
    lesser, greater = products.row, products.col
    together = products.data / (size[lesser] * size[greater])
    close = (together > _ALIKE) & (size[lesser] < size[greater]) & judged[lesser]
    alike = torch.linalg.vecdot(model.W_dec[lesser[close]], model.W_dec[greater[close]]).cpu().numpy()
    copies = np.isin(np.arange(z.shape[1]), lesser[close][alike * together[close] > _ALIKE])
    return torch.from_numpy(copies).to(model.W_dec.device)


def _error_axes(sample: Sample, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """For each feature: the error's main axis where it fires, and the error's variance and sum of squares along it.

    The axis comes from half of the tokens and the sizes from the rest, so that chance does not inflate them.
    """
    indices, z, error, n = sample.indices, sample.z, sample.error, sample.codes.z.shape[1]
    first, second = slice(len(z) // 2), slice(len(z) // 2, None)
    axis = torch.randn(n, error.shape[1], generator=generator).to(error.device)
    for _ in range(_POWER_STEPS):
        along = topk.sample(indices[first], error[first], axis) * z[first]
        axis = normalize(topk.combine_transposed(indices[first], along, error[first], n), dim=1)
    squares, z = topk.sample(indices[second], error[second], axis) ** 2, z[second]
    weighted, weight, count, gain = (
        sample.total(one, second) for one in (z * squares, z, z.sign(), z.sign() * squares)
    )
    return axis, torch.where(count >= _ENOUGH_FIRINGS, weighted / weight, torch.nan), 2 * gain
