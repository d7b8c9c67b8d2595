"""SAEs in SAELens's format: where they read, their weights as a Dictionary, and ours written for it."""

import re
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tempsae import progress
from tempsae.artifacts import files
from tempsae.errors import InputError
from tempsae.lm import hub
from tempsae.lm.site import HOOKS, Site, Wanted
from tempsae.model.dictionary import Dictionary
from tempsae.settings.base import Location, suggestion

_ACTIVATIONS = {"topk": "topk", "standard": "relu", "jumprelu": "jumprelu", "gated": "gated"}

# For each hook: TransformerLens's name, then its other spellings and Hugging Face's module names.
_HOOK_NAMES = {
    "output": ("hook_resid_post", "hook_out", ""),
    "input": ("hook_resid_pre", "hook_in"),
    "mlp": ("hook_mlp_out",),
    "attention": ("hook_attn_out",),
}
_HOOK_NAME = re.compile(r"(?:blocks|(?:\w+\.)+(?:layers|h))\.(\d+)(?:\.(.+))?")

# Loading options of TransformerLens that leave every hook above as it is.
_HARMLESS = {"fold_ln", "center_unembed", "fold_value_biases", "dtype", "torch_dtype", "n_ctx", "device"}
_HARMLESS |= {"attn_implementation", "trust_remote_code", "n_devices"}


@dataclass(frozen=True)
class Description:
    """An SAE without its weights."""

    name: str
    model: str | None  # None where the SAE does not say, as for one trained on an array
    layer: int | None
    hook: str
    width: int
    bos: bool | None
    centred: bool
    neuronpedia: str | None

    def __str__(self) -> str:
        place = "" if self.layer is None else f", block {self.layer} {HOOKS[self.hook]}"
        return f"{self.model or 'an unnamed model'}{place}, width {self.width}"

    def wanted(self, model: Location | None, layer: int | None, hook: str | None) -> Wanted:
        """The site to extract. Options may fill in what the SAE leaves out, or give a folder for its model."""
        given = hub.canonical(str(model)) if model else None
        stand_in = given and self.model and not _same_model(given, self.model)
        movable = given and hub.is_folder(given) and not Path(str(self.model)).is_dir()
        if (stand_in and not movable) or (
            self.layer is not None and (layer not in (None, self.layer) or hook not in (None, self.hook))
        ):
            raise InputError(
                f"The SAE {self.name} reads {self}, and the options ask for {given or self.model}, block "
                f"{self.layer if layer is None else layer} {HOOKS[hook or self.hook]}. Leave them to the SAE."
            )
        if not (name := given or self.model) or (self.layer is None and layer is None):
            raise InputError(f"The SAE {self.name} does not say where it reads. Give --model and --layer.")
        if stand_in:
            progress.warn(f"Reading {given} in place of the SAE's model, {self.model}. They must be the same model.")
        at = layer if self.layer is None else self.layer
        return Wanted(name, at, hook or self.hook, self.bos, self.centred, self.model if stand_in else None)

    def check(self, site: Site | None, width: int, trust_remote_code: bool) -> None:
        """Refuse a store that does not hold the activations that this SAE reads."""
        if difference := "width" if width != self.width else site and self._difference(site, trust_remote_code):
            raise InputError(
                f"The store and the SAE differ in {difference}. The store holds {site or f'an array of width {width}'}"
                f"; the SAE {self.name} reads {self}. Make a store with `tempsae extract --sae {self.name}`."
            )
        if site and self.bos is not None and site.bos != self.bos:
            progress.warn(
                f"The SAE was trained {'with' if self.bos else 'without'} a BOS token and the store was not, which "
                f"shifts its codes a little. `tempsae extract --sae {self.name}` follows the SAE."
            )

    def _difference(self, site: Site, trust_remote_code: bool) -> str | None:
        if self.model and not _same_model(site.stands_for or site.model, self.model):
            return "model"
        if self.layer is not None and _point(site.layer, site.hook) != _point(self.layer, self.hook):
            return "hook"
        if site.centred != self.centred:
            return "preprocessing (center_writing_weights)"
        if self.model:
            from transformers import AutoTokenizer

            try:
                theirs = hub.tokenizer_fingerprint(hub.load(AutoTokenizer, self.model, None, trust_remote_code))
            except InputError:
                progress.warn(f"The tokenizer of {self.model} is out of reach, so the store's is not compared with it.")
                return None
            if theirs != site.tokenizer:
                return f"tokenizer ({site.tokenizer} against {theirs})"
        return None


