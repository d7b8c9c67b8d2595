"""Which activations of which language model: all that is needed to compute them again."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tempsae.base.errors import InputError
from tempsae.lm import hub
from tempsae.settings.base import Location

if TYPE_CHECKING:
    from tempsae.lm.checkpoint import Checkpoint

# In the order in which a block computes them. The raw ones exist only where a norm follows the sublayer.
HOOKS = {
    "input": "input",
    "z": "attention heads' outputs",
    "raw-attention": "attention output before its norm",
    "attention": "attention output",
    "middle": "residual stream after attention",
    "mlp-input": "MLP input",
    "raw-mlp": "MLP output before its norm",
    "mlp": "MLP output",
    "output": "output",
}
_IN_STREAM = ("input", "attention", "middle", "mlp", "output")


class HookPoint(NamedTuple):
    """A place in the model: a block, and a key of HOOKS."""

    layer: int
    hook: str = "output"

    def order(self) -> tuple[int, int]:
        """For sorting points as the model computes them."""
        return self.layer, list(HOOKS).index(self.hook)

    def attention_until(self, later: "HookPoint") -> range:
        """The blocks whose attention lies between this point and a later one."""
        return range(self.layer + (self.hook != "input"), later.layer + (later.hook != "input"))

    @property
    def stream_before(self) -> "HookPoint":
        """The last output of a block that is computed before an edit here. Before the first block, its layer is -1."""
        return HookPoint(self.layer - (self.hook != "output"))


@dataclass(frozen=True)
class Wanted:
    """A site as a user or an SAE asks for it. None leaves the choice to the model."""

    model: str
    layer: int | None = None
    hook: str = "output"  # a key of HOOKS, or a side of one of the block's modules, such as `mlp.output`
    bos: bool | None = None
    centred: bool = False
    stands_for: str | None = None
    revision: str | None = None  # a branch, tag or commit on the Hub


@dataclass(frozen=True)
class Site:
    model: str  # a Hub id, or a folder's absolute path
    revision: str
    layer: int
    hook: str  # a key of HOOKS
    width: int
    tokenizer: str  # a fingerprint of its vocabulary
    context: int
    bos: bool  # whether each sequence starts with an opening, which is usually the BOS token
    centred: bool  # whether each vector has its own mean removed, as TransformerLens's weight centring does
    dtype: str
    stands_for: str | None  # the SAE's model, where the user gave a folder in its place
    opening: tuple[int, ...] | None = None  # its ids, unless it is just the BOS token, or failing that the EOS
    # These are part of no identity, and older sites lack them.
    details: str | None = None  # for a folder, a fingerprint of what `revision` misses
    weights: str | None = field(default=None, compare=False)  # a fingerprint of the weights up to the site
    precision: str | None = field(default=None, compare=False)  # of a float32 model's products, where it was less
    # For 16 bits: "passed" against float32, or "allowed" by the user; and how far off 1 token in 20 was found to be.
    dtype_check: str | None = field(default=None, compare=False)
    dtype_error: float | None = field(default=None, compare=False)
    own_code: bool | None = None  # where the checkpoint brings a class, whether that is run and not transformers's

    @property
    def opening_length(self) -> int:
        """The number of tokens that stand before the text in each sequence."""
        return len(self.opening) if self.opening else int(self.bos)

    def opening_ids(self, tokenizer: Any) -> list[int]:
        return list(self.opening or _usual_opening(tokenizer)) if self.bos else []

    @property
    def point(self) -> HookPoint:
        return HookPoint(self.layer, self.hook)

    @property
    def in_stream(self) -> bool:
        """Whether its vectors lie in the residual stream's space: they are the stream, or are added to it."""
        return self.hook in _IN_STREAM

    @property
    def doubts(self) -> list[str]:
        """Reasons to distrust these activations, for a run to record."""
        if self.dtype == "float32" or self.dtype_check == "passed":
            return []
        why = "by --allow dtype" if self.dtype_check else "in an earlier release"
        found = "That was not shown to agree with float32"
        if self.dtype_error is not None:
            found = f"At block {self.layer}, 1 token in 20 was {self.dtype_error:.2%} or more from float32"
        return [f"The model ran in {self.dtype}, {why}. {found}, and results may differ from the true model's."]

    def reads_as(self, other: "Site | None") -> bool:
        """Whether a dictionary for one site suits the other."""
        names = ("revision", "layer", "hook", "tokenizer", "centred")
        if other is None or any(getattr(self, name) != getattr(other, name) for name in names):
            return False
        if self.details and other.details:  # a folder is known by its content, wherever it lies
            return self.details == other.details
        return self.model == other.model or (hub.is_folder(self.model) and hub.is_folder(other.model))

    def repeats(self, other: "Site | None") -> bool:
        """Whether another revision turns out to have the same weights, as many of a model's branches do."""
        return bool(other and self.weights and self.weights == other.weights and self.revision != other.revision)

    def moved(self, model: Location | None) -> "Site":
        """The same site, with its model read from the folder where that now lies."""
        if model is None or (name := hub.canonical(str(model))) == self.model:
            return self
        if not hub.is_folder(self.model):
            raise InputError(
                f"This run read {self.model} from the Hub, and {name} cannot be checked against its commit. "
                "Leave --model out. If the Hub's cache has moved, set HF_HUB_CACHE."
            )
        if not Path(name).is_dir():
            raise InputError(f"--model {model} is not a folder. Give the new place of {self.model}.")
        (site := replace(self, model=name)).require_unchanged()
        return site

    def require_unchanged(self) -> None:
        """A Hub commit cannot change, and a folder can."""
        if not hub.is_folder(self.model):
            return
        hub.require_folder(self.model)
        if hub.revision(self.model) != self.revision or self.details not in (None, hub.details(self.model)):
            raise InputError(
                f"The weights or config.json in {self.model} have changed since extraction, or belong to another "
                "model. Restore them, or give the original's folder as --model."
            )

    def checkpoint(self, trust_remote_code: bool) -> "Checkpoint":
        """The model's files, to be run by the class that computed the activations."""
        from tempsae.lm.checkpoint import Checkpoint

        if self.own_code and not trust_remote_code:
            raise InputError(f"These activations came from the code in {self.model}. Add --trust-remote-code.")
        return Checkpoint(self.model, self.revision, trust_remote_code, own_code=self.own_code is not False)

    def __str__(self) -> str:
        return f"{self.model}, block {self.layer} {HOOKS[self.hook]}, width {self.width}"


