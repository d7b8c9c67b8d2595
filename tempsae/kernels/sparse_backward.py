"""Backward passes that spend nothing on tokens whose gradient is zero.

The gradient of one token's activation is zero at every later token, and in the last block at every other token too,
apart from keys and values. Within `SparseBackward`, a network's dense products and its attention pass over those
tokens. The gradients are the same, so it suits any network: its plain twin is autograd itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tempsae.kernels import matmul

_ATTENTION_CELLS = 1 << 24  # of attention weights that a block may keep for its backward passes


class SparseBackward(TorchFunctionMode):
    """Run a forward pass within it. The network's weights get no gradient."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement = _REPLACEMENTS.get(function)
        on_cpu = replacement and args and args[0].is_cpu  # a GPU would have to wait to learn which tokens are live
        found = replacement(*args, **(kwargs or {})) if replacement and on_cpu else None
        return function(*args, **(kwargs or {})) if found is None else found


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Its output remembers where it came from, so that a whole MLP can be one step of the backward pass."""
    if weight.dim() != 2:
        return None
    x, up, slope = _origin(input)
    if slope is None:
        x, up = input, None
    output = _Dense.apply(x, input.detach(), weight, bias, up, slope)
    if slope is None:
        output.origin = (output._version, input, weight, None)
    return output


def _origin(hidden: Tensor) -> tuple[Any, Any, Any]:
    """The input and the weight of the layer that made it, and the slope of any activation since then."""
    version, *origin = getattr(hidden, "origin", (None,))
    return tuple(origin) if version == hidden._version else (None, None, None)  # it may have been changed in place


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    rows, heads, length, width = query.shape
    if not (is_causal and query.requires_grad) or rows * heads * length**2 > _ATTENTION_CELLS:
        return None
    if (group := heads // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return _CausalAttention.apply(query, key, value, scale or width**-0.5)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor | None:
    x, up, slope = _origin(input)
    if x is None or slope is not None or not input.requires_grad:
        return None
    output: Any = functional.gelu(input, approximate=approximate)
    slope = torch.ops.aten.gelu_backward(torch.ones_like(input), input.detach(), approximate=approximate)
    output.origin = (output._version, x, up, slope)
    return output


_REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
    functional.gelu: _gelu,
}


def _is_live(gradient: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    return (gradient.amax(axes) != 0) | (gradient.amin(axes) != 0)


class _Dense(torch.autograd.Function):
    """A linear layer of `hidden`, which is `x` itself, or with `up` and `slope`, the activation of a layer of `x`."""

    @staticmethod
    def forward(context: Any, x: Tensor, hidden: Tensor, weight: Tensor, bias: Any, up: Any, slope: Any) -> Tensor:
        context.kept = weight, up, slope
        return matmul.linear(hidden, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, up, slope = context.kept
        rows = gradient.reshape(-1, gradient.shape[-1])
        live = _is_live(rows, 1).nonzero()[:, 0]
        found = matmul.product(rows.index_select(0, live), weight)
        if up is not None:
            found = matmul.product(found.mul_(slope.flatten(0, -2).index_select(0, live)), up)
        whole = rows.new_zeros(len(rows), found.shape[1]).index_copy_(0, live, found)
        return whole.view(*gradient.shape[:-1], -1), *[None] * 5


class _CausalAttention(torch.autograd.Function):
    """Over [rows, heads, T, width]. It keeps its weights, where the fused kernel computes them again in each pass."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        future = query.new_full((query.shape[2], key.shape[2]), -torch.inf).triu(1)
        weights = (query @ key.mT).mul_(scale).add_(future).softmax(-1)
        context.kept = query.detach() * scale, key.detach() * scale, value.detach(), weights
        return weights @ value

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, weights = context.kept
        of_query, of_key, of_value = (torch.zeros_like(one) for one in (query, key, value))
        for row, is_live in enumerate(_is_live(gradient, 3).any(1).numpy()):
            if not len(live := is_live.nonzero()[0]):
                continue
            asking, seen = (row, slice(None), slice(live[0], live[-1] + 1)), (row, slice(None), slice(live[-1] + 1))
            used = weights[asking][..., : live[-1] + 1]
            of_scores = (gradient[asking] @ value[seen].mT).mul_(used)
            of_scores.addcmul_(used, of_scores.sum(-1, keepdim=True), value=-1)
            of_query[asking] = of_scores @ key[seen]
            of_key[seen] = of_scores.mT @ query[asking]
            of_value[seen] = used.mT @ gradient[asking]
        return of_query, of_key, of_value, None
