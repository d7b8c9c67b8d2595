"""How well a choice of M explains the lag matrices K_l of the independent components.

Every acyclic M fits the data equally well, with B_l = K_l (I - M), so the evidence for an M is how sparse
it leaves B. Column j of B depends only on column j of M, the edges out of feature j:

    b = K[:, j] - sum_{i in targets(j)} M[i, j] K[:, i]        K: the K_l stacked, [tau n, n]

An entry of b is either zero, and so within its standard error of zero, or drawn from a wide slab. A
column's cost is minus the log of that mixture, plus a price for each edge, in nats. Entries are judged in
standard errors, so an M gains nothing by decorrelating the features' past: only exact zeros count.
"""

import math
from dataclasses import dataclass

import numpy as np

MOST_TARGETS = 24
_DENSITY = 0.1  # the prior chance that an entry of B is not zero
_EDGE_SPREAD = 0.6  # the prior standard deviation of an edge, between features of equal noise
_DEGREES = 0.4 ** np.arange(MOST_TARGETS + 1)  # the prior odds of each number of edges out of a feature
ENOUGH = 16  # features or edges, to learn a prior from
PRIOR_FEATURES = 4  # how many features the prior on numbers of edges is worth, against those seen
_UNUSUAL = 0.1  # the prior chance that an edge's weight is unlike the others'
_BLUR = 0.05  # how alike two weights must be
_TRIES = 3
_ANNEALING = 8
_POLISHING = 4


@dataclass(frozen=True)
class Column:
    """The edges out of one feature."""

    targets: tuple[int, ...]
    weights: np.ndarray
    cost: float


