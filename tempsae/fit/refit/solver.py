"""Stage 2: B and M by a lasso for each target, on the frozen dictionary's codes.

With N rows and the columns of `moments`, target i minimises

    |y - X w|^2 / 2N + sum_{j,l} sd_i sd_j (penalty sqrt(pairs_l / N) + COINCIDENCES / sqrt(c_i c_j)) |w_jl|

where c is a feature's effective count. The last term stops a few chance meetings of two rare features from
making an edge. Each round checks the optimality condition of every column, lets the columns that come near
to breaking it into the target's working set, and solves that set exactly. On much data, a few rough rounds come first.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tempsae.base import progress
from tempsae.base.errors import TempsaeError
from tempsae.fit.refit.moments import Moments
from tempsae.kernels import lasso, screening
from tempsae.kernels.row_products import Columns
from tempsae.kernels.scratch import Scratch
from tempsae.model.relations import Entries, Relations

COINCIDENCES = 3.0
STEADY = 20  # with a mean this many times its sd, a feature's covariances drown in float32's rounding
ROUNDS = 24
NEW_COLUMNS = 64  # the most that join a working set in one round
NEAR = 0.75  # a column joins the working set at this share of the level that calls for another round
UNSOLVED = 1.1  # at the optimum no gradient exceeds its penalty, and one this many times it is no rounding
ROUGH_ROUNDS, GUESSED_ROUNDS = 3, 1  # from nothing, and from a guess
ROUGH_KEPT = 0.8  # of its penalty, which a column's rough gradient must reach for it to stay
ROUGH_WORK = 1e8  # operations on the border rows, from which rough rounds save more than they cost
_GROUP = 256
_CANDIDATES = 1 << 22  # held at once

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
        chosen = chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen
        return _Sets(*(part.index_select(0, chosen) for part in (self.target, self.column, self.weight)))

    def largest(self, count: int) -> tuple["_Sets", Tensor]:
        """Each target's `count` largest weights, and their places among its own."""
        ordered = _Sets.joined(self.take(self.weight.argsort(descending=True, stable=True)))
        slot = torch.arange(len(self.target), device=self.target.device)
        slot -= torch.searchsorted(ordered.target, ordered.target)
        return ordered.take(slot < count), slot[slot < count]

    @staticmethod
    def joined(*parts: "_Sets") -> "_Sets":
        whole = _Sets(*(torch.cat([getattr(part, name) for part in parts]) for name in ("target", "column", "weight")))
        return whole.take(whole.target.argsort(stable=True))


