"""Sums of figures over each group of pairs, and the intervals that follow from them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from tempsae.attribution.task import PairRow

Interval = tuple[float, float, float]  # an estimate, and then its bounds


class Tally:
    def __init__(self, rows: Sequence[PairRow]) -> None:
        self._groups = np.unique([row.group for row in rows])
        self.sums: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(len(self._groups)))
        one_each = list({row.pair: row for row in rows}.values())
        self.add("pairs", one_each, np.ones(len(one_each)))

    def add(self, name: Hashable, rows: Sequence[PairRow], values: ArrayLike) -> None:
        np.add.at(self.sums[name], np.searchsorted(self._groups, [row.group for row in rows]), np.asarray(values))

    def share(self, name: Hashable, of: Hashable = "gap", error_rate: float = 0.05) -> Interval:
        """The ratio of two sums, with a t interval by the delta method."""
        part, whole, count = self.sums[name], self.sums[of], len(self._groups)
        ratio = part.sum() / whole.sum()
        error = (part - ratio * whole).std(ddof=1) / count**0.5 / abs(whole.mean())
        margin = -stdtrit(count - 1, error_rate / 2) * error
        return float(ratio), float(ratio - margin), float(ratio + margin)