def _point(layer: int, hook: str) -> tuple[int, str]:
    return (layer - 1, "output") if hook == "input" else (layer, hook)


def _same_model(one: str, other: str) -> bool:
    if hub.is_folder(one) != hub.is_folder(other):  # a downloaded copy, in a folder of the model's name
        return Path(one).name.lower() == Path(other).name.lower()
    return one.lower() == other.lower()


def registered(name: str) -> tuple[str, str] | None:
    """The release and id, checked against SAELens's registry, or None for a folder."""
    if Path(name).is_dir():
        for needed in ("cfg.json", "sae_weights.safetensors"):
            if not (Path(name) / needed).is_file():
                raise InputError(f"{name} has no {needed}. Give a folder that SAELens saved.")
        return None
    release, _, sae_id = name.partition(":")
    if not sae_id:
        raise InputError(f"--sae {name} is neither a folder nor RELEASE:ID. Check the path.")
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    registry = get_pretrained_saes_directory()
    if release not in registry and "/" not in release:
        raise InputError(f"SAELens has no release {release!r}. {suggestion(release, registry):.400}")
    if release in registry and sae_id not in (ids := registry[release].saes_map):
        raise InputError(f"The release {release} has no SAE {sae_id!r}. {suggestion(sae_id, ids):.400}")
    return release, sae_id


def describe(name: str) -> Description:
    """Read an SAE's configuration, and refuse what tempsae cannot reproduce."""
    release = registered(name)
    from sae_lens.loading import pretrained_sae_loaders as loaders

    with hub.fetching(f"the SAE {name}"):
        if release:
            config = loaders.load_sae_config_from_huggingface(*release)
        else:
            config = loaders.handle_config_defaulting(loaders.get_sae_lens_config_from_disk(name))
    metadata = config.get("metadata") or {}
    options = metadata.get("model_from_pretrained_kwargs") or {}
    layer, hook = _parse_hook(name, metadata.get("hook_name"))
    if config["architecture"] not in _ACTIVATIONS:
        raise _cannot(name, f"has the architecture {config['architecture']}", "TopK, JumpReLU, ReLU or gated")
    if (scaling := config.get("normalize_activations", "none")) not in ("none", "expected_average_only_in"):
        raise _cannot(name, f"has normalize_activations={scaling}", "one with its normalisation folded in")
    if odd := [key for key, value in options.items() if value and key not in {*_HARMLESS, "center_writing_weights"}]:
        raise _cannot(name, f"loads its model with {', '.join(odd)}", "one without that")
    if hook == "attention" and options.get("fold_value_biases"):
        raise _cannot(name, "loads its model with fold_value_biases", "one without that")
    model = metadata.get("model_name")
    return Description(
        name=name,
        model=_model_name(model) if model else None,
        layer=layer,
        hook=hook,
        width=config["d_in"],
        bos=metadata.get("prepend_bos"),
        centred=bool(options.get("center_writing_weights")),
        neuronpedia=metadata.get("neuronpedia_id"),
    )


def _cannot(name: str, what: str, instead: str) -> InputError:
    return InputError(f"The SAE {name} {what}, which tempsae cannot reproduce. Use another SAE: {instead}.")


def _parse_hook(name: str, hook_name: str | None) -> tuple[int | None, str]:
    if hook_name is None:
        return None, "output"
    if match := _HOOK_NAME.fullmatch(hook_name):
        for hook, spellings in _HOOK_NAMES.items():
            if (match[2] or "") in spellings:
                return int(match[1]), hook
    raise _cannot(name, f"reads {hook_name}", "one on a block's input or output, or its MLP or attention output")


