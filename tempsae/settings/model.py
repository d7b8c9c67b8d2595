"""The options of every command that runs a language model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from tempsae.settings import common
from tempsae.settings.base import About, Location, Settings

if TYPE_CHECKING:
    from tempsae.lm.language_model import LanguageModel
    from tempsae.lm.site import Site, Wanted


@dataclass(kw_only=True)
class SiteOptions(Settings):
    """Which activations to compute."""

    model: Annotated[Location | None, About("A Hub id, a folder, or a short name such as pythia-160m-deduped.")] = None
    layer: Annotated[int | None, About("The block to read, counted from 0. By default two thirds of the depth.")] = None
    context: Annotated[int, About("Tokens in a sequence. Longer documents are split.", least=2)] = 128
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], About("The precision that the language model runs in.")
    ] = "float32"
    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False

    def language_model(self, wanted: "Wanted") -> "LanguageModel":
        from tempsae import devices
        from tempsae.lm.language_model import LanguageModel
        from tempsae.lm.site import resolve

        site, tokenizer = resolve(wanted, self.context, self.dtype, self.trust_remote_code)
        model = LanguageModel(site, devices.choose(self.device), self.trust_remote_code)
        model.tokenizer = tokenizer
        return model


@dataclass(kw_only=True)
class ModelOptions(Settings):
    """How to load the model that a run was trained on."""

    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False

    def language_model(self, site: "Site") -> "LanguageModel":
        from tempsae import devices
        from tempsae.lm.language_model import LanguageModel

        return LanguageModel(site, devices.choose(self.device), self.trust_remote_code)
