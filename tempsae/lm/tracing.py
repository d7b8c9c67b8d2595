"""Forward passes that read and edit a loaded network, through nnsight."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.lm.layout import Layout
from tempsae.lm.site import HookPoint

Addition = Callable[[Tensor], Tensor]  # from the activations at a point to what is added to them
Logits = Literal["none", "last", "all"]


def reproduces(plain: Tensor, faster: Callable[[], Tensor], tolerance: float = 1e-5) -> bool:
    """Whether a faster way to run the model gives what a plain pass gave."""
    try:
        found = faster()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a family that cannot be run that way may fail with any error
        return False
    return bool((found - plain).norm() <= tolerance * plain.norm())


class Pass(NamedTuple):
    """What one forward pass gave."""

    activations: dict[HookPoint, Tensor]  # each [rows, T, d] in float32, in the order in which the model computed them
    logits: Tensor  # [rows, vocabulary] for "last", [rows, T, vocabulary] for "all", and empty for "none"
    cache: Any


class Tracer:
    """Its results are on `device`, wherever the network is. With `centred`, each vector has its own mean removed."""

    def __init__(self, network: Any, layout: Layout, device: torch.device, centred: bool) -> None:
        from nnsight import NNsight

        self.network, self.layout, self._device, self._centred = network, layout, device, centred
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*has a submodule named")  # no hook lies at those
            self._envoy, self._locate = NNsight(network), cache(layout.locate)
        self.precision = "float32"  # to which the factors of its products are rounded, if its weights are float32
        self.can_resume = cache(self._can_resume)
        self._gives_tuples = False  # as a block was last seen to. What stands in for a skipped one must too
        self._keeps_logits = "logits_to_keep" in inspect.signature(network.forward).parameters

    @property
    def family(self) -> str:
        return self.network.config.model_type

    @property
    def vocabulary(self) -> int:
        return self.network.config.get_text_config().vocab_size

    @property
    def repeatable(self) -> bool:
        """Whether a token's rounding is the same whatever else is in its batch, as it is not with experts or 8 bits."""
        routed = any("expert" in name for name, _ in self.network.named_modules())
        return not routed and not getattr(self.network.config, "quantization_config", None)

    def run(
        self,
        tokens: Tensor,
        read: Sequence[HookPoint] = (),
        edits: Mapping[HookPoint, Addition] | None = None,
        logits: Logits = "none",
        cache: Any = None,
        inputs: Mapping[str, Any] | None = None,
        gradients: bool = False,
        after: tuple[int, Tensor] | None = None,
    ) -> Pass:
        """`inputs` are further arguments of the network, such as its mask.

        `after` is a block and its output, from which the pass goes on. Ask `can_resume` first.
        """
        edits, whole = _with_skips(edits or {}), logits != "none" or cache is not None
        options: dict[str, Any] = {"use_cache": cache is not None, **(inputs or {})}
        if cache is not None and cache is not True:
            options["past_key_values"] = cache
        points = sorted({*read, *edits}, key=HookPoint.order)
        if whole and logits != "all" and self._keeps_logits and (tokens.shape[1] == 1 or not points):
            options["logits_to_keep"] = 1  # with which some families drop the other tokens in their later blocks
        seen, outputs = {}, []
        tokens = devices.send(tokens, self.network.device)
        skipped = [self._envoy.get(f"{self.layout.blocks}.{layer}") for layer in range(after[0] + 1 if after else 0)]
        given: Any = after and after[1].to(self.network.device, self.network.dtype, copy=True)
        if after and self._gives_tuples:
            given = (given, None)
        too_coarse = gradients and self.precision != "tf32"  # 16 bits are checked only for forward passes
        rounded = devices.products_in("float32" if too_coarse else self.precision, tokens.device)
        with (
            torch.set_grad_enabled(gradients),
            rounded,
            self._envoy.trace(tokens, return_dict=True, **options) as tracer,
        ):
            for block in skipped:
                block.skip(given)
            for point in points:
                hidden = self._visit(point, edits.get(point))
                if point in read:
                    seen[point] = self._as_stored(hidden)
            if not whole:
                tracer.stop()
            outputs.append(self._envoy.output)
        scores = torch.empty(0) if logits == "none" else outputs[0].logits[:, -1 if logits == "last" else slice(None)]
        return Pass(seen, scores.to(self._device), None if cache is None else outputs[0].get("past_key_values"))

    def _can_resume(self, layer: int, last: int) -> bool:
        """Whether a pass can go on from one block's output to a later one's, or beyond the last to the logits.

        Some blocks hand on more than the stream.
        """
        tokens = torch.arange(24).view(2, 12) % min(self.vocabulary, 9)
        stream = self.run(tokens, [HookPoint(layer)]).activations[HookPoint(layer)]

        def end(after: tuple[int, Tensor] | None) -> Tensor:
            if last < self.layout.depth:
                return self.run(tokens, [HookPoint(last)], after=after).activations[HookPoint(last)]
            return self.run(tokens, logits="all", after=after).logits.float()

        return reproduces(end(None), lambda: end((layer, stream)))

    def _visit(self, point: HookPoint, change: Addition | None) -> Tensor:
        """Inside a trace, wait for the model to reach the point, and edit it there."""
        module, side = self._locate(*point)
        envoy = self._envoy.get(module)
        value = getattr(envoy, side)
        several = isinstance(value, tuple | list)
        hidden = value[0] if several else value
        if point.hook == "output":
            self._gives_tuples = several
        if change:
            with devices.products_in("float32", self._device):  # only the model's own products were checked
                hidden = hidden + change(self._as_stored(hidden)).to(hidden)
            setattr(envoy, side, (hidden, *value[1:]) if several else hidden)
        return hidden

    def _as_stored(self, hidden: Tensor) -> Tensor:
        """Always a copy, since some blocks go on to add to their tensors in place."""
        hidden = hidden.to(self._device, torch.float32, copy=not self._centred)
        return hidden - hidden.mean(-1, keepdim=True) if self._centred else hidden


def _with_skips(edits: Mapping[HookPoint, Addition]) -> Mapping[HookPoint, Addition]:
    """The stream's middle is reached on its way into the MLP. What is added there must also go around the MLP."""

    def both(layer: int) -> dict[HookPoint, Addition]:
        added: list[Tensor] = []
        later = edits.get(HookPoint(layer, "output"), torch.zeros_like)

        def middle(x: Tensor) -> Tensor:
            added.append(edits[HookPoint(layer, "middle")](x))
            return added[0]

        return {
            HookPoint(layer, "middle"): middle,
            HookPoint(layer, "output"): lambda x: added[0] + later(x + added[0]),
        }

    pairs = (both(point.layer) for point in edits if point.hook == "middle")
    return {**edits, **{point: change for pair in pairs for point, change in pair.items()}}
