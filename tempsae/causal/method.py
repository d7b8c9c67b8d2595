"""What the ways to test an edge have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.causal.verdicts import LEAST_DOCUMENTS, Estimate
from tempsae.editing.engine import Engine
from tempsae.graph.edge import Mode
from tempsae.graph.keys import Link
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph

_DRIFT = 0.2  # of a stored activation. Rounding to 16 bits stays well under it.


@dataclass
class Method(ABC):
    """The model is loaded only once an edge needs it."""

    run: Run
    model: LanguageModel
    mode: Mode
    samples: int
    seed: int
    strength: float  # of steering
    batch_size: int | None = None

    @abstractmethod
    def check(self, links: Sequence[Link]) -> None:
        """Refuse a run or an edge that this method cannot test."""

    @abstractmethod
    def measure(self, links: Sequence[Link]) -> list[Estimate]:
        """What is found for one edge depends on no other."""

    def follow_up(self, graph: Graph, links: Sequence[Link], settings: dict[str, Any], listed: bool) -> dict[str, Any]:
        """Save any further evidence about tested edges. If they are a `listed` selection, return its figures."""
        return {}

    @cached_property
    def engine(self) -> Engine:
        try:
            self.model.loaded(whole=True)
        except InputError as error:  # the verdicts of a fixed text need only the blocks up to the site
            self.model.loaded()
            progress.warn(f"The whole model cannot be loaded, so the edges get no prediction. {error}")
        return Engine(self.model, self.batch_size, self.run.held_out_codes)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.run.path, self.model.site)

    def require_stored_state(self, ratios: Sequence[float]) -> None:
        """A test says nothing about the run unless its clean activations, over the stored ones, are about 1."""
        gaps = np.abs(np.subtract(ratios, 1))
        if len(gaps) >= LEAST_DOCUMENTS and (gap := np.median(gaps)) > _DRIFT:
            raise InputError(
                f"{self.model.site.model} now gives activations that differ by {gap:.0%} from those that were stored, "
                "so its edges cannot be tested. Use the version of transformers that extracted them, or extract again."
            )
