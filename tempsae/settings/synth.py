"""Settings of `synth`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from tempsae.settings import common
from tempsae.settings.base import About, Settings


@dataclass
class SynthSettings(Settings):
    _: KW_ONLY
    dim: Annotated[int, About("Observed dimensions. 3 is the paper's fixed system.", least=2)] = 64
    seed: common.Seed = common.SEED
    solver: Annotated[Literal["ica", "adam"], About("Our solver, or the paper's training.")] = "ica"
    min_mcc: Annotated[float | None, About("Fail below this MCC.", least=0, most=1, incidental=True)] = None
    out: common.Out = None
    overwrite: common.Overwrite = False
