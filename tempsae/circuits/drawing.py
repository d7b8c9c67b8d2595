"""Drawing a few of many things, each with a chance that follows its size.

A sum over all of them is then estimated, with no bias, by the sum over those drawn of each one over its chance.
"""

import numpy as np


def inclusion_chances(sizes: np.ndarray, count: int) -> np.ndarray:
    """In proportion to the sizes, but at most 1, and adding up to `count` if there are so many."""
    is_sure = np.zeros(len(sizes), bool)
    while (rest := sizes[~is_sure].sum(dtype=np.float64)) > 0:
        chances = np.where(is_sure, 1.0, sizes * ((count - is_sure.sum()) / rest))
        if chances.max() <= 1:
            return chances
        is_sure = chances >= 1
    return is_sure.astype(float)


def evenly(chances: np.ndarray, start: float) -> np.ndarray:
    """Systematic sampling: with the chances laid end to end, those that hold `start` plus a whole number."""
    return np.flatnonzero(np.diff(np.floor(np.r_[0, np.cumsum(chances)] + start)) > 0)
