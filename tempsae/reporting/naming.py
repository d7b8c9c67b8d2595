"""What to call each feature of a run, and where to read more about it."""

from collections.abc import Iterable
from dataclasses import replace
from urllib.parse import quote

from tempsae.edges import Edge
from tempsae.reporting.labels import read_labels
from tempsae.runs.folder import Run
from tempsae.runs.saved import Saved
from tempsae.settings.base import Location


class Names:
    """The user's labels over `probe`'s."""

    def __init__(self, run: Run, labels: Location | None) -> None:
        self.given = read_labels(labels, run.manifest.features, run.manifest.neuronpedia)
        probe = Saved(run).result("probe")
        self.automatic = {feature.id: feature.label for feature in probe.features} if probe else {}
        self._neuronpedia = run.manifest.neuronpedia

    def label(self, feature: int) -> str | None:
        return self.given.get(feature, self.automatic.get(feature))

    def link(self, feature: int) -> str | None:
        """The feature's Neuronpedia page. The SAE's own files supply the path, so it is quoted."""
        if not self._neuronpedia:
            return None
        return f"https://www.neuronpedia.org/{quote(str(self._neuronpedia), errors='replace')}/{feature}"

    def on(self, edges: Iterable[Edge]) -> list[Edge]:
        return [
            replace(edge, source_label=self.label(edge.source), target_label=self.label(edge.target)) for edge in edges
        ]