@cache
def _model_name(name: str) -> str:
    """An SAE often names its model by a TransformerLens alias."""
    from transformer_lens.supported_models import MODEL_ALIASES

    official = (full for full, aliases in MODEL_ALIASES.items() if name.lower() in map(str.lower, aliases))
    return hub.canonical(name if Path(name).is_dir() else next(official, name))


def load(name: str) -> Dictionary:
    """The SAE's weights, in float32. Call `describe` first, which checks them."""
    from sae_lens import SAE

    release = registered(name)
    with hub.fetching(f"the SAE {name}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its advice on loading the model, which `describe` follows
        sae = SAE.from_pretrained(*release) if release else SAE.load_from_disk(name, dtype="float32")
    if sae.cfg.normalize_activations != "none":
        raise _cannot(name, "was trained on scaled activations and lacks the scale", "one with it folded in")
    theirs = {key: weight.detach().float() for key, weight in sae.state_dict().items()}
    activation = _ACTIVATIONS[sae.cfg.architecture()]
    weights = {
        "W_enc": theirs["W_enc"].T,
        "b_enc": theirs["b_gate" if activation == "gated" else "b_enc"],
        "b_in": theirs["b_dec"] * sae.cfg.apply_b_dec_to_input,
        "W_dec": theirs["W_dec"],
        "b_dec": theirs["b_dec"],
    }
    if activation == "jumprelu":
        weights["threshold"] = theirs["threshold"]
    if activation == "gated":
        weights["gain"] = theirs["r_mag"].exp()
        weights["b_mag"] = theirs["b_mag"] - weights["gain"] * theirs["b_gate"]
    if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
        norms = theirs["W_dec"].norm(dim=1)
        weights["W_enc"], weights["b_enc"] = weights["W_enc"] * norms[:, None], weights["b_enc"] * norms
        weights["W_dec"] = weights["W_dec"] / norms.clamp(min=1e-30)[:, None]
    if not all(weight.isfinite().all() for key, weight in weights.items() if key != "threshold"):
        raise InputError(f"The SAE {name} has an inf or a NaN among its weights. Use another.")
    contiguous = {key: weight.contiguous() for key, weight in weights.items()}
    return Dictionary(activation, sae.cfg.k if activation == "topk" else 0, contiguous)


def save(folder: Path, dictionary: Dictionary, site: Site | None) -> None:
    """Write the two files that `SAE.load_from_disk` reads."""
    w = dictionary.weights
    subtracts = bool(w["b_in"].any())  # b_in is either b_dec or zero
    weights = {"W_enc": w["W_enc"].T, "W_dec": w["W_dec"], "b_dec": w["b_dec"]}
    if dictionary.activation == "gated":
        weights |= {
            "b_gate": w["b_enc"],
            "r_mag": w["gain"].log(),
            "b_mag": w["b_mag"] + w["gain"] * w["b_enc"],
        }
    else:
        weights |= {key: w[key] for key in ("b_enc", "threshold") if key in w}
    metadata: dict[str, Any] = {"sae_lens_version": "6.0.0"}  # the format; SAELens drops metadata without it
    if site:
        metadata |= {
            "model_name": site.stands_for or site.model,
            "model_class_name": "HookedTransformer",
            "hook_name": f"blocks.{site.layer}.{_HOOK_NAMES[site.hook][0]}",
            "context_size": site.context,
            "prepend_bos": site.bos,
            "model_from_pretrained_kwargs": {"center_writing_weights": site.centred},
        }
    config = {
        "architecture": next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == dictionary.activation),
        "d_in": dictionary.width,
        "d_sae": dictionary.features,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": subtracts,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": metadata,
    }
    if dictionary.k:
        config |= {"k": dictionary.k, "rescale_acts_by_decoder_norm": False}
    files.write_arrays(folder / "sae_weights.safetensors", {key: x.numpy() for key, x in weights.items()})
    files.write_json(folder / "cfg.json", config)
