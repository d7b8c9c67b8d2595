"""A pretrained SAE in any format: where it reads, and whether a store holds that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tempsae import progress
from tempsae.errors import InputError, TempsaeError
from tempsae.lm import hub
from tempsae.lm.checkpoint import Checkpoint
from tempsae.lm.site import HOOKS, Site, Wanted
from tempsae.model.dictionary import Dictionary
from tempsae.saes import names
from tempsae.settings.base import Location


@dataclass(frozen=True)
class Description:
    """None stands for what the SAE does not say."""

    name: str
    width: int
    read: Callable[[], Dictionary]
    model: str | None = None
    revision: str | None = None
    layer: int | None = None
    hook: str | None = None  # as `Wanted` spells it
    bos: bool | None = None
    context: int | None = None
    centred: bool = False  # whether it asks TransformerLens for center_writing_weights
    neuronpedia: str | None = None

    @cached_property
    def dictionary(self) -> Dictionary:
        """Its weights, in float32."""
        dictionary = hub.fetch(f"the SAE {self.name}", self.read)
        if dictionary.width != self.width:
            raise InputError(f"The SAE {self.name} says that it is {self.width} wide, and its weights are not.")
        return dictionary

    def __str__(self) -> str:
        place = "" if self.layer is None else f", {_place(self.layer, self.hook)}"
        return f"{self.model or 'an unnamed model'}{place}, width {self.width}"

    def wanted(
        self,
        model: Location | None,
        layer: int | None,
        hook: str | None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Wanted:
        """The site to extract. Options may fill in what the SAE leaves out, or give a folder for its model."""
        given = hub.canonical(str(model)) if model else None
        stand_in = given and self.model and not _same_model(given, self.model)
        movable = given and hub.is_folder(given) and not Path(str(self.model)).is_dir()
        at = self.layer if layer is None else layer
        other_hook = hook and self.hook in HOOKS and hook != str(self.hook).removeprefix("raw-")
        if (stand_in and not movable) or self.layer not in (None, at) or other_hook:
            raise InputError(
                f"The SAE {self.name} reads {self}, and the options ask for {given or self.model}, "
                f"{_place(at, hook or self.hook)}. Leave them to the SAE."
            )
        if not (name := given or self.model) or at is None:
            raise InputError(f"The SAE {self.name} does not say where it reads. Give --model and --layer.")
        _ = self.dictionary  # so that unusable weights are refused before the extraction
        if stand_in:
            progress.warn(f"Reading {given} in place of the SAE's model, {self.model}. They must be the same model.")
        revision = revision or (None if hub.is_folder(name) else self.revision)
        centred = self.centred and _centres(name, hub.revision(name, revision), trust_remote_code)
        stands_for = self.model if stand_in else None
        return Wanted(name, at, self.hook or hook or "output", self.bos, centred, stands_for, revision)

    def check(self, site: Site | None, width: int, trust_remote_code: bool, stored: bool = True) -> None:
        """Refuse activations that this SAE does not read, and warn of those that it was not trained on."""
        if difference := "width" if width != self.width else site and self._difference(site, trust_remote_code):
            remedy = (
                f"Make a store with `tempsae extract --sae {self.name}`." if stored else "Check --model and --hook."
            )
            raise InputError(
                f"The activations and the SAE differ in {difference}. They are {site or f'an array of width {width}'}"
                f"; the SAE {self.name} reads {self}. {remedy}"
            )
        if not site:
            return
        if unsaid := [what for what in ("model", "layer", "hook") if getattr(self, what) is None]:
            progress.note(f"The SAE does not record its {' or '.join(unsaid)}, so it is taken to read {site}.")
        if self.bos is not None and site.bos != self.bos:
            progress.warn(
                f"The SAE was trained {'with' if self.bos else 'without'} a BOS token and the store was not, which "
                f"shifts its codes a little. `tempsae extract --sae {self.name}` follows the SAE."
            )
        if self.context and site.context > self.context:
            progress.warn(
                f"The SAE was trained on a context of {self.context} tokens, and these sequences have up to "
                f"{site.context}. Its codes at later positions may mean little. Extract with --context {self.context}."
            )
        if self.model:
            self._compare_with_model(site, self.model, trust_remote_code)

    def _difference(self, site: Site, trusted: bool) -> str | None:
        if self.model and not _same_model(site.stands_for or site.model, self.model):
            return "model"
        if self.layer is not None:
            hook = self.hook or site.hook
            if hook not in HOOKS or hook.startswith("raw-"):
                layout = Checkpoint(site.model, site.revision, trusted).layout
                hook = layout.hook(self.layer, hook) if self.layer == site.layer else hook
            if _point(site.layer, site.hook) != _point(self.layer, hook):
                return "hook"
        if site.centred != (self.centred and site.in_stream and _centres(site.model, site.revision, trusted)):
            return "preprocessing (center_writing_weights)"
        return None

    def _compare_with_model(self, site: Site, model: str, trusted: bool) -> None:
        from transformers import AutoTokenizer

        try:
            commit = hub.revision(model, None if hub.is_folder(model) else self.revision)
            theirs = hub.tokenizer_fingerprint(hub.load(AutoTokenizer, model, commit, trusted))
        except TempsaeError:
            progress.warn(f"The tokenizer of {model} is out of reach, so the store's is not compared with it.")
            return
        if theirs != site.tokenizer:
            raise InputError(
                f"The activations and the SAE differ in tokenizer ({site.tokenizer} against {theirs}). They are "
                f"{site}; the SAE {self.name} reads {self}. Extract from the SAE's own model."
            )
        if commit != site.revision and hub.is_folder(model) == hub.is_folder(site.model):
            progress.warn(
                f"The SAE reads {model} at {self.revision or commit}, and these activations come from "
                f"{site.revision}. If the weights differ, its features may not mean the same."
            )


def _centres(model: str, commit: str, trusted: bool) -> bool:
    """A model that is not at hand is taken to be centred, as asked."""
    return not hub.local_folder(model, commit) or names.lens_centres(Checkpoint(model, commit, trusted))


def _place(layer: int | None, hook: str | None) -> str:
    return f"block {layer} {HOOKS.get(hook or '', hook or '')}".strip()


def _point(layer: int, hook: str) -> tuple[int, str]:
    return (layer - 1, "output") if hook == "input" else (layer, hook)


def _same_model(one: str, other: str) -> bool:
    if hub.is_folder(one) != hub.is_folder(other):  # a downloaded copy, in a folder of the model's name
        return Path(one).name.lower() == Path(other).name.lower()
    return one.lower() == other.lower()
