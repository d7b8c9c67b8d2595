"""Where the text model's blocks lie in a network, and which of a block's modules holds each hook.

This goes by names and structure. `checks` then confirms it by what the network computes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from tempsae.base.errors import InputError

_ATTENTION = ("self_attn", "attention", "attn", "self_attention", "linear_attn")
_PROJECTION = ("o_proj", "dense", "c_proj", "out_proj", "attention.out_proj")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "ffn")


class ModuleSide(NamedTuple):
    module: str  # a dotted name within the block, or "" for the block itself
    side: str  # "input" or "output"


class Layout:
    def __init__(self, network: Any, name: str) -> None:
        self._network, self._name = network, name
        config = network.config.get_text_config()
        self.depth: int = config.num_hidden_layers
        # The innermost model with the text's configuration, and so never an image or audio encoder.
        inner = [path for path, model in _models(network) if type(model.config) is type(config)]
        stacks = [
            (sum(weight.numel() for weight in module.parameters()), path)
            for path, module in network.named_modules()
            if isinstance(module, nn.ModuleList)
            and len(module) == self.depth
            and any(within(path, one) for one in inner)
        ]
        if not stacks:
            raise InputError(
                f"Cannot find the {self.depth} blocks of {name} ({config.model_type}). "
                "Store its activations with --from-array."
            )
        self.blocks: str = max(stacks)[1]
        self.text: str = max((path for path in inner if within(self.blocks, path)), key=len)

    def towers(self) -> list[str]:
        """The models for images or sound."""
        return [
            path for path, _ in _models(self._network) if not within(path, self.text) and not within(self.text, path)
        ]

    def places(self, layer: int) -> dict[str, list[ModuleSide]]:
        """For each hook that the block has, the places that hold its value. It is read at the first."""
        names = dict(self._network.get_submodule(f"{self.blocks}.{layer}").named_modules())

        def first(*choices: str) -> str | None:
            return next((name for name in choices if name in names), None)

        attention, mlp = first(*_ATTENTION), first(*_MLP)
        projection = first(*(f"{attention}.{name}" for name in _PROJECTION))
        if after_mlp := first("post_feedforward_layernorm"):  # these normalise a sublayer's output before adding it
            after_attention, before_mlp = first("post_attention_layernorm"), first("pre_feedforward_layernorm")
        else:
            after_attention, before_mlp = None, first("post_attention_layernorm", "ln_2")
        raw_attention = [(attention, "output"), (projection, "output")]
        raw_mlp = [(mlp, "output"), (first(f"{mlp}.down_proj", f"{mlp}.c_proj", f"{mlp}.dense_4h_to_h"), "output")]
        found: dict[str, list[Any]] = {
            "input": [("", "input"), (first("input_layernorm", "ln_1"), "input")],
            "z": [(projection, "input")],
            "attention": [(after_attention, "output")] if after_attention else raw_attention,
            "raw-attention": raw_attention,
            "middle": [(before_mlp or (after_mlp and mlp), "input")],
            "mlp-input": [(mlp, "input"), (before_mlp, "output")],
            "mlp": [(after_mlp, "output")] if after_mlp else raw_mlp,
            "raw-mlp": raw_mlp,
            "output": [("", "output")],
        }
        return {
            hook: [ModuleSide(*place) for place in places if place[0] is not None]
            for hook, places in found.items()
            if places[0][0] is not None
        }

    def hook(self, layer: int, spelling: str) -> str:
        """The usual name of a hook, or of a module's side such as `mlp.output`."""
        places = self.places(layer)
        module, _, side = spelling.rpartition(".")
        place = places[spelling][0] if spelling in places else ModuleSide(module, side)
        for hook, held in places.items():
            if place in held:
                return hook
        raise InputError(
            f"tempsae cannot locate `{spelling}` in block {layer} of {self._name}. It can read: {', '.join(places)}."
        )

    def locate(self, layer: int, hook: str) -> ModuleSide:
        """The hook's module, by its dotted name in the network."""
        module, side = self.places(layer)[self.hook(layer, hook)][0]
        return ModuleSide(f"{self.blocks}.{layer}.{module}".rstrip("."), side)

    def width(self, layer: int, hook: str) -> int:
        if hook != "z":
            return self._network.config.get_text_config().hidden_size
        projection = self._network.get_submodule(self.locate(layer, hook).module)
        return getattr(projection, "in_features", None) or len(projection.weight)  # GPT-2's is transposed


def within(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


def _models(network: nn.Module) -> Iterator[tuple[str, Any]]:
    from transformers import PreTrainedModel

    return ((path, module) for path, module in network.named_modules() if isinstance(module, PreTrainedModel))
