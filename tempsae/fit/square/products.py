"""The large matrix products that the square solver spends its time in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# Multiplications from which a product repays sharing among numpy's threads.
_LARGE = 2**28


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Leave the cores to the large products.

    Torch's threads spin between operations. They would compete with numpy's, and on a busy machine they
    make the many small operations here several times slower than one thread does.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
