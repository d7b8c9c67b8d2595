"""All that `intervene` does with a circuit's edges: their ablation, and then what they mean for the prediction."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tempsae.artifacts import files
from tempsae.base import progress
from tempsae.base.chunks import chunked
from tempsae.causal.experiment import GROUP_TRIALS
from tempsae.circuits import context, families
from tempsae.circuits.ablation import Ablation
from tempsae.circuits.cut import CutModel, spread_sample
from tempsae.circuits.through import Through, through_targets
from tempsae.graph.keys import Link
from tempsae.runs.graph import Graph
from tempsae.settings.common import SEED


class CircuitTest(Ablation):
    def follow_up(self, graph: Graph, links: Sequence[Link], settings: dict[str, Any], listed: bool) -> dict[str, Any]:
        if (figures := self.run.manifest.context) is None:
            progress.note(
                "This circuit has no worths, so its edges get no families. `tempsae circuit` again adds them."
            )
            return {}
        known = graph.table("through", "work").made_with(settings)
        if set(graph.keys(links)) - known.keys() and not self.engine.model.is_whole:
            return {}
        for group in chunked(links, lambda _: self.samples, GROUP_TRIALS):
            self._add_through(graph, group, settings)
        self._add_families(graph)
        if not (listed and links and figures.explained is not None):
            return {}
        made_with = {"sample_size": figures.sample_size}
        key = f"{files.fingerprint(graph.keys(links))} listed"  # a selection's identity
        return graph.table("figures", "work").once(key, made_with, partial(self._listed, links))

    def _add_through(self, graph: Graph, links: Sequence[Link], settings: dict[str, Any]) -> None:
        def measure(keys: list[str]) -> dict[str, Through]:
            return dict(zip(keys, through_targets(self, graph.links(keys)), strict=True))

        rows = {}
        for key, saved in graph.table("through", "work").fill(graph.keys(links), settings, measure).items():
            found = files.as_record(saved, Through, self.run.path / "work")
            rows[key] = {
                "through_kl": found.kl,
                "through_kl_low": found.kl_low,
                "through_kl_high": found.kl_high,
                "through_predicts": list(map(self.vocabulary.spelled, found.predicts)),
            }
        graph.table("through").add(settings, rows)

    def _add_families(self, graph: Graph) -> None:
        """Among all the edges that have been tested, so that a number means the same in every selection."""
        through = graph.table("through", "work").latest()
        links, raised = graph.links(through), [dict(row["raised"]) for row in through.values()]
        if links:
            echoes = families.echoes(self.run.training_codes, [link.source for link in links], raised)
            numbers = families.numbered(list(map(families.Mechanism, graph.edges(links), raised, echoes)))
            rows = {key: {"family": number} for key, number in zip(through, numbers, strict=True)}
            graph.table("families").add({}, rows, overwrite=True)

    def _listed(self, links: Sequence[Link]) -> dict[str, float]:
        figures = self.run.manifest.context
        assert figures
        text = spread_sample(self.run.held_out_codes, figures.sample_size, self.run.manifest.settings.get("seed", SEED))
        model = CutModel(self.engine.model, list(self.blocks.values()))
        return context.of_listed(model, self.engine, text, figures, self.run.nodes, links)
