"""What to call each feature of a run, and where to read more about it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from urllib.parse import quote

from tempsae.edges import Edge, Feature
from tempsae.features.label_files import read_labels
from tempsae.runs.cards import read_cards
from tempsae.runs.folder import Run
from tempsae.runs.saved import Saved, selection_names
from tempsae.settings.base import Location


class Names:
    """The user's labels, over those of the features' cards, over those in any selection's result of `probe`."""

    def __init__(self, run: Run, labels: Location | None) -> None:
        self.given = read_labels(labels, run.manifest.features, run.manifest.neuronpedia)
        self.cards = read_cards(run)
        self._run = run

    @cached_property
    def probed(self) -> dict[int, Feature]:
        """The run's own selection has the last word."""
        results = (Saved(self._run, name).result("probe") for name in (*selection_names(self._run), None))
        return {feature.id: feature for result in results if result for feature in result.features}

    def automatic(self, feature: int) -> str | None:
        if (card := self.cards.get(feature)) and card.label:
            return card.label
        return self.probed[feature].label if feature in self.probed else None

    def label(self, feature: int) -> str | None:
        return self.given.get(feature) or self.automatic(feature)

    def link(self, feature: int) -> str | None:
        """The feature's Neuronpedia page. The SAE's own files supply the path, so it is quoted."""
        if not (page := self._run.manifest.neuronpedia):
            return None
        return f"https://www.neuronpedia.org/{quote(str(page), errors='replace')}/{feature}"

    def on(self, edges: Iterable[Edge]) -> list[Edge]:
        return [
            replace(edge, source_label=self.label(edge.source), target_label=self.label(edge.target)) for edge in edges
        ]
