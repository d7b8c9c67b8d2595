"""Stage 2: B and M by a lasso for each target, on the frozen dictionary's codes.

With N rows and the columns of `moments`, target i minimises

    |y - X w|^2 / 2N + sum_{j,l} sd_i sd_j (penalty sqrt(pairs_l / N) + COINCIDENCES / sqrt(c_i c_j)) |w_jl|

where c is a feature's effective count. The last term stops a few chance meetings of two rare features from
making an edge. Each round checks the optimality condition of every column, lets the columns that come near
to breaking it into the target's working set, and solves that set exactly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tempsae import progress
from tempsae.errors import TempsaeError
from tempsae.fit.refit.moments import Moments
from tempsae.kernels import lasso
from tempsae.kernels.row_products import Columns
from tempsae.kernels.topk import top_indices
from tempsae.model.relations import Edges, Relations

COINCIDENCES = 3.0
STEADY = 20  # with a mean this many times its sd, a feature's covariances drown in float32's rounding
ROUNDS = 24
NEW_COLUMNS = 64  # the most that join a working set in one round
NEAR = 0.75  # a column joins the working set at this share of the level that calls for another round
UNSOLVED = 1.1  # at the optimum no gradient exceeds its penalty, and one this many times it is no rounding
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
    if unsolved := int((problem.worst_slack > UNSOLVED).sum()):
        progress.warn(
            f"The lasso did not converge for {unsolved} features, so the weights of their edges are rough. "
            "Some sources may be near copies. Raise --refit-penalty."
        )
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
        # On much data, the gradient outside the working sets comes from lag sums scaled for their borders and not
        # corrected. So the check leaves a margin below the penalty, which is wider where borders are common.
        self.settled = min(0.95, (1 + float(moments.pairs[-1] / moments.pairs[0])) / 2)
        self.lags = torch.arange(moments.tau + 1, device=device)
        self.worst_slack = torch.zeros(self.n, device=device)  # in each target's latest solution

    def penalty(self, target: Tensor, source: Tensor, lag: Tensor | int) -> Tensor:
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
        n, device = self.n, targets.device
        sets = sets.take(torch.isin(sets.target, targets))
        member, member_lag, member_source = torch.searchsorted(targets, sets.target), sets.column // n, sets.column % n
        best = torch.zeros(len(targets), NEW_COLUMNS, device=device)
        best_column = torch.zeros_like(best, dtype=torch.int64)
        for rows, block, score in self._gradients(sets, targets):
            target, source = targets[rows, None], torch.arange(block.start, block.stop, device=device)
            for at in range(self.moments.tau + 1):
                score[:, at].abs_().div_(self.penalty(target, source, at))
            score[:, 0] *= (self.order[source] < self.order[target]) & (self.sources == "all")
            inside = (
                (member >= rows.start)
                & (member < rows.stop)
                & (member_source >= block.start)
                & (member_source < block.stop)
            )
            score[member[inside] - rows.start, member_lag[inside], member_source[inside] - block.start] = 0
            score = score.flatten(1)
            where = top_indices(score, min(NEW_COLUMNS, score.shape[1]))
            column = where // len(source) * n + source[where % len(source)]
            best[rows], chosen = torch.cat([best[rows], score.gather(1, where)], 1).topk(NEW_COLUMNS)
            best_column[rows] = torch.cat([best_column[rows], column], 1).gather(1, chosen)
        self.moments.ranks.agree(best, best_column)  # unlike devices round differently, and would choose other sets
        return best, best_column

    def _gradients(self, sets: _Sets, targets: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Every column's product with every target's residual, in tiles [targets, lag, sources]."""
        moments, tau = self.moments, self.moments.tau
        terms = _Sets.joined(_Sets(targets, targets, -torch.ones_like(self.sd[targets])), sets.take(sets.weight != 0))
        source, row, lag = terms.column % self.n, torch.searchsorted(targets, terms.target), terms.column // self.n
        residuals = Edges(*(part.cpu().numpy() for part in (source, row, lag, terms.weight)))
        if moments.prefers_direct(residuals):
            yield from ((rows, slice(0, self.n), pull) for rows, pull in moments.gradients(residuals))
            return
        features, feature = source.unique(return_inverse=True)
        starts = torch.searchsorted(terms.target, targets)
        scale = moments.rows / moments.pairs[(self.lags[:, None] - self.lags).abs()]
        by_lag = [(feature * (2 * tau + 1) + tau + at - lag, terms.weight * scale[at, lag]) for at in range(tau + 1)]
        for block, slab in moments.slabs(features):
            table = slab.flatten(0, 1)
            gradients = [embedding_bag(index, table, starts, mode="sum", per_sample_weights=w) for index, w in by_lag]
            yield slice(0, len(targets)), block, torch.stack(gradients, 1)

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
        self.moments.ranks.agree(weight, slack)
        self.worst_slack.scatter_reduce_(0, sets.target, slack, "amax", include_self=False)
        return _Sets(sets.target, sets.column, weight), slack