class Evidence:
    def __init__(self, lagged: np.ndarray, error: np.ndarray) -> None:
        """`lagged` is K and `error` the sampling covariance of a row of each K_l, both [tau, n, n]."""
        self.tau, self.n, _ = lagged.shape
        self.columns = np.ascontiguousarray(lagged.transpose(2, 0, 1))  # [source, lag, target]
        self.error = error
        self.noise = np.sqrt(np.einsum("lii->il", error))  # [source, lag]
        sizes = np.abs(self.columns)
        clear = sizes[sizes > 4 * self.noise[:, :, None]]
        self.slab = float(np.sqrt(np.mean(clear**2))) if len(clear) else float(4 * self.noise.mean())
        # A column that is only noise cannot cancel anything, so edges into its feature leave no trace.
        self.silent = ~(sizes > 4 * self.noise[:, :, None]).any((1, 2))
        self.patterns = _pattern(self.columns / self.noise[:, :, None]).reshape(self.n, -1)
        self.patterns /= np.linalg.norm(self.patterns, axis=1, keepdims=True)
        self.degrees = _DEGREES
        self.usual_weights = np.zeros(0)
        self.toll = 0.0  # an extra price for each edge

    def learn(self, columns: list[Column]) -> None:
        """Expect as many edges, and of such weights, as these columns have. That settles many near-ties."""
        counts = np.bincount([len(column.targets) for column in columns], minlength=MOST_TARGETS + 1)
        self.degrees = counts + PRIOR_FEATURES * _DEGREES / _DEGREES.sum()
        weights = np.abs(np.concatenate([column.weights for column in columns]))
        if len(weights) >= ENOUGH:
            self.usual_weights = np.quantile(weights, (np.arange(32) + 0.5) / 32)

    def entries(self, source: int, column: Column) -> tuple[np.ndarray, np.ndarray]:
        """The source's column of B, [tau, n], and its standard errors, [tau, 1]."""
        block, error = self._gather(source, np.array([column.targets], dtype=int))
        b, spread = _apply(block, error, column.weights[None])
        return b[0], spread[0]

    def fit(self, source: int, choices: list[tuple[int, ...]], start: Column | None = None) -> list[Column]:
        """The best weights and the cost for each set of targets. All the sets are of one size."""
        targets = np.array(choices, dtype=int)
        count, size = targets.shape
        weights = np.zeros((count, size))
        if start is not None:
            known = dict(zip(start.targets, start.weights, strict=True))
            warm = np.array([[known.get(target, 0.0) for target in choice] for choice in choices])
            weights, targets = np.concatenate([weights, warm]), np.concatenate([targets, targets])
        block, error = self._gather(source, targets)
        if size:
            weights[:count] = _anneal(block[:count], error[:count])
        if start is not None and size and choices[0][-1] not in start.targets:
            weights[count:] = self._cancelling(block[count:], error[count:], weights[count:])
        for _ in range(_POLISHING if size else 0):
            b, spread = _apply(block, error, weights)
            trust = self._mixture(b, spread)[0] / spread**2
            weights, curvature = _weighted_fit(block, trust)
        b, spread = _apply(block, error, weights)
        costs = self._mixture(b, spread)[1].sum((1, 2))
        if size:
            costs += self._price(weights, curvature)
        best = costs.reshape(-1, count).argmin(0) * count + np.arange(count)
        return [Column(choice, weights[i], float(costs[i])) for choice, i in zip(choices, best, strict=True)]

    def coupling(self, pair: dict[int, Column]) -> float:
        """What two features' columns cost together, less what they cost apart.

        Their errors are correlated. Judged apart, a weak entry can be hidden by blending the two columns.
        """
        (b1, s1), (b2, s2) = (self.entries(*item) for item in pair.items())
        i1, i2 = ([source, *column.targets] for source, column in pair.items())
        c1, c2 = (np.append(1, -column.weights) for column in pair.values())
        rho = (self.error[:, np.array(i1)[:, None], i2] @ c2 @ c1)[:, None] / s1 / s2
        apart = np.sqrt(np.maximum(1 - rho**2, 1e-6))
        (spike1, slab1), (spike2, slab2) = self._densities(b1, s1), self._densities(b2, s2)
        both_zero = spike1 * self._densities(b2 - rho * s2 / s1 * b1, s2 * apart)[0]
        together = both_zero + apart * (spike1 * slab2 + slab1 * spike2 + slab1 * slab2)
        return float(np.log((spike1 + slab1) * (spike2 + slab2) / together).sum())

    def promise(self, source: int, column: Column) -> np.ndarray:
        """For each feature, a quick measure of how much an edge to it might thin the source's column."""
        b, spread = self.entries(source, column)
        return np.abs(self.patterns @ _pattern(b / spread).ravel())

    def _cancelling(self, block: np.ndarray, error: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Set the last weight, so far zero, to cancel one of its target's largest entries: the best of a few.

        In a column with few entries, regression is easily led to a wrong exact fit.
        """
        choices = np.arange(len(block))
        b, last = (
            _apply(block, error, weights)[0].reshape(len(block), -1),
            block[:, -1].reshape(len(block), -1),
        )
        tried = []
        for rows in np.argsort(-np.abs(last), axis=1).T[:_TRIES]:
            tried.append(weights.copy())
            tried[-1][:, -1] = (b[choices, rows] / last[choices, rows]).clip(-3, 3)
        costs = [self._mixture(*_apply(block, error, each))[1].sum((1, 2)) for each in tried]
        return np.array(tried)[np.argmin(costs, axis=0), choices]

    def _price(self, weights: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """The cost of naming each choice's targets, and stating its weights as precisely as is known."""
        size = weights.shape[1]
        density = np.exp(-0.5 * (weights / _EDGE_SPREAD) ** 2) / _EDGE_SPREAD + 1e-100
        if len(self.usual_weights):
            blur = np.sqrt(_BLUR**2 + np.einsum("cii->ci", np.linalg.inv(curvature)))[:, :, None]
            gaps = (np.abs(weights)[:, :, None] - self.usual_weights) / blur
            usual = (np.exp(-0.5 * gaps**2) / blur).mean(2) / 2  # half for each sign
            density = _UNUSUAL * density + (1 - _UNUSUAL) * usual
        naming = math.log(math.comb(self.n - 1, size) * self.degrees[0] / self.degrees[size])
        return naming + size * self.toll + 0.5 * np.linalg.slogdet(curvature)[1] - np.log(density).sum(1)

    def _gather(self, source: int, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """K's columns [choice, 1 + size, tau, n] and their errors [choice, tau, 1 + size, 1 + size]."""
        index = np.concatenate([np.full((len(targets), 1), source), targets], axis=1)
        return self.columns[index], self.error[:, index[:, :, None], index[:, None, :]].swapaxes(0, 1)

    def _mixture(self, b: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's chance of being a true zero, and its cost."""
        spike, slab = self._densities(b, spread)
        return spike / (spike + slab), -np.log(spike + slab)

    def _densities(self, b: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each entry, in standard errors, jointly with its being zero and with its not being zero."""
        spike = (1 - _DENSITY) / math.sqrt(2 * math.pi) * np.exp(-0.5 * np.minimum((b / spread) ** 2, 200))
        width = np.maximum(self.slab, 3 * spread)
        return spike, _DENSITY * spread * width / math.pi / (width**2 + b**2)


def _pattern(t: np.ndarray) -> np.ndarray:
    """From standard errors to about 0 for an entry that may be zero, and about its sign for a clear one."""
    return t * np.abs(t) / (t**2 + 9)


def _apply(block: np.ndarray, error: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    combination = np.concatenate([np.ones((len(weights), 1)), -weights], axis=1)
    b = combination[:, None] @ block.reshape(*block.shape[:2], -1)
    variance = np.einsum("ci,clij,cj->cl", combination, error, combination)
    return b.reshape(len(block), *block.shape[2:]), np.sqrt(variance)[:, :, None]


def _weighted_fit(block: np.ndarray, trust: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress the source's column on its targets', under the edges' prior. Also returns the curvature."""
    flat = block.reshape(*block.shape[:2], -1)
    gram = (flat[:, 1:] * trust.reshape(len(trust), 1, -1)) @ flat.swapaxes(1, 2)
    curvature = gram[:, :, 1:] + np.eye(gram.shape[1]) / _EDGE_SPREAD**2
    return np.linalg.solve(curvature, gram[:, :, :1])[:, :, 0], curvature


def _anneal(block: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Robust regression whose tolerance shrinks from the size of the entries to their standard error."""
    weights = np.zeros((len(block), block.shape[1] - 1))
    for share in np.linspace(0, 1, _ANNEALING):
        b, spread = _apply(block, error, weights)
        typical = np.maximum(spread, np.abs(b).mean(2, keepdims=True))
        tolerance = typical ** (1 - share) * spread**share
        weights, _ = _weighted_fit(block, (tolerance / spread) ** 2 / (b**2 + tolerance**2))
    return weights
