"""Reaching inside a model's attention: its keys, its values, its weights, and each head's output.

Keys and values are taken where PyTorch's attention function receives them, so latent and shared keys are already
expanded. A family that spells attention out hands them to its cache instead. Neither is taken on trust: a block has
heads only if scaling one head's values scales just that head's output.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint
from tempsae.lm.tracing import Tracer, reproduces

Via = Literal["key", "value"]
# In both, the first axis is the pass's rows laid end to end, and the tensors are where the network is.
OnStates = Callable[[int, Via, Tensor], Tensor]  # a block's [tokens, heads or fewer, width] keys or values
OnOutputs = Callable[[int, Tensor], Tensor]  # its [tokens, heads x width] outputs

_FACTORS = (2.0, 0.5, 4.0, 0.25)  # which no precision rounds


class AttentionTap:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._queries: dict[int, int] = {}  # the heads that PyTorch's function was seen to have, by block
        self._checked: dict[int, int] = {}

    @property
    def _tracer(self) -> Tracer:
        return self._model.tracer()

    def heads(self, layers: Iterable[int]) -> dict[int, int]:
        """The number of heads in each of these blocks whose attention can be split into heads."""
        layers = list(layers)
        self._model.tracer(whole=max(layers, default=0) > self._model.site.layer)
        if new := [layer for layer in layers if layer not in self._checked]:
            self._checked |= dict.fromkeys(new, 0) | self._check(new)
        return {layer: self._checked[layer] for layer in layers if self._checked[layer]}

    def why_not(self, layers: Iterable[int]) -> str | None:
        """If some of these blocks have no heads, a sentence that says so."""
        layers = list(layers)
        if not (others := sorted(set(layers) - self.heads(layers).keys())):
            return None
        return (
            f"No heads are given for block{'s' * (len(others) > 1)} {', '.join(map(str, others))} of this "
            f"{self._tracer.family} model: what mixes its tokens there, such as linear attention or a recurrent state, "
            "does not split into heads that read by key and by value."
        )

    @contextmanager
    def editing(self, layers: Iterable[int], on_states: OnStates, on_outputs: OnOutputs) -> Iterator[dict[str, Any]]:
        """For one pass, which must be given the inputs that this yields."""
        layers = list(layers)

        def states(layer: int, via: Via, given: Tensor) -> Tensor:
            if layer not in layers:
                return given
            by_token = given.transpose(1, 2)
            return on_states(layer, via, by_token.flatten(0, 1)).view(by_token.shape).transpose(1, 2)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
            self._queries[layer] = query.shape[1]
            key, value = states(layer, "key", key), states(layer, "value", value)
            return scaled_dot_product_attention(query, key, value, *more, **options)

        def outputs(layer: int, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return on_outputs(layer, inputs[0].flatten(0, -2)).view_as(inputs[0]), *inputs[1:]

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self._module(layer, "z").register_forward_pre_hook(partial(outputs, layer)))
            if self._is_fused:
                hooks.enter_context(self._replacing(layers, attend))
            yield {} if self._is_fused else {"past_key_values": _cache(self._tracer.network, states)}

    @contextmanager
    def weights(self, layers: list[int], found: dict[int, Tensor]) -> Iterator[None]:
        """A pass within it puts each block's [rows, heads, T, T] attention in `found`."""

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
            each_token = torch.eye(key.shape[2]).to(value).expand(*value.shape[:2], -1, -1)
            found[layer] = scaled_dot_product_attention(query, key, each_token, *more, **options)
            return scaled_dot_product_attention(query, key, value, *more, **options)

        def returned(layer: int, _: Any, __: Any, output: tuple[Tensor, ...]) -> None:
            found[layer] = output[1]

        with ExitStack() as hooks:
            if self._is_fused:
                hooks.enter_context(self._replacing(layers, attend))
            for layer in () if self._is_fused else layers:
                module = self._module(layer, "raw-attention")
                hooks.enter_context(module.register_forward_hook(partial(returned, layer)))
            yield

    @cached_property
    def _is_fused(self) -> bool:
        return self._tracer.network.config.get_text_config()._attn_implementation == "sdpa"

    def _module(self, layer: int, hook: str) -> nn.Module:
        return self._tracer.network.get_submodule(self._tracer.layout.locate(layer, hook).module)

    @contextmanager
    def _replacing(self, layers: list[int], attend: Callable[..., Tensor]) -> Iterator[None]:
        """In these blocks, `attend(layer, ...)` stands in for PyTorch's attention function."""
        mode = _Replacing(attend)
        with ExitStack() as hooks:
            for layer in layers:
                block = self._module(layer, "output")
                hooks.enter_context(block.register_forward_pre_hook(partial(mode.enter_block, layer)))
                hooks.enter_context(block.register_forward_hook(partial(mode.enter_block, None)))
            with mode:
                yield

    def _check(self, layers: list[int]) -> dict[int, int]:
        """Two passes. The second scales the values, and gives each block its first output back."""
        tracer = self._tracer
        layers = [layer for layer in layers if "z" in tracer.layout.places(layer)]
        tokens = torch.arange(24).view(2, 12) % min(tracer.vocabulary, 9)
        plain: dict[int, Tensor] = {}
        scaled: dict[int, Tensor] = {}
        factors: dict[int, Tensor] = {}

        def scale(layer: int, via: Via, states: Tensor) -> Tensor:
            if via == "key":
                return states
            factors[layer] = torch.tensor(_FACTORS).repeat(states.shape[1])[: states.shape[1]].to(states)
            return states * factors[layer][:, None]

        def note(layer: int, z: Tensor) -> Tensor:
            scaled[layer] = z
            return plain.setdefault(layer, z)

        def both_passes() -> Tensor:
            for on_states in (lambda layer, via, states: states, scale):
                with self.editing(layers, on_states, note) as inputs:
                    tracer.run(tokens, [HookPoint(layers[-1])], inputs=inputs)
            return torch.zeros(1)

        if not (layers and reproduces(torch.zeros(1), both_passes)):
            return {}
        usual = getattr(tracer.network.config.get_text_config(), "num_attention_heads", 0)
        counts = {layer: self._queries.get(layer, usual) for layer in factors}
        return {
            layer: count
            for layer, count in counts.items()
            if reproduces(scaled[layer].float(), partial(_by_heads, plain[layer], factors[layer], count), 0.02)
        }


def _by_heads(z: Tensor, factors: Tensor, heads: int) -> Tensor:
    """What scaling the values should give. Neighbouring heads may share theirs."""
    each = factors.repeat_interleave(heads // len(factors))
    return (z.float().unflatten(1, (heads, -1)) * each[:, None]).flatten(1)


class _Replacing(TorchFunctionMode):
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self._attend = attend
        self._layer: int | None = None

    def enter_block(self, layer: int | None, *_: Any) -> None:
        self._layer = layer

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is scaled_dot_product_attention and self._layer is not None:
            return self._attend(self._layer, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _cache(network: Any, states: Callable[[int, Via, Tensor], Tensor]) -> Any:
    """One that keeps nothing, and hands back edited keys and values."""
    from transformers import DynamicCache

    def update(keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return states(layer, "key", keys), states(layer, "value", values)

    cache: Any = DynamicCache(config=network.config)
    cache.update = update
    return cache
