"""The options of `train`, which the solvers read too."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from tempsae.base.errors import InputError
from tempsae.settings import common
from tempsae.settings.base import About, Location, decisive
from tempsae.settings.model import SiteOptions
from tempsae.settings.text import GroupedTextOptions

STREAM_OPTIONS = decisive(SiteOptions, GroupedTextOptions)  # with which `train` runs the model, and reads no store
_ADAM_OPTIONS = ("lr", "weight_decay", "batch_size", "settle", "shortlist", "checkpoint_every", "wandb")
_JOINT_OPTIONS = ("topk", "alpha", "beta", "gamma", *_ADAM_OPTIONS)


@dataclass
class TrainSettings(SiteOptions, GroupedTextOptions):
    always_recorded = (
        "latents topk tau alpha beta gamma lr weight_decay tokens batch_size seed solver refit refit_penalty "
        "refit_tokens sae keep"
    )

    store: Annotated[
        Location | None,
        About(
            "A store's folder, or - to read its path from standard input. Without one, give --model.", incidental=True
        ),
    ] = None
    _: KW_ONLY
    latents: Annotated[
        int | None, About("Features. By default four for each dimension, or one with --solver ica.", least=1)
    ] = None
    topk: Annotated[int, About("Features active at each token. 0 gives dense signed codes.", least=0)] = 25
    tau: Annotated[int, About("The longest lag, in tokens.", least=1)] = 20
    alpha: Annotated[float, About("Weight of the noise term. 0 trains a plain autoencoder.", least=0)] = 0.1
    beta: Annotated[float, About("Weight of the L1 term on B and M in stage 1.", least=0)] = 0.01
    gamma: Annotated[
        float | None, About("Weight of the L1 term on the codes. By default 0, or 0.01 with --topk 0.", least=0)
    ] = None
    lr: Annotated[float | None, About("Adam's peak learning rate. By default set by the width.", least=1e-12)] = None
    weight_decay: Annotated[float, About("Adam's decoupled weight decay.", least=0)] = 0.0
    tokens: Annotated[
        int | None,
        About("Tokens to see, over several epochs if need be. By default set by the store and --latents.", least=1),
    ] = None
    batch_size: Annotated[
        int | None,
        About("Tokens in a step, over all processes. By default set by the run's length.", least=1),
    ] = None
    settle: Annotated[
        bool, About("Train so that features recur under another seed. --no-settle trains as the paper's recipes do.")
    ] = True
    seed: common.Seed = common.SEED
    solver: Annotated[
        Literal["adam", "ica"], About("adam trains a sparse dictionary; ica solves the square linear case.")
    ] = "adam"
    refit: Annotated[bool, About("Refit B and M by a lasso on the frozen dictionary.")] = True
    refit_penalty: Annotated[
        float | None,
        About("The refit's lasso penalty, as a correlation. By default set by the number of tokens.", least=1e-6),
    ] = None
    refit_tokens: Annotated[
        int, About("The most training tokens whose codes the run keeps and refits on.", least=1)
    ] = 5_000_000
    sae: Annotated[Location | None, About("Freeze this SAE (a folder or RELEASE:ID) and fit only B and M.")] = None
    keep: Annotated[int | None, About("Relate only the SAE's N most frequent features.", least=1)] = None
    shortlist: Annotated[
        Literal["fastest", "float32", "bfloat16", "int8"],
        About("The numbers in which a CPU shortlists each token's features. By default timed.", incidental=True),
    ] = "fastest"
    checkpoint_every: Annotated[int, About("Steps between checkpoints.", least=1, incidental=True)] = 200
    wandb: Annotated[str | None, About("Also log to this Weights & Biases project.", incidental=True)] = None
    out: common.Out = None
    overwrite: common.Overwrite = False

    def check(self) -> None:
        if self.store:
            self.refuse_changed(STREAM_OPTIONS, "when training from a store")
        elif not (self.model or self.sae):
            raise InputError("Nothing to train on. Give a STORE from `tempsae extract`, or --model NAME.")
        elif self.tau >= self.context:
            raise InputError(f"--tau {self.tau} is not below --context {self.context}. Lower --tau.")
        if self.sae:
            self.refuse_changed((*_JOINT_OPTIONS, "latents", "solver", "refit", "seed"), "on a frozen SAE")
            if self.tokens and self.refit_tokens != self.tokens:
                self.refuse_changed(("refit_tokens",), "beside --tokens on a frozen SAE")
                self.refit_tokens = self.tokens  # the refit is all that sees any
        elif self.solver == "ica":
            self.refuse_changed((*_JOINT_OPTIONS, "keep", "refit", "refit_penalty"), "with --solver ica")
        else:
            self.refuse_changed(("keep",), "without --sae")
            if self.latents is not None and self.topk > self.latents:
                raise InputError(
                    f"--topk {self.topk} is above --latents {self.latents}. Lower --topk or raise --latents."
                )
            if not self.refit:
                self.refuse_changed(("refit_penalty",), "with --no-refit")
