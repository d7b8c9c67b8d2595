"""A model's files: its structure without weights, and as many of its weights as are needed, each accounted for."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tempsae.artifacts import capacity
from tempsae.base import devices
from tempsae.base.errors import InputError
from tempsae.lm import hub
from tempsae.lm.layout import Layout, within

# Constants that older versions of transformers saved, and heads that only read the model.
_IDLE = re.compile(
    r"(\.(masked_bias|causal_mask|inv_freq|position_ids)|\.(attn|attention)\.bias)$"
    r"|^(score|classifier|v_head|multiple_choice_head)\."
)
# Some versions of transformers ignore these settings unless attention is computed the plain way.
_NEEDS_EAGER = ("attn_logit_softcapping", "scale_attn_by_inverse_layer_idx")


class Checkpoint:
    """With `trusted`, code from the model's repository may run. Without `own_code`, the network's class never does."""

    def __init__(self, name: str, revision: str | None, trusted: bool = False, own_code: bool = True) -> None:
        self.name, self._revision, self._trusted = name, revision, trusted
        self._own_code = trusted and own_code

    def part(self, loader: Any, **options: Any) -> Any:
        return hub.load(loader, self.name, self._revision, self._trusted, **options)

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        if not hub.is_folder(self.name) or Path(self.name).is_dir():
            hub.refuse_adapter(self.name, self._revision)
        config = hub.load(AutoConfig, self.name, self._revision, self._own_code)
        if config.is_encoder_decoder or not getattr(config.get_text_config(), "num_hidden_layers", None):
            raise self._not_a_language_model(config)
        if not self._own_code:
            _refuse_unknown_class(self.name, _declared_class(config))
        return config

    def own_class(self) -> str | None:
        """The class that the checkpoint brings, if any. A fine-tuned copy often keeps the name and not the code."""
        if not (declared := _declared_class(self.config)):
            return None
        module = declared.rpartition(".")[0]
        elsewhere = "--" in module  # in another repository
        return declared if elsewhere or hub.has_file(self.name, self._revision, f"{module}.py") else None

    @cached_property
    def rescaled_beyond(self) -> set[int]:
        """The lengths beyond which a whole pass has other position embeddings."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        by_kind_of_block = [rope, *(one for one in rope.values() if isinstance(one, dict))]
        switching = [one for one in by_kind_of_block if "long_factor" in one or "long_mscale" in one]
        key = "original_max_position_embeddings"
        return {one.get(key) or getattr(config, key) for one in switching}

    def _not_a_language_model(self, config: Any) -> InputError:
        return InputError(
            f"{self.name} is a {config.model_type} model, which is not a causal, decoder-only language model. "
            "Choose one that is."
        )

    @property
    def _attention(self) -> dict[str, str]:
        eager = any(getattr(self.config.get_text_config(), name, None) for name in _NEEDS_EAGER)
        return {"attn_implementation": "eager"} if eager else {}

    @cached_property
    def skeleton(self) -> Any:
        """The network with no weights, which takes no memory."""
        import transformers

        config = copy.deepcopy(self.config)
        options: dict[str, Any] = {"trust_remote_code": self._own_code, **self._attention}
        own = getattr(config, "auto_map", None) or {} if self._own_code else {}
        if own and not hub.is_folder(self.name):
            options["code_revision"] = self._revision
        # A wrapper's own class comes first, since that is what names the weights in its checkpoint.
        kinds = ["CausalLM"] if config.get_text_config() is config else ["ImageTextToText", "CausalLM"]
        for kind in sorted(kinds, key=lambda kind: f"AutoModelFor{kind}" not in own):
            auto = getattr(transformers, f"AutoModelFor{kind}")
            if auto.__name__ in own or type(config) in auto._model_mapping:
                with _quiet(), torch.device("meta"):
                    return hub.fetch(f"the model {self.name}", partial(auto.from_config, config, **options))
        raise self._not_a_language_model(config)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.skeleton, self.name)

    def load(self, dtype: str, blocks: int | None = None, head: bool = True, device: torch.device = devices.CPU) -> Any:
        """The text model with its first `blocks` blocks, if it fits on the device. The rest is never read."""
        absent = self._unneeded(self.layout.depth if blocks is None else blocks, head)
        if not getattr(self.config, "quantization_config", None):
            needed = sum(w.numel() for key, w in self.skeleton.named_parameters() if not _among(key, absent))
            remedy = f"To load less of {self.name}, extract an earlier --layer."
            if dtype == "float32":
                remedy += (
                    " Or extract with --dtype float16 or bfloat16, which need half as much and may be far from "
                    "float32. They are refused unless they can be checked against it and agree, or you add --allow "
                    "dtype, with which later commands use them too."
                )
            capacity.need_memory(needed * getattr(torch, dtype).itemsize, remedy, devices.memory(device))
        with _quiet():
            network, report = self.part(
                _without(type(self.skeleton), absent),
                config=self.skeleton.config,
                dtype=getattr(torch, dtype),
                device_map=device if device.type in ("cpu", "cuda") else None,  # each weight goes straight there
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._attention,
            )
        self._account(report, absent)
        return network.to(device).eval().requires_grad_(False)

    def _unneeded(self, blocks: int, head: bool) -> list[str]:
        paths = [f"{self.layout.blocks}.{layer}" for layer in range(blocks, self.layout.depth)]
        if not head:
            output = self.skeleton.get_output_embeddings()
            paths += [path for path, module in self.skeleton.named_modules() if module is output]
        tied = [key for pair in getattr(self.skeleton, "all_tied_weights_keys", {}).items() for key in pair]
        paths += [path for path in self.layout.towers() if not _among(path.rpartition(".")[0], self.layout.towers())]
        return [path for path in paths if not any(within(key, path) for key in tied)]

    def _account(self, report: dict[str, Any], absent: list[str]) -> None:
        """transformers only logs these faults, and carries on with random weights or without the extra ones."""
        skipped = absent + [path.removeprefix(f"{self.skeleton.base_model_prefix}.") for path in absent]
        unused = [key for key in report["unexpected_keys"] if not _among(key, skipped) and not _IDLE.search(key)]
        faults = {
            "missing, and would be random": report["missing_keys"],
            "of the wrong shape": [key for key, *_ in report["mismatched_keys"]],
            "unused by the model": unused,
        }
        if found := [f"{len(keys)} {what} (such as {min(keys)})" for what, keys in faults.items() if keys]:
            remedy = "Save the whole model again with save_pretrained, with any adapter merged."
            if any("_orig_mod." in key for key in unused):
                remedy = "It was saved after torch.compile: save the compiled model's `_orig_mod` instead."
            raise InputError(f"The weights of {self.name} do not match its config.json: {'; '.join(found)}. {remedy}")