def refit(
    moments: Moments,
    penalty: float | None,
    sources: Sources = "all",
    guess: Entries | None = None,
    on_doubt: Callable[[str], None] = progress.warn,
) -> Relations:
    """`sources` may leave out M ("delayed"), or all but each feature's own past ("own").

    A `guess` at the edges saves rounds. The optimum does not depend on it, and its weights are not read.
    A target whose optimum was not reached gets no edges, and `on_doubt` is told how many there are.
    """
    problem = _Problem(moments, penalty or default_penalty(moments.usage.tokens), sources)
    sets = problem.own_past() if sources == "own" else problem.optimise(guess)
    if not sets.weight.isfinite().all():
        raise TempsaeError("The refit gave weights that are not finite, so none were saved. Raise --refit-penalty.")
    unsolved = ~(problem.worst_slack <= UNSOLVED)
    unsolved[problem.unsettled] = True
    if count := int(unsolved.sum()):
        on_doubt(
            f"The refit did not converge for {count:,} of {moments.n:,} features, so the edges into them are left "
            "out. Some sources may be near copies. Raise --refit-penalty."
        )
    sets = sets.take((sets.weight != 0) & ~unsolved[sets.target])
    columns = (sets.column % moments.n, sets.target, sets.column // moments.n, sets.weight)
    edges = Entries(*(column.cpu().numpy() for column in columns))
    return Relations.centred(edges, moments.tau, moments.usage, moments.usage.order(), moments.lag_means.cpu().numpy())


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
        self.unsettled = self.live[:0]  # the targets that still wanted more columns when the rounds ran out

    def penalty(self, target: Tensor, source: Tensor, lag: Tensor | int) -> Tensor:
        """In the units of the Gram matrix, which is N times the covariance."""
        level = self.by_lag[lag] + COINCIDENCES * self.rarity[target] * self.rarity[source]
        return level.mul_(self.moments.usage.tokens * self.sd[target] * self.sd[source])

    def own_past(self) -> _Sets:
        target = self.live.repeat_interleave(self.moments.tau)
        column = self.lags[1:].repeat(len(self.live)) * self.n + target
        return self.solve(_Sets(target, column, torch.zeros_like(target, dtype=torch.float32)), self.live)[0]

    def optimise(self, guess: Entries | None) -> _Sets:
        sets = _Sets(self.live[:0], self.live[:0], self.sd[:0])
        usage, tau = self.moments.usage, self.moments.tau
        borders = usage.tokens * (1 - float(self.moments.pairs[-1] / self.moments.pairs[0]))
        if sketched := self.settled > 0.85 and borders * self.n * tau > ROUGH_WORK:
            sets = (
                self.sketch(sets, ROUGH_ROUNDS) if guess is None else self.sketch(self.guessed(guess), GUESSED_ROUNDS)
            )
        targets = self.live
        for number in range(ROUNDS + 1):
            new, targets = self.screen(sets, targets)
            progress.step("Refit: features settled", self.n - len(targets), self.n, f"round {number + 1}")
            if not len(targets) or number == ROUNDS:
                self.unsettled = targets
                break
            # The first rounds let in many redundant columns. Later sets only grow, so the rounds cannot cycle.
            sets = self.extended(sets, new, targets, self.settled / 3 if number < 3 and not sketched else -1)
        return sets

    def guessed(self, guess: Entries) -> _Sets:
        source, target, lag = (torch.from_numpy(part).to(self.sd.device) for part in guess[:3])
        sets = _Sets(target, lag * self.n + source, torch.zeros_like(target, dtype=torch.float32))
        sets = _Sets.joined(sets.take(self.allows(target, source, lag) & self.sd[target].isfinite()))
        return self.solve(sets, sets.target.unique(), rough=True)[0]

    def allows(self, target: Tensor, source: Tensor, lag: Tensor) -> Tensor:
        return (lag > 0) | ((self.order[source] < self.order[target]) & (self.sources == "all"))

    def sketch(self, sets: _Sets, rounds: int) -> _Sets:
        """Sets that are nearly the final ones, solved exactly.

        Most columns that a round lets in get no weight, and the common features among them are the costly ones to
        correct for the borders. So they are tried, and dropped, with Gram matrices that are not corrected.
        """
        targets = self.live
        for number in range(rounds):
            progress.step("Refit: finding candidates", number, rounds)
            new, targets = self.screen(sets, targets, rough=True)
            sets = self.extended(sets, new, targets, ROUGH_KEPT, rough=True)
        progress.step("Refit: finding candidates", rounds, rounds)
        return self.solve(_Sets(sets.target, sets.column, torch.zeros_like(sets.weight)), sets.target.unique())[0]

    def extended(self, sets: _Sets, new: _Sets, targets: Tensor, least: float, rough: bool = False) -> _Sets:
        """With these targets' sets solved again, keeping the columns whose |gradient| / penalty is above `least`."""
        busy = torch.isin(sets.target, targets)
        solved, slack = self.solve(_Sets.joined(sets.take(busy), new), targets, rough)
        return _Sets.joined(sets.take(~busy), solved.take(~(slack <= least)))  # a NaN stays, to be reported

    def screen(self, sets: _Sets, targets: Tensor, rough: bool = False) -> tuple[_Sets, Tensor]:
        """The columns to add, and the targets that are not yet settled."""
        sets, width = sets.take(torch.isin(sets.target, targets)), self.n * len(self.lags)
        members, found = sets.target * width + sets.column, [sets.take(sets.target < 0)]  # a weight here is a score

        def best() -> tuple[_Sets, Tensor]:
            every = _Sets.joined(*found)
            return every.take(~torch.isin(every.target * width + every.column, members)).largest(NEW_COLUMNS)

        for rows, block, size in self._gradients(sets, targets, rough) if len(targets) else ():
            found.append(self._near(size, targets[rows], block))
            if sum(len(part.target) for part in found) > _CANDIDATES:
                found = [best()[0]]
        chosen, slot = best()
        score = torch.zeros(len(targets), NEW_COLUMNS, device=targets.device)
        column, row = torch.zeros_like(score, dtype=torch.int64), torch.searchsorted(targets, chosen.target)
        score[row, slot], column[row, slot] = chosen.weight, chosen.column
        self.moments.ranks.agree(score, column)  # unlike devices round differently, and would choose other sets
        unsettled = score[:, 0] > self.settled
        row, slot = (score * unsettled[:, None]).nonzero(as_tuple=True)
        new = _Sets(targets[row], column[row, slot], torch.zeros_like(row, dtype=torch.float32))
        return new, targets[unsettled]

    def _near(self, size: Tensor, targets: Tensor, block: slice) -> _Sets:
        """The columns of a tile whose gradient comes near to their penalty, with that ratio for a weight."""
        floor = NEAR * self.settled * self.moments.usage.tokens * self.sd[targets, None] * self.by_lag  # a lower bound
        row, lag = (size.amax(2) > floor).nonzero(as_tuple=True)
        size = size[row, lag]
        which, source = (size > floor[row, lag, None]).nonzero(as_tuple=True)
        size, target, source, lag = size[which, source], targets[row[which]], source + block.start, lag[which]
        score = size * self.sd[source] / self.penalty(target, source, lag)
        return _Sets(target, lag * self.n + source, score).take(
            self.allows(target, source, lag) & (score > NEAR * self.settled)
        )

    def _gradients(self, sets: _Sets, targets: Tensor, rough: bool) -> Iterator[tuple[slice, slice, Tensor]]:
        """Every column's |product| with every target's residual, over its sd, in tiles [targets, lag, sources]."""
        moments = self.moments
        terms = _Sets.joined(_Sets(targets, targets, -torch.ones_like(self.sd[targets])), sets.take(sets.weight != 0))
        source, row, lag = terms.column % self.n, torch.searchsorted(targets, terms.target), terms.column // self.n
        residuals = Entries(*(part.cpu().numpy() for part in (source, row, lag, terms.weight)))
        if not rough and moments.prefers_direct(residuals):
            for rows, gradients in moments.gradients(residuals):
                yield rows, slice(0, self.n), gradients.abs_().div_(self.sd)
            return
        features, feature = source.unique(return_inverse=True)
        starts = torch.searchsorted(row, torch.arange(len(targets) + 1, device=row.device))
        listed = screening.Terms(starts, feature, lag, terms.weight)
        scale = torch.ones_like(moments.scale) if rough else moments.scale
        scratch = Scratch()
        for block, slab in moments.slabs(features):
            yield slice(None), block, screening.sizes(slab, listed, scale, 1 / self.sd[block], scratch)

    def solve(self, sets: _Sets, targets: Tensor, rough: bool = False) -> tuple[_Sets, Tensor]:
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
        for group, (entry, real), gram in zip(groups, places, self.moments.grams(groups, rough), strict=True):
            penalty = self.penalty(group.source[:, :1], group.source, group.lag)
            varies = gram.diagonal(dim1=1, dim2=2) > 1e-5 * self.moments.usage.tokens * self.sd[group.source] ** 2
            penalty[~(real & varies)] = torch.inf
            u = weight[entry] * real
            u[:, 0] = -1
            lasso.descend(gram, penalty, u)
            weight[entry[real]] = u[real]
            slack[entry[real]] = (lasso.correlations(gram, u).abs() / penalty)[real]
        self.moments.ranks.agree(weight, slack)
        if not rough:
            self.worst_slack.scatter_reduce_(0, sets.target, slack, "amax", include_self=False)
        return _Sets(sets.target, sets.column, weight), slack
