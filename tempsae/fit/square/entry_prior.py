"""What the entries of a lag matrix are like, learned from their noisy estimates.

An entry is exactly zero, or drawn from one of a few centred Gaussians whose widths run from a standard error to
the largest entry. Only the shares of these kinds are learned. An estimate adds its own Gaussian error.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

_DENSITY = 0.1  # the share of entries that are not zero, before any is seen
_WORTH = 100  # how many entries that belief is worth, against those seen
_RATIO = 3.0  # of each width to the one before, at most
_ROUNDS = 200
_SAMPLE = 2**16


@dataclass(frozen=True)
class EntryPrior:
    variances: np.ndarray  # [kinds], of which the first is 0
    shares: np.ndarray  # [kinds]

    @classmethod
    def learned(cls, estimates: np.ndarray, error: np.ndarray) -> Self:
        """`error` is each estimate's sampling variance, here and below."""
        narrowest = 2 * math.sqrt(np.median(error))
        widest = max(float(np.abs(estimates).max()), _RATIO * narrowest)
        count = 1 + math.ceil(math.log(widest / narrowest, _RATIO))
        widths = np.geomspace(narrowest, widest, count)
        variances = np.append(0, widths**2)
        # Until faint entries are seen, they are no likelier than others, so a small system needs exact zeros.
        expected = np.append(1 - _DENSITY, _DENSITY * widths / widths.sum())
        chosen = np.random.default_rng(0).permutation(estimates.size)[:_SAMPLE]
        sample = (array.ravel()[chosen] for array in np.broadcast_arrays(estimates, error))
        densities, shares = cls(variances, np.ones(count + 1))._densities(*sample)[0], expected
        for _ in range(_ROUNDS):
            seen = shares * (densities @ (1 / (shares @ densities)))
            shares = (seen + _WORTH * expected) / (len(chosen) + _WORTH)
        return cls(variances, shares)

    def cost(self, estimates: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Minus the log of each estimate's density."""
        return -np.log(self._densities(estimates, error)[0].sum(0))

    def trust(self, estimates: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Each estimate's weight in a least squares step that lowers the cost."""
        densities, precisions = self._densities(estimates, error)
        return (densities * precisions).sum(0) / densities.sum(0)

    def denoised(self, estimates: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's posterior mean and variance."""
        chances, precisions = self._densities(estimates, error)
        chances /= chances.sum(0)
        kept = 1 - error * precisions
        mean = (chances * kept).sum(0)
        doubt = (chances * (kept - mean) ** 2).sum(0)
        return mean * estimates, mean * error + doubt * estimates**2

    def _densities(self, estimates: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each estimate jointly with each kind, and its precision under that kind. The kinds come first."""
        shape = (-1,) + (1,) * estimates.ndim
        precisions = 1 / (self.variances.reshape(shape) + error)
        heights = np.sqrt(precisions) * (self.shares.reshape(shape) / math.sqrt(2 * math.pi))
        return heights * np.exp(np.maximum(precisions * (-0.5 * estimates**2), -100)), precisions