def resolve(
    wanted: Wanted, context: int, dtype: str, trust_remote_code: bool, allowed: Collection[str] = ()
) -> tuple[Site, Any]:
    """Check a request against the model's structure, without loading weights. Also returns the tokenizer."""
    name = hub.canonical(wanted.model)
    revision = hub.revision(name, wanted.revision)

    from transformers import AutoTokenizer

    from tempsae.lm.checkpoint import Checkpoint

    checkpoint = Checkpoint(name, revision, trust_remote_code)
    config = checkpoint.config.get_text_config()
    hub.refuse_two_sets_of_weights(name, revision)
    own_class = checkpoint.own_class()
    if own_class and not trust_remote_code and "class" not in allowed:
        raise InputError(
            f"{name} brings its own {own_class}, which may compute something else than transformers's class. If you "
            "trust that code, add --trust-remote-code. To run transformers's class, add --allow class."
        )
    depth = config.num_hidden_layers
    layer = 2 * depth // 3 if wanted.layer is None else wanted.layer
    if not 0 <= layer < depth:
        raise InputError(f"--layer {layer} is out of range: {name} has blocks 0 to {depth - 1}.")
    if 0 < (longest := getattr(config, "max_position_embeddings", None) or context) < context:
        raise InputError(f"--context {context} is above the {longest} positions of {name}. Lower it.")
    hook = checkpoint.layout.hook(layer, wanted.hook)
    tokenizer = checkpoint.part(AutoTokenizer)
    # Where its files are missing, transformers makes up a tokenizer that has little but special tokens.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 3 or not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{name} has no usable tokenizer. Save the tokenizer's files beside the model.")
    opening = _opening(tokenizer, wanted.bos, name)
    if context <= len(opening):
        raise InputError(f"--context {context} leaves no room after the {len(opening)} opening tokens. Raise it.")
    site = Site(
        model=name,
        revision=revision,
        layer=layer,
        hook=hook,
        width=checkpoint.layout.width(layer, hook),
        tokenizer=hub.tokenizer_fingerprint(tokenizer),
        context=context,
        bos=bool(opening),
        centred=wanted.centred and hook in _IN_STREAM,
        dtype=dtype,
        stands_for=wanted.stands_for,
        opening=opening if opening and opening != _usual_opening(tokenizer) else None,
        details=hub.details(name),
        own_code=trust_remote_code if own_class else None,
    )
    return site, tokenizer


def _opening(tokenizer: Any, wanted: bool | None, model: str) -> tuple[int, ...]:
    """What the tokenizer puts before every text. An SAE may ask for no opening, or for one where there is none."""
    if wanted is False:
        return ()
    sample = tokenizer("a", return_special_tokens_mask=True)
    length = len(list(takewhile(bool, sample["special_tokens_mask"])))
    if length or not wanted:
        return tuple(sample["input_ids"][:length])
    if not (usual := _usual_opening(tokenizer)):
        raise InputError(
            f"The SAE was trained with a BOS token, and the tokenizer of {model} has neither a BOS nor an EOS. "
            "Save the tokenizer with the bos_token that the SAE saw."
        )
    return usual


def _usual_opening(tokenizer: Any) -> tuple[int, ...]:
    named = (tokenizer.bos_token_id, tokenizer.eos_token_id)
    return tuple(token for token in named if token is not None)[:1]
