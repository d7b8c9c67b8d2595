"""How often and how strongly each feature fires."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from tempsae.base.ranks import ALONE, Ranks
from tempsae.sequences.codes import Codes


@dataclass(frozen=True)
class Usage:
    """How each feature behaves over the used tokens of some codes."""

    tokens: int
    count: np.ndarray  # tokens at which it is not zero
    mean: np.ndarray
    sd: np.ndarray
    effective_count: np.ndarray  # (sum z^2)^2 / sum z^4, which faint firings do not raise

    @classmethod
    def counted(cls, chunks: Iterable[Codes], n: int, ranks: Ranks = ALONE, device: torch.device | None = None) -> Self:
        sums = np.zeros((5, n))
        for codes in chunks:
            value = codes.z.data.astype(np.float64)
            square = value * value
            for row, weights in enumerate((None, value, square, square * square)):
                sums[row] += np.bincount(codes.z.indices, weights, n)
            sums[4] += codes.mask.sum()
        count, first, second, fourth, tokens = ranks.sum(torch.from_numpy(sums).to(device)).cpu().numpy()
        mean, square = first / max(tokens[0], 1), second / max(tokens[0], 1)
        variance = np.where(square - mean**2 > 1e-10 * square, square - mean**2, 0)
        return cls(int(tokens[0]), count.astype(np.int64), mean, np.sqrt(variance), second**2 / (fourth + 1e-300))

    def order(self) -> np.ndarray:
        """Each feature's place in M's order. An edge runs from an earlier place to a later one.

        Rarer features come first, which reads as "implies". Nothing here depends on a feature's id or scale.
        """
        return np.argsort(np.lexsort((self.effective_count, self.count)))
