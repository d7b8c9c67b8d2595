"""The large matrix products that the square solver spends its time in."""

import torch
from torch import Tensor

# Multiplications from which a product repays waking numpy's threads while torch's are still spinning.
_LARGE = 2**31


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without gradients.

    A large product on a CPU goes to numpy, which is faster than torch on AMD processors and does half the
    work for `x.T @ x`.
    """
    if left.device.type != "cpu" or left.numel() * right.shape[1] < _LARGE:
        return left @ right
    return torch.from_numpy(left.numpy() @ right.numpy())


def chunk_rows(width: int) -> int:
    """How many rows to handle at once: few enough to stay in cache, or enough for a large product."""
    return max(2**19 // width, min(16 * width, 2**23 // width), 1024)
