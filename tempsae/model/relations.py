"""B_1..B_tau and M as one list of edges, in which M is lag 0.

    z_t[target] ~ sum over edges of weight * z_{t-lag}[source] + sum over lags l of used_{t-l} * offset[l, target]

A masked token, or one from before the sequence began, contributes nothing, which is the same as giving
each source its mean there. In a dense matrix, entry [i, j] is source j -> target i.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from scipy import sparse

from tempsae.sequences.codes import Codes

if TYPE_CHECKING:
    import torch

    from tempsae.model.usage import Usage


class Entries(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    lag: np.ndarray
    weight: np.ndarray

    @classmethod
    def of_dense(cls, dense: np.ndarray) -> Self:
        """From [tau + 1, n, n], with M first."""
        lag, target, source = np.nonzero(dense)
        return cls(source, target, lag, dense[lag, target, source])

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(column[chosen] for column in self))

    def by_lag(self, pairs: Sequence[Sequence[int]], n: int, tau: int) -> np.ndarray:
        """[pairs, tau + 1] the weights of each source and target among n nodes, with lag 0 first."""
        wanted = np.array([source * n + target for source, target, *_ in pairs], np.int64)
        distinct, rows = np.unique(wanted, return_inverse=True)
        stored = self.source * n + self.target
        shown = np.isin(stored, distinct)
        weights = np.zeros((len(distinct), tau + 1), np.float32)
        weights[np.searchsorted(distinct, stored[shown]), self.lag[shown]] = self.weight[shown]
        return weights[rows]


@dataclass(frozen=True)
class Relations:
    edges: Entries
    offset: np.ndarray  # [tau + 1, n]
    order: np.ndarray  # [n] each feature's place in an order in which M is strictly lower triangular
    kept: np.ndarray  # the features that edges may join
    count: np.ndarray  # [n] these three are the Usage in the training codes
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def centred(
        cls, edges: Entries, tau: int, usage: "Usage", order: np.ndarray, lag_means: np.ndarray | None = None
    ) -> Self:
        """`lag_means[l, j]` is the mean of source j at lag l; by default its overall mean."""
        n = len(usage.mean)
        source, target, lag = (column.astype(np.int64) for column in edges[:3])
        source_mean = usage.mean[source] if lag_means is None else lag_means[lag, source]
        offset = 0.0 - np.bincount(lag * n + target, edges.weight * source_mean, (tau + 1) * n).reshape(tau + 1, n)
        offset[0] += usage.mean
        tidy = Entries(source, target, lag, edges.weight.astype(np.float32)).take(np.lexsort((lag, source, target)))
        return cls(tidy, offset.astype(np.float32), order, np.arange(n), usage.count, usage.mean, usage.sd)

    def reweighted(self, weight: np.ndarray, lag_means: np.ndarray) -> Self:
        """With other weights for the same edges, and the same mean prediction. Edges of weight 0 are dropped."""
        source, target, lag, before = self.edges
        lost = np.bincount(lag * self.n + target, (before - weight) * lag_means[lag, source], self.offset.size)
        edges = self.edges._replace(weight=weight.astype(np.float32)).take(weight != 0)
        return replace(self, edges=edges, offset=self.offset + lost.reshape(self.offset.shape).astype(np.float32))

    def widened(self, kept: np.ndarray, usage: "Usage") -> Self:
        """From relations among `kept`, renumbered from 0, to the same under the ids of all features."""
        edges = self.edges._replace(source=kept[self.edges.source], target=kept[self.edges.target])
        offset = np.zeros((self.tau + 1, len(usage.mean)), np.float32)
        offset[0] = usage.mean
        offset[:, kept] = self.offset
        return replace(
            self,
            edges=edges,
            offset=offset,
            order=usage.order(),
            kept=kept,
            count=usage.count,
            mean=usage.mean,
            sd=usage.sd,
        )

    def narrowed(self) -> Self:
        """The inverse of `widened`."""
        kept = self.kept
        source, target = np.searchsorted(kept, (self.edges.source, self.edges.target))
        edges = self.edges._replace(source=source, target=target)
        usage = (self.count[kept], self.mean[kept], self.sd[kept])
        return type(self)(edges, self.offset[:, kept], self.order[kept], np.arange(len(kept)), *usage)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        return cls(Entries(*(arrays[name] for name in Entries._fields)), *(arrays[f.name] for f in fields(cls)[1:]))

    def arrays(self) -> dict[str, np.ndarray]:
        return self.edges._asdict() | {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @property
    def tau(self) -> int:
        return len(self.offset) - 1

    @property
    def n(self) -> int:
        return self.offset.shape[1]

    def strength(self, edges: Entries) -> np.ndarray:
        """weight x sd of source / sd of target, which no rescaling of a feature changes."""
        ratio = np.zeros(len(edges.weight))
        np.divide(self.sd[edges.source], self.sd[edges.target], out=ratio, where=self.sd[edges.target] > 0)
        return edges.weight * ratio

    def matrix(self, lag: int) -> "torch.Tensor":
        """B_lag as a dense [n, n] tensor; lag 0 gives M."""
        import torch

        source, target, _, weight = self.edges.take(self.edges.lag == lag)
        dense = np.zeros((self.n, self.n), np.float32)
        dense[target, source] = weight
        return torch.from_numpy(dense)

    @cached_property
    def _stacked(self) -> sparse.csr_array:
        source, target, lag, weight = self.edges
        where = ((lag * self.n + source).astype(np.int32), target.astype(np.int32))
        return sparse.csr_array((weight, where), shape=((self.tau + 1) * self.n, self.n))

    def predict(self, codes: Codes) -> np.ndarray:
        """[N, n] the relations' account of each z_t."""
        lags = range(self.tau + 1)
        design = sparse.hstack([codes.earlier(lag) for lag in lags], format="csr")
        used = np.stack([codes.used_at(-lag) for lag in lags], axis=1).astype(np.float32)
        return (design @ self._stacked).toarray() + used @ self.offset
