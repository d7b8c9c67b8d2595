"""Which activations of which language model: all that is needed to compute them again."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tempsae.errors import InputError
from tempsae.lm import hub

HOOKS = {"output": "output", "input": "input", "mlp": "MLP output", "attention": "attention output"}

# Families whose `mlp` and attention modules are known to return just what they add to the residual stream.
_PLAIN_SUBLAYERS = "gpt_neox gpt2 gpt_neo gptj llama mistral qwen2 qwen3 gemma gemma2 gemma3_text olmo2 phi phi3"


class Point(NamedTuple):
    """A place in the model: a block, and a key of HOOKS."""

    layer: int
    hook: str = "output"


@dataclass(frozen=True)
class Wanted:
    """A site as a user or an SAE asks for it. None leaves the choice to the model."""

    model: str
    layer: int | None = None
    hook: str = "output"
    bos: bool | None = None
    centred: bool = False
    stands_for: str | None = None


@dataclass(frozen=True)
class Site:
    model: str  # a Hub id, or a folder's absolute path
    revision: str
    layer: int
    hook: str  # a key of HOOKS
    width: int
    tokenizer: str  # a fingerprint of its vocabulary
    context: int
    bos: bool  # whether each sequence starts with the BOS token
    centred: bool  # whether each vector has its own mean removed, as TransformerLens's weight centring does
    dtype: str
    stands_for: str | None  # the SAE's model, where the user gave a folder in its place

    @property
    def point(self) -> Point:
        return Point(self.layer, self.hook)

    @property
    def in_stream(self) -> bool:
        """Whether its vectors lie in the residual stream's space: they are the stream, or are added to it."""
        return self.hook in ("input", "attention", "middle", "mlp", "output")

    def reads_as(self, other: "Site | None") -> bool:
        """Whether a dictionary for one site suits the other."""
        names = ("model", "revision", "layer", "hook", "tokenizer", "centred")
        return other is not None and all(getattr(self, name) == getattr(other, name) for name in names)

    def __str__(self) -> str:
        return f"{self.model}, block {self.layer} {HOOKS[self.hook]}, width {self.width}"


def resolve(wanted: Wanted, context: int, dtype: str, trust_remote_code: bool) -> tuple[Site, Any]:
    """Check a request against the model's configuration, without loading weights. Also returns the tokenizer."""
    name = hub.canonical(wanted.model)
    revision = hub.revision(name)

    from transformers import AutoConfig, AutoTokenizer

    config = hub.load(AutoConfig, name, revision, trust_remote_code).get_text_config()
    depth = config.num_hidden_layers
    layer = 2 * depth // 3 if wanted.layer is None else wanted.layer
    if not 0 <= layer < depth:
        raise InputError(f"--layer {layer} is out of range: {name} has blocks 0 to {depth - 1}.")
    if context > (longest := getattr(config, "max_position_embeddings", None) or context):
        raise InputError(f"--context {context} is above the {longest} positions of {name}. Lower it.")
    if wanted.hook in ("mlp", "attention") and config.model_type not in _PLAIN_SUBLAYERS.split():
        raise InputError(
            f"tempsae cannot locate the {HOOKS[wanted.hook]} of a {config.model_type} model, only of these: "
            f"{_PLAIN_SUBLAYERS}. Read a block's input or output."
        )
    tokenizer = hub.load(AutoTokenizer, name, revision, trust_remote_code)
    if not set(tokenizer("a", add_special_tokens=False)["input_ids"]):
        raise InputError(f"{name} has no usable tokenizer. Save the tokenizer's files beside the model.")
    bos = wanted.bos
    if bos is None:
        bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    site = Site(
        model=name,
        revision=revision,
        layer=layer,
        hook=wanted.hook,
        width=config.hidden_size,
        tokenizer=hub.tokenizer_fingerprint(tokenizer),
        context=context,
        bos=bos,
        centred=wanted.centred,
        dtype=dtype,
        stands_for=wanted.stands_for,
    )
    return site, tokenizer
