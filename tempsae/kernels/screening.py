"""The size of every column's product with some residuals, from a slab of lag sums.

Residual r is the sum over its terms e, from starts[r] on, of weight[e] x column (feature[e], lag[e]). Its product with
column (j, at) is the sum of weight[e] scale[lag[e], at, j] slab[feature[e], tau + at - lag[e], j].
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tempsae.kernels.scratch import Scratch
from tempsae.kernels.threads import kernel, spread


class Terms(NamedTuple):
    starts: Tensor  # of each residual, and then the end
    feature: Tensor
    lag: Tensor
    weight: Tensor


def sizes(slab: Tensor, terms: Terms, by_lags: Tensor, by_source: Tensor, scratch: Scratch) -> Tensor:
    """[residuals, lags, sources], where scale[lag, at, j] is by_lags[lag, at] by_source[j]."""
    if not slab.is_cpu:
        return sizes_plain(slab, terms, by_lags, by_source)
    out, scale = scratch.take(len(terms.starts) - 1, len(by_lags), len(by_source)), by_lags[:, :, None] * by_source
    spread(_sizes, len(out), slab.flatten(1), *terms, scale.flatten(1), out.flatten(1), pieces=8)
    return out


def sizes_plain(slab: Tensor, terms: Terms, by_lags: Tensor, by_source: Tensor) -> Tensor:
    table, first = slab.flatten(0, 1), terms.feature * slab.shape[1] + len(by_lags) - 1 - terms.lag
    products = [
        embedding_bag(first + at, table, terms.starts[:-1], mode="sum", per_sample_weights=terms.weight * scale)
        for at, scale in enumerate(by_lags[terms.lag].T)
    ]
    return torch.stack(products, 1).mul_(by_source).abs_()


@kernel
def _sizes(
    start: int,
    stop: int,
    slab: np.ndarray,
    starts: np.ndarray,
    feature: np.ndarray,
    lag: np.ndarray,
    weight: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
) -> None:
    lags, cells = scale.shape
    total, offset = np.zeros(cells, np.float32), np.arange(lags)[::-1] * (cells // lags)
    for residual in range(start, stop):
        for e in range(starts[residual], starts[residual + 1], 2):  # two at a time save loads and stores
            f = min(e + 1, starts[residual + 1] - 1)
            one, other = slab[feature[e], offset[lag[e]] :], slab[feature[f], offset[lag[f]] :]
            u, v, by_one, by_other = weight[e], weight[f] * np.float32(f > e), scale[lag[e]], scale[lag[f]]
            for i in range(cells):
                total[i] += u * by_one[i] * one[i] + v * by_other[i] * other[i]
        row = out[residual]
        for i in range(cells):
            row[i], total[i] = abs(total[i]), 0
