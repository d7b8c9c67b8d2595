"""`show`: look up features and pairs. It writes nothing, and needs neither the model nor the store."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from tempsae.base import progress
from tempsae.graph.edge import Relay
from tempsae.graph.features import FeatureCard
from tempsae.graph.keys import Pair
from tempsae.graph.options import SelectionName
from tempsae.reporting.results import AggregateResult
from tempsae.settings import common
from tempsae.settings.base import About, Features
from tempsae.settings.registry import command


@dataclass
class ShowSettings(SelectionName):
    run: common.Run
    _: KW_ONLY
    feature: Annotated[Features, About("Show this feature and its edges. May be repeated.", least=0)] = ()
    edge: Annotated[
        Sequence[str], About("Show this pair's weight by lag, its evidence and its passages. May be repeated.")
    ] = ()
    search: Annotated[str | None, About("Find features by token, label, id or passage.", verbatim=True)] = None
    top: Annotated[int, About("The most features to find, and a feature's edges of each kind.", least=1)] = 10
    labels: common.Labels = None

    def check(self) -> None:
        self.pairs()

    def pairs(self) -> list[Pair]:
        return list(map(Pair.parse, self.edge))


@dataclass
class ShowResult(AggregateResult):
    """`edges` are those asked for, and then those into and out of `features`. With no request, the selection's."""

    features: list[FeatureCard]
    weights: dict[str, list[float]]  # of each pair asked for, as SOURCE:TARGET, at lags 0 to tau
    responses: dict[str, list[float]] = field(default_factory=dict)  # the same by every path, where a run has those
    relays: dict[str, list[Relay]] = field(default_factory=dict)  # of each delayed edge asked for, by its key

    def summary(self) -> str:
        return f"{len(self.features):,} features, with {super().summary()}"


@command(
    "show",
    ShowSettings,
    "runs/gpt2 --search '('",
    "runs/gpt2 --feature 12",
    "runs/gpt2 --edge 12:34",
    in_recipes=False,
    uses_torch=False,
)
def show(settings: ShowSettings) -> ShowResult:
    """Find features by token, label or id, and show any feature or pair."""
    from tempsae.features import lookup
    from tempsae.features.search import search

    name, pairs = settings.name, settings.pairs()
    graph = lookup.labelled_graph(settings.run, settings.labels, name)
    run, nodes = graph.run, list(map(graph.nodes.number, settings.feature))
    if run.site and not graph.cards:
        progress.note(f"`tempsae probe {run.path}` gives every feature a label and passages.")
    if settings.search is not None:
        selected = {node for key in graph.known_keys(name) for node in graph.nodes.key(key)[:2]}
        if len(found := search(graph, settings.search, selected)) > settings.top:
            progress.note(
                f"{len(found):,} features match, and the best {settings.top} are shown. Raise --top for more."
            )
        nodes = list(dict.fromkeys(nodes + found[: settings.top]))

    edges = asked = lookup.named_edges(graph, pairs, name) if pairs else []
    if nodes:
        edges = asked + graph.edges(lookup.links_of(graph, nodes, settings.top, name))
    elif not pairs and settings.search is None:
        from tempsae.evidence.selection import shown_edges

        edges = shown_edges(graph, name)
    once = {edge.key: edge for edge in edges} | {edge.key: edge for edge in asked}
    pairs_asked = {f"{edge.source_name}:{edge.target_name}": graph.nodes.key(edge.key) for edge in asked}
    response = run.weights.response if asked else None
    for doubt in run.weights.doubts if asked else ():
        progress.note(doubt)
    return ShowResult(
        path=run.path,
        edges=list(once.values()),
        direction=run.direction,
        features=list(map(graph.card, nodes)),
        weights=dict(zip(pairs_asked, run.weights.by_lag(list(pairs_asked.values())).tolist(), strict=True)),
        responses={pair: response.by_lag(*key[:2]) for pair, key in pairs_asked.items()} if response else {},
        relays={edge.key: lookup.relays(graph, edge) for edge in asked if edge.total_effect is not None},
    )
