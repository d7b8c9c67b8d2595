"""The runs that `attribute` is given, and what their corpus says of a task's features and edges."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tempsae.attribution.records import TaskEdge, TaskFeature
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.circuits.members import in_order
from tempsae.features.lookup import labelled_graph, named_edges
from tempsae.graph.keys import Key, Pair
from tempsae.model.block import Block
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.settings.base import Location

_PASSAGES = 3  # of a feature


class Corpus:
    """Of one run, of runs at several blocks, or of a circuit."""

    def __init__(self, locations: Sequence[Location], labels: Location | None = None) -> None:
        graphs = [labelled_graph(location, labels) for location in locations]
        runs = [graph.run for graph in graphs]
        self.circuit = next((run for run in runs if len(run.blocks) > 1), None)
        if self.circuit and len(runs) > 1:
            raise InputError(f"{self.circuit.path} is a circuit, which holds its own blocks. Give it alone.")
        for run in runs:
            run.require_site("attribute")
            for dictionary in run.dictionaries.values():
                dictionary.require_autoencoder("`attribute`")
        self.runs = in_order(runs) if len(runs) > 1 else runs
        self.site = replace(self.runs[-1].require_site("attribute"), centred=False)  # each block centres for itself
        self._sites: dict[int, tuple[Graph, int | None]] = {}  # by block: its graph, and the name of its site there
        for graph in sorted(graphs, key=lambda graph: self.runs.index(graph.run)):
            for site in graph.nodes.sizes:
                self._sites[graph.run.require_site("attribute").layer if site is None else site] = graph, site

    def blocks(self, device: torch.device) -> list[Block]:
        return [graph.run.block(site, device) for graph, site in self._sites.values()]

    def _node(self, layer: int, feature: int) -> tuple[Graph, int]:
        graph, site = self._sites[layer]
        return graph, graph.nodes.first(site) + feature

    def describe(self, features: list[TaskFeature], edges: list[TaskEdge]) -> None:
        for feature in features:
            graph, node = self._node(feature.layer, feature.id)
            card = graph.card(node)
            feature.label, feature.label_score, feature.fired = graph.label(node), card.label_score, card.fired
            feature.contexts, feature.link = card.contexts[:_PASSAGES], graph.link_to_neuronpedia(node)
        labels = {feature.name: feature.label for feature in features}
        for edge in edges:
            edge.source_label, edge.target_label = labels[edge.source_name], labels[edge.target_name]
        for path in dict.fromkeys(graph.run.path for graph, _ in self._sites.values() if not graph.cards):
            progress.note(f"`tempsae probe {path}` gives every feature a label and passages.")
        if edges and not self.circuit:
            progress.note("To test these edges on the corpus, join the runs with `tempsae circuit`, and give that.")

    def judge(self, edges: list[TaskEdge], test: Callable[[list[str]], object]) -> None:
        """Give each edge its evidence from the circuit. `test` is handed the keys that have no verdict there yet."""
        if not (self.circuit and edges):
            return
        keys = [self.circuit.nodes.key_name(self._key(self.circuit, edge)) for edge in edges]
        tested = Graph(self.circuit).table("ablate").latest()
        if untested := [key for key in keys if key not in tested]:
            test(untested)
        with progress.listen(lambda event: None):  # that the circuit gives an edge no weight is a result here
            found = {one.key: one for one in named_edges(Graph(self.circuit), list(map(Pair.parse, keys)), None)}
        for edge, key in zip(edges, keys, strict=True):
            edge.corpus = found[key]

    def _key(self, circuit: Run, edge: TaskEdge) -> Key:
        """The circuit's own edge, if one covers the task's lag. Otherwise, just that lag."""
        source, target = map(circuit.nodes.number, (edge.source_name, edge.target_name))
        lag = min(edge.lag, circuit.manifest.tau)
        own = circuit.circuit.keys_of(source, target)
        return next((key for key in own if key.lag_low <= lag <= key.lag_high), Key(source, target, lag, lag))