def _declared_class(config: Any) -> str | None:
    classes = getattr(config, "auto_map", None) or {}
    return classes.get("AutoModelForCausalLM") or classes.get("AutoModelForImageTextToText")


def _refuse_unknown_class(name: str, declared: str | None) -> None:
    """Unless trusted, transformers runs its own class for a family that it knows, whatever the checkpoint says."""
    import transformers

    if declared and not hasattr(transformers, declared.rpartition(".")[2]):
        raise InputError(
            f"{name} is defined by its own code, {declared}. If you trust that code, add --trust-remote-code."
        )


def _among(key: str, paths: list[str]) -> bool:
    return any(within(key, path) for path in paths)


class _Absent(nn.Module):
    """Holds no weights and cannot run. Some families look into every block, so it shows the unloaded one's parts."""

    def __init__(self, unloaded: nn.Module) -> None:
        super().__init__()
        self.__dict__["_unloaded"] = unloaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_unloaded"), name)


def _without(kind: Any, paths: list[str]) -> Any:
    """A class that builds the network without the modules at `paths`, so that `from_pretrained` skips their weights.

    Lowering the configured depth would do the same, but some families scale or arrange their blocks by it.
    """

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **kwargs)
        for path in paths:
            self.set_submodule(path, _Absent(self.get_submodule(path)))

    return type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep transformers from listing every weight that was skipped on purpose."""
    from transformers import logging

    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
