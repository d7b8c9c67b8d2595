"""A circuit's features are its runs' features, so it keeps what `probe` and `explain` found of them there."""

from collections.abc import Sequence

from tempsae.graph.keys import node_name
from tempsae.runs.graph import Graph
from tempsae.runs.tables import Row


def inherit_labels(circuit: Graph, runs: Sequence[Graph]) -> None:
    """A feature that has a card in the circuit already is left as it is."""
    for run in runs:
        layer, known = run.run.require_site("circuit").layer, circuit.table("cards", "features").latest()
        tables = run.tables("features")
        for name in sorted(tables, key="cards".__eq__):  # the cards last, so that a kill leaves nothing half taken
            is_cards = name == "cards"
            rows = [
                Row(key, {} if is_cards else {"from": "its run"}, values | ({"layer": layer} if is_cards else {}))
                for feature, values in tables[name].latest().items()
                if (key := node_name(layer, int(feature))) not in known
            ]
            circuit.table(name, "features").put(rows)
