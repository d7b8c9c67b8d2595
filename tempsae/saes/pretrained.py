"""What --sae names: a folder or file in one of four formats, or an SAE in SAELens's registry."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from tempsae.base import devices
from tempsae.base.errors import InputError
from tempsae.lm import hub
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import Wanted, resolve
from tempsae.saes import foreign, saelens
from tempsae.saes.description import Description
from tempsae.settings.model import CONTEXT, SiteOptions

# The file of weights that marks each format, with the configuration that must lie beside it.
_FORMATS = {
    "sae_weights.safetensors": (saelens.from_folder, "cfg.json"),
    "sae.safetensors": (foreign.sparsify, "cfg.json"),
    "ae.pt": (foreign.dictionary_learning, "config.json"),
    "params.npz": (foreign.gemma_scope, "params.npz"),
}


def describe(name: str) -> Description:
    """Read an SAE's configuration, and refuse what tempsae cannot reproduce. Its weights load on first use."""
    if Path(name).is_file() and Path(name).name in _FORMATS and not name.endswith(".npz"):
        name = str(Path(name).parent)
    return hub.fetch(f"the SAE {name}", partial(_reader(name), name))


def language_model(options: SiteOptions, sae: Description | None, hook: str = "output") -> LanguageModel:
    """The model that the options name, at the site that the SAE reads if there is one.

    Its dtype is unchecked until `store.dtype.settle_dtype` has seen some text.
    """
    context, trusted = options.context, options.trust_remote_code
    if sae:
        named_hook = None if hook == "output" else hook  # the default leaves it to the SAE
        wanted = sae.wanted(options.model, options.layer, named_hook, options.revision, trusted)
        if sae.context and context == CONTEXT and "context" not in options.allow:
            context = min(context, sae.context)
    else:
        wanted = Wanted(str(options.model), options.layer, hook, revision=options.revision)
    device = devices.for_language_model(options.device)
    dtype = devices.suitable_dtype(device) if options.dtype == "auto" else options.dtype
    site, tokenizer = resolve(wanted, context, dtype, trusted, options.allow)
    model = LanguageModel(site, device, trusted)
    model.tokenizer = tokenizer
    if options.exact:
        model.precisions = ()
    return model


def _reader(name: str) -> Callable[[str], Description]:
    path = Path(name)
    if path.is_dir():
        for weights, (reader, config) in _FORMATS.items():
            if (path / weights).is_file():
                if not (path / config).is_file():
                    raise InputError(f"{name} has {weights} but no {config}. Put that beside it.")
                return reader
        inner = sorted(found.parent for weights in _FORMATS for found in path.glob(f"*/{weights}"))
        raise InputError(
            f"{name} has no {' or '.join(_FORMATS)}. Give the folder of one SAE"
            + (f", such as {inner[0]}." if inner else " from SAELens, sparsify, dictionary_learning or Gemma Scope.")
        )
    if path.is_file() and path.suffix == ".npz":
        return foreign.gemma_scope
    if not name.partition(":")[2]:
        raise InputError(f"--sae {name} is neither a folder, an .npz file nor RELEASE:ID. Check the path.")
    return saelens.from_release
