"""Answering questions about a run from what it has saved. Nothing here writes."""

from collections.abc import Sequence

import numpy as np

from tempsae.base import progress
from tempsae.features.label_files import read_labels
from tempsae.graph.edge import Edge, Relay
from tempsae.graph.keys import Key, Link, Pair
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.runs.tables import Values
from tempsae.settings.base import Location

_RELAYS, _LEAST_RELAYED = 5, 0.05  # the most that are named, and the least share of one


def labelled_graph(location: Location, labels: Location | None, name: str | None = None) -> Graph:
    """With the user's own labels, if a file of them is given. It must have the selection `name`."""
    run = Run(location)
    graph = Graph(run, read_labels(labels, run.manifest.features, run.manifest.neuronpedia, run.nodes))
    graph.require_selection(name)
    return graph


def links_of(graph: Graph, nodes: list[int], count: int, name: str | None) -> list[Link]:
    """For each node, its edges that are selected or were tested, and then its `count` strongest others."""
    known, strongest = graph.links(graph.known_keys(name)), graph.run.weights.neighbours(nodes, count)
    pairs = set(map(_band, known))
    links = []
    for node in nodes:
        links += [link for link in known if node in (link.source, link.target)]
        links += [link for link in strongest[node] if _band(link) not in pairs]
    return links


def _band(link: Link) -> tuple[int, ...]:
    """A pair has one edge of each kind, and in a circuit one more from lag 2."""
    return link.source, link.target, min(link.lag_low, 1 if link.share is None else 2)


def named_edges(graph: Graph, pairs: Sequence[Pair], name: str | None) -> list[Edge]:
    """With their held-out evidence and passages, which are worked out now unless they are saved."""
    from tempsae.base.torch_defaults import torch_defaults
    from tempsae.evidence import held_out, selection
    from tempsae.features.examples import held_out_passages

    run = graph.run
    rows: dict[Key, Values] = {}
    with torch_defaults():
        links = selection.named(graph, pairs, name=name)
        sources = {"counts": held_out.count_rows, "held-out": held_out.held_out_rows}
        for table, compute in (sources | {"passages": held_out_passages} if run.site else sources).items():
            saved = graph.table(table).latest()
            missing = [link for link, key in zip(links, graph.keys(links), strict=True) if key not in saved]
            if table == "held-out":
                missing = _with_their_selection(graph, missing, name)
            for link, row in zip(missing, compute(run, missing) if missing else (), strict=True):
                if graph.nodes.key_name(link.key) not in saved:
                    rows[link.key] = rows.get(link.key, {}) | row
    edges = graph.edges(links, [rows.get(link.key, {}) for link in links])
    for link, edge in zip(links, edges, strict=True):
        if not edge.weighed:
            remedy = graph.not_weighed(link.target) or ""
            progress.note(f"The run did not weigh {edge.key}, so its having no weight says nothing. {remedy}".strip())
        elif not edge.weight:
            progress.note(f"The run gives {edge.key} no weight at those lags.")
    return edges


def relays(graph: Graph, edge: Edge) -> list[Relay]:
    """The other features from which the most of an edge's total effect reaches its target."""
    if not (edge.total_effect and (response := graph.run.weights.response)):
        return []
    key = graph.nodes.key(edge.key)
    shares = response.parts(*key) / edge.total_effect
    shares[[key.source, key.target]] = 0
    largest = np.argsort(-np.abs(shares), kind="stable")[:_RELAYS].tolist()
    named = (node for node in largest if abs(shares[node]) >= _LEAST_RELAYED)
    return [Relay(graph.nodes.name(node), graph.label(node), float(shares[node])) for node in named]


def _with_their_selection(graph: Graph, links: list[Link], name: str | None) -> list[Link]:
    """A selected edge is corrected over its whole selection, as `eval` would."""
    keys, selection = graph.keys(links), graph.selection(name)
    if selection is None or not set(keys) & set(selection.keys):
        return links
    return graph.links(dict.fromkeys(keys + selection.keys))
