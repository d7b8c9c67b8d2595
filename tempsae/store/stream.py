"""The source of `train --model`, which keeps no activations."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tempsae.base import progress
from tempsae.base.ranks import Ranks
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import Site
from tempsae.settings.training import TrainSettings
from tempsae.store.from_text import Extraction, choose_text
from tempsae.store.reader import LiveStore
from tempsae.store.split import HELD_OUT_SHARE, HELD_OUT_TOKENS


class Stream:
    """Activations that are computed during training. The run keeps the token ids, so it can shuffle and resume."""

    def __init__(self, settings: TrainSettings, ranks: Ranks, find_model: Callable[[], LanguageModel]) -> None:
        """Enough text for --tokens in one epoch after some is held out. Writes nothing."""
        if wanted := settings.tokens:
            wanted += min(HELD_OUT_TOKENS, round(wanted * HELD_OUT_SHARE / (1 - HELD_OUT_SHARE)))
        text, limit = choose_text(settings, wanted, ranks)
        if text.from_stdin:
            progress.note(
                "Standard input cannot be read twice, so this run resumes only if the same text is piped in again."
            )
        self.model = find_model()
        self.width = self.model.site.width
        self.extraction = Extraction(self.model, text, limit, ids_only=True)
        if not settings.overwrite:
            earlier = [Path(settings.out, "text")] if settings.out else sorted(Path("runs").glob("*/text"))
            self.extraction.follow(earlier, any_dtype=settings.dtype == "auto")
        self.sample = self.extraction.sample

    @property
    def site(self) -> Site:
        return self.model.site

    @property
    def identity(self) -> dict[str, Any]:
        return {f"stream.{name}": value for name, value in self.extraction.settings.items()}

    def write(self, run: Path) -> None:
        self.extraction.write(run / "text", (0, 1), overwrite=False)

    def read(self, run: Path) -> LiveStore:
        store = LiveStore(run / "text", self.model)
        self.extraction.speed_up(stored=store.site)
        return store
