"""`run.json` of a finished run. Until then it holds only `finished` and `settings`."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from msgspec import Struct

from tempsae.artifacts.files import Checksum
from tempsae.graph.context_figures import ContextFigures
from tempsae.lm.site import Site


@dataclass(frozen=True)
class Quality:
    """The dictionary on held-out documents."""

    tokens: int  # used ones
    documents: int
    explained_variance: float | None  # about the held-out mean. None for a transcoder
    explained_variance_unmasked: float | None
    l0: float
    dead_share: float  # of features, that fire at no used token


@dataclass(frozen=True)
class BlockManifest:
    """One block of a run."""

    site: Site | None  # None for an array
    features: int
    activation: str
    k: int
    outlier_cutoff: float | None
    quality: Quality
    neuronpedia: str | None


class RunManifest(Struct, kw_only=True):
    finished: bool = True
    settings: dict[str, Any]
    width: int
    features: int
    tau: int
    activation: str
    k: int
    quality: Quality
    # What it was trained on.
    site: Site | None = None  # None for an array
    outlier_cutoff: float | None = None
    data: list[dict[str, Any]] | None = None  # a fingerprint of each source of text
    documents: int = 0
    groups: list[str] = []  # from --group-field
    # How it was fitted.
    relations: Literal["refit", "joint", "square", "circuit"]
    tokens: int | None = None
    plan: dict[str, Any] | None = None  # of stage 1
    steps: int = 0
    tokens_per_second: float | None = None
    refit_penalty: float | None = None
    doubts: list[str] = []
    neuronpedia: str | None = None  # the path of a pretrained SAE's pages
    blocks: list[BlockManifest] = []  # of a circuit. The fields above are then of the whole, or of its last block
    context: ContextFigures | None = None  # of a circuit
    files: dict[str, Checksum]  # those that make the run what it is
    added: dict[str, Checksum] = {}  # a circuit's worths, and targets that were weighed later

    @property
    def checksums(self) -> dict[str, Checksum]:
        return self.files | self.added

    def by_block(self) -> dict[int | None, BlockManifest]:
        """By layer. A run's only block is None, since its features are named without one."""
        if self.blocks:
            return {block.site.layer: block for block in self.blocks if block.site}
        return {None: BlockManifest(**{one.name: getattr(self, one.name) for one in fields(BlockManifest)})}
