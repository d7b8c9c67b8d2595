"""Stage 2: B and M by a lasso for each target, on the frozen dictionary's codes.

With N rows and the columns of `moments`, target i minimises

    |y - X w|^2 / 2N + sum_{j,l} sd_i sd_j (penalty sqrt(pairs_l / N) + COINCIDENCES / sqrt(c_i c_j)) |w_jl|

where c is a feature's effective count. The last term stops a few chance meetings of two rare features from
making an edge. Each round checks the optimality condition of every column, lets the columns that come near
to breaking it into the target's working set, and solves that set exactly.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tempsae import progress
from tempsae.errors import TempsaeError
from tempsae.fit import lasso
from tempsae.fit.moments import Columns, Moments
from tempsae.model.relations import Edges, Relations
from tempsae.model.rows import top_indices

COINCIDENCES = 3.0
STEADY = 20  # with a mean this many times its sd, a feature's covariances drown in float32's rounding
ROUNDS = 24
NEW_COLUMNS = 64  # the most that join a working set in one round
NEAR = 0.75  # a column joins the working set at this share of the level that calls for another round
_GROUP = 256

Sources = Literal["all", "delayed", "own"]


def default_penalty(tokens: int) -> float:
    """Five standard errors of a correlation, and at least 0.02: weaker edges are many, and slow to fit."""
    return max(0.02, 5 / max(tokens, 1) ** 0.5)


@dataclass
class _Sets:
    """Every target's working set, as one list. A column's number is lag * n + source."""

    target: Tensor
    column: Tensor
    weight: Tensor

    def take(self, chosen: Tensor) -> "_Sets":
        return _Sets(self.target[chosen], self.column[chosen], self.weight[chosen])

    @staticmethod
    def joined(*parts: "_Sets") -> "_Sets":
        whole = _Sets(*(torch.cat([getattr(part, name) for part in parts]) for name in ("target", "column", "weight")))
        return whole.take(whole.target.argsort(stable=True))


def refit(moments: Moments, penalty: float | None, sources: Sources = "all") -> Relations:
    """`sources` may leave out M ("delayed"), or all but each feature's own past ("own")."""
    problem = _Problem(moments, penalty or default_penalty(moments.usage.tokens), sources)
    sets = problem.own_past() if sources == "own" else problem.optimise()
    if not sets.weight.isfinite().all():
        raise TempsaeError("The refit gave weights that are not finite, so none were saved. Raise --refit-penalty.")
    sets = sets.take(sets.weight != 0)
    columns = (sets.column % moments.n, sets.target, sets.column // moments.n, sets.weight)
    edges = Edges(*(column.cpu().numpy() for column in columns))
    return Relations.of(edges, moments.tau, moments.usage, moments.usage.order(), moments.lag_means.cpu().numpy())


class _Problem:
    def __init__(self, moments: Moments, penalty: float, sources: Sources) -> None:
        usage, device = moments.usage, moments.device
        self.moments, self.n, self.sources = moments, moments.n, sources
        self.order = torch.from_numpy(usage.order()).to(device)
        varies = usage.sd * STEADY > np.abs(usage.mean)
        if steady := int((~varies & (usage.count > 0)).sum()):
            progress.warn(f"{steady} features are always on and nearly constant, so the refit gives them no edges.")
        self.live = torch.from_numpy(np.flatnonzero(varies)).to(device)
        self.sd = torch.from_numpy(np.where(varies, usage.sd, np.inf)).float().to(device)
        self.rarity = torch.from_numpy(np.maximum(usage.effective_count, 1) ** -0.5).float().to(device)
        self.by_lag = penalty * (moments.pairs / max(usage.tokens, 1)).sqrt()
        # Outside the working sets, the gradient comes from lag sums that are scaled for their borders and not
        # corrected. So the check leaves a margin below the penalty, which is wider where borders are common.
        self.settled = min(0.95, (1 + float(moments.pairs[-1] / moments.pairs[0])) / 2)
        self.lags = torch.arange(moments.tau + 1, device=device)

    def penalty(self, target: Tensor, source: Tensor, lag: Tensor) -> Tensor:
        """In the units of the Gram matrix, which is N times the covariance."""
        level = self.by_lag[lag] + COINCIDENCES * self.rarity[target] * self.rarity[source]
        return level.mul_(self.moments.usage.tokens * self.sd[target] * self.sd[source])

    def own_past(self) -> _Sets:
        target = self.live.repeat_interleave(self.moments.tau)
        column = self.lags[1:].repeat(len(self.live)) * self.n + target
        return self.solve(_Sets(target, column, torch.zeros_like(target, dtype=torch.float32)), self.live)[0]

    def optimise(self) -> _Sets:
        sets = _Sets(self.live[:0], self.live[:0], self.sd[:0])
        targets = self.live
        for number in range(ROUNDS + 1):
            if not len(targets):
                break
            score, column = self.screen(sets, targets)
            unsettled = score[:, 0] > self.settled
            targets, score, column = targets[unsettled], score[unsettled], column[unsettled]
            progress.step("Refit: features settled", self.n - len(targets), self.n, f"round {number + 1}")
            if not len(targets):
                break
            if number == ROUNDS:
                progress.warn(
                    f"The refit did not settle for {len(targets)} features: a column left out reaches "
                    f"{score.max():.2f} times its penalty, and {self.settled:.2f} is the aim. Raise --refit-penalty."
                )
                break
            row, slot = (score > NEAR * self.settled).nonzero(as_tuple=True)
            new = _Sets(targets[row], column[row, slot], torch.zeros_like(row, dtype=torch.float32))
            busy = torch.isin(sets.target, targets)
            solved, slack = self.solve(_Sets.joined(sets.take(busy), new), targets)
            # The first rounds let in many redundant columns. Later sets only grow, so the rounds cannot cycle.
            sets = _Sets.joined(sets.take(~busy), solved.take(slack > self.settled / 3) if number < 3 else solved)
        return sets

    def screen(self, sets: _Sets, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each target, the columns outside its set with the largest |gradient| / penalty, largest first."""
        n, tau, rows = self.n, self.moments.tau, self.moments.rows
        sets = sets.take(torch.isin(sets.target, targets))
        residual = _Sets.joined(
            _Sets(targets, targets, -torch.ones_like(self.sd[targets])), sets.take(sets.weight != 0)
        )
        features, feature = (residual.column % n).unique(return_inverse=True)
        lag, their_lag = self.lags, residual.column // n
        starts = torch.searchsorted(residual.target, targets)
        scale = rows / self.moments.pairs[(lag[:, None] - lag).abs()]
        member_row = torch.searchsorted(targets, sets.target)
        best = torch.zeros(len(targets), NEW_COLUMNS, device=targets.device)
        best_column = torch.zeros_like(best, dtype=torch.int64)
        for block, slab in self.moments.slabs(features):
            source = torch.arange(block.start, block.stop, device=targets.device)
            score = slab.new_zeros(len(targets), tau + 1, len(source))
            for at in range(0 if self.sources == "all" else 1, tau + 1):
                index, weights = (
                    feature * (2 * tau + 1) + tau + at - their_lag,
                    residual.weight * scale[at, their_lag],
                )
                pull = embedding_bag(index, slab.flatten(0, 1), starts, mode="sum", per_sample_weights=weights)
                torch.div(pull.abs_(), self.penalty(targets[:, None], source, lag[at]), out=score[:, at])
            score[:, 0] *= self.order[source] < self.order[targets, None]
            inside = (sets.column % n >= block.start) & (sets.column % n < block.stop)
            score[member_row[inside], sets.column[inside] // n, sets.column[inside] % n - block.start] = 0
            score = score.flatten(1)
            where = top_indices(score, min(NEW_COLUMNS, score.shape[1]))
            found = score.gather(1, where)
            column = where // len(source) * n + source[where % len(source)]
            best, where = torch.cat([best, found], 1).topk(NEW_COLUMNS)
            best_column = torch.cat([best_column, column], 1).gather(1, where)
        return best, best_column

    def solve(self, sets: _Sets, targets: Tensor) -> tuple[_Sets, Tensor]:
        """The sets with their best weights, and each column's |gradient| / penalty there."""
        starts = torch.searchsorted(sets.target, targets)
        sizes = torch.searchsorted(sets.target, targets, right=True) - starts
        groups, places = [], []
        for chosen in sizes.argsort(stable=True).split(_GROUP) if len(targets) else ():  # like sizes pad least
            slot = torch.arange(-1, int(sizes[chosen].max()), device=targets.device)
            real = (slot >= 0) & (slot < sizes[chosen, None])
            entry = torch.where(real, starts[chosen, None] + slot, 0)
            column = torch.where(real, sets.column[entry], targets[chosen, None])
            groups.append(Columns(column % self.n, column // self.n))
            places.append((entry, real))
        weight, slack = sets.weight.clone(), torch.zeros_like(sets.weight)
        for group, (entry, real), gram in zip(groups, places, self.moments.grams(groups), strict=True):
            penalty = self.penalty(group.source[:, :1], group.source, group.lag)
            varies = gram.diagonal(dim1=1, dim2=2) > 1e-5 * self.moments.usage.tokens * self.sd[group.source] ** 2
            penalty[~(real & varies)] = torch.inf
            u = weight[entry] * real
            u[:, 0] = -1
            lasso.descend(gram, penalty, u)
            weight[entry[real]] = u[real]
            slack[entry[real]] = (lasso.correlations(gram, u).abs() / penalty)[real]
        return _Sets(sets.target, sets.column, weight), slack
