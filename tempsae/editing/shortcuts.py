"""Sparing a pass the work of its token-wise layers, where that work is repeated or is never read.

- In the first block, the same token often gives a layer the same input wherever it stands. That is computed once.
- In the last block that is run, attention needs every token's keys and values, but its projection and the MLP
  matter only at the tokens that are read.

Both only choose rows, so their plain twin is the pass without them. `Branches` compares the two for each model.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tempsae.lm.tracing import Tracer

# From a layer's [tokens, d] input: the rows to compute, and for each token the place among those of its output.
_Choice = Callable[[Tensor], tuple[Tensor, Tensor]]


@contextmanager
def shortcuts(tracer: Tracer, tokens: Tensor, last: int, wanted: Tensor | None) -> Iterator[None]:
    """For one pass over [rows, T] ids on a CPU. After block `last`, only the `wanted` places in the pass are right."""
    with ExitStack() as hooks:
        if wanted is not None:
            for module in _modules(tracer, last, "z", "mlp-input"):
                hooks.enter_context(_on_rows(module, partial(_only, wanted.unique())))
        if last > 0:
            ids = tokens.flatten()
            places = torch.arange(len(ids))
            first = torch.zeros(int(ids.max()) + 1, dtype=torch.int64)
            first = first.scatter_reduce(0, ids, places, "amin", include_self=False)[ids]
            for module in _first_layers(tracer):
                hooks.enter_context(_on_rows(module, partial(_distinct, first)))
        yield


def _modules(tracer: Tracer, layer: int, *hooks: str) -> list[nn.Module]:
    found = [hook for hook in hooks if hook in tracer.layout.places(layer)]
    return [tracer.network.get_submodule(tracer.layout.locate(layer, hook).module) for hook in found]


def _first_layers(tracer: Tracer) -> list[nn.Module]:
    """The first block's MLP, and the layers that make its queries, keys and values."""
    mlp, projection = _modules(tracer, 0, "mlp-input"), _modules(tracer, 0, "z")
    others = {*projection, *(part for module in mlp for part in module.modules())}
    block = tracer.network.get_submodule(f"{tracer.layout.blocks}.0")
    return mlp + [module for module in block.modules() if isinstance(module, nn.Linear) and module not in others]


def _only(rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    origin = torch.zeros(len(x), dtype=torch.int64)
    origin[rows] = torch.arange(len(rows))
    return rows, origin


def _distinct(first: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """`first` is the first place of each token's id. Its input there may differ, by its position or by an edit."""
    return first.where((x == x[first]).all(1), torch.arange(len(x))).unique(return_inverse=True)


@contextmanager
def _on_rows(module: nn.Module, choose: _Choice) -> Iterator[None]:
    origins: list[Tensor] = []

    def before(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        (x,) = inputs
        rows, origin = choose(x.flatten(0, 1))
        origins.append(origin.view(x.shape[:2]))
        return x.flatten(0, 1)[rows][None]

    def after(_: Any, __: Any, output: Tensor) -> Tensor:
        return output[0][origins.pop()]

    with module.register_forward_pre_hook(before), module.register_forward_hook(after):
        yield
