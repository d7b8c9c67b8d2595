"""The options of every command that runs a language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from tempsae.settings import common
from tempsae.settings.base import About, Location, Settings

CONTEXT = 128


@dataclass(kw_only=True)
class SiteOptions(Settings):
    """Which activations to compute."""

    model: Annotated[Location | None, About("A Hub id, a folder, or a short name such as pythia-160m-deduped.")] = None
    revision: Annotated[str | None, About("The model's branch, tag or commit on the Hub, such as step1000.")] = None
    layer: Annotated[int | None, About("The block to read, counted from 0. By default two thirds of the depth.")] = None
    context: Annotated[int, About("Tokens in a sequence. Longer documents are split.", least=2)] = CONTEXT
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "auto"],
        About(
            "The precision of the language model's weights. 16 bits are refused unless they agree with float32 on the "
            "text. auto is bfloat16 on a GPU that has it, if it agrees, and else float32."
        ),
    ] = "float32"
    exact: common.Exact = False
    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False
    allow: Annotated[
        Sequence[Literal["revision", "bos", "context", "variance", "class", "dtype"]],
        About(
            "Go on despite this mismatch: another revision, bos rule or context than the SAE's, under half of the "
            "variance explained, transformers's class in place of the model's own, or a --dtype that is not shown to "
            "agree with float32. May be repeated.",
            incidental=True,
        ),
    ] = ()

    @property
    def allowed(self) -> set[str]:
        """Naming a revision is asking for it."""
        return {*self.allow, "revision"} if self.revision else {*self.allow}


@dataclass(kw_only=True)
class ModelOptions(Settings):
    """How to load the model that a run was trained on."""

    model: Annotated[
        Location | None, About("The model's folder, if it has moved. It must hold the same weights.", incidental=True)
    ] = None
    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False
