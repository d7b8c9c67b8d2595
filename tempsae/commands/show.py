"""`show`: look up features and pairs. It writes nothing, and needs neither the model nor the store."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from tempsae import progress
from tempsae.edges import AggregateResult, FeatureCard
from tempsae.registry import command
from tempsae.settings import common
from tempsae.settings.base import About
from tempsae.settings.selection import Pair, SelectionName


@dataclass
class ShowSettings(SelectionName):
    run: common.Run
    _: KW_ONLY
    feature: Annotated[Sequence[int], About("Show this feature and its edges. May be repeated.", least=0)] = ()
    edge: Annotated[
        Sequence[str], About("Show this pair's weight by lag, its evidence and its passages. May be repeated.")
    ] = ()
    search: Annotated[str | None, About("Find features by token, label or id.", verbatim=True)] = None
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
    from tempsae.features.lookup import Lookup
    from tempsae.runs.folder import Run

    run, pairs = Run(settings.run), settings.pairs()
    run.require_features(*settings.feature)
    lookup = Lookup(run, settings.name, settings.labels)
    found = lookup.search(settings.search) if settings.search is not None else []
    if len(found) > settings.top:
        progress.note(f"{len(found):,} features match, and the best {settings.top} are shown. Raise --top for more.")
    features = list(dict.fromkeys([*settings.feature, *found[: settings.top]]))
    edges = lookup.pairs(pairs) + [edge for feature in features for edge in lookup.edges_of(feature, settings.top)]
    if not (pairs or features or settings.search is not None):
        edges = lookup.selection()
    once = {edge.key: edge for edge in reversed(edges)}
    return ShowResult(
        run.path,
        lookup.names.on(once[key] for key in dict.fromkeys(edge.key for edge in edges)),
        run.direction,
        list(map(lookup.card, features)),
        {f"{pair.source}:{pair.target}": run.relations.by_lag(pair.source, pair.target) for pair in pairs},
    )
