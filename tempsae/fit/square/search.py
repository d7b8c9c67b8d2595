"""Local search for the acyclic M of least cost: add, drop, move and reverse edges, refitting each time."""

from functools import partial
from graphlib import TopologicalSorter
from itertools import islice

import numpy as np
from scipy.stats import poisson

from tempsae.base import progress
from tempsae.fit.square.evidence import ENOUGH, MOST_TARGETS, PRIOR_FEATURES, Column, Evidence

_TOLLS = (10.0, 4.0, 0.0)  # extra nats for each edge, in each stage
_SLACK = 20.0  # how much worse a reversal may look at first, in nats, and still be refined
_CANDIDATES = 5
_SWEEPS = 6
_GAIN = 0.05  # nats; anything less is rounding
_GUESSED = 0.05  # the least weight at which the first guess proposes an edge


class AcyclicGraph:
    """The edges out of each feature. It never holds a cycle."""

    def __init__(self, evidence: Evidence, guess: np.ndarray) -> None:
        self.evidence = evidence
        self.crowding = np.zeros(evidence.n)  # the cost of a feature's having 0, 1, 2... sources
        self.columns = [Column((), np.zeros(0), 0.0)] * evidence.n
        self.sources: list[set[int]] = [set() for _ in range(evidence.n)]
        for target, source in sorted(np.argwhere(np.abs(guess) > _GUESSED), key=lambda e: -abs(guess[*e])):
            old = self.columns[source]
            if len(old.targets) < MOST_TARGETS and not evidence.silent[target] and target not in self.upstream(source):
                weights = np.append(old.weights, guess[target, source])
                self.put(int(source), Column((*old.targets, int(target)), weights, 0.0))

    def put(self, source: int, column: Column) -> None:
        for target in self.columns[source].targets:
            self.sources[target].remove(source)
        for target in column.targets:
            self.sources[target].add(source)
        self.columns[source] = column

    def cost(self, source: int, column: Column) -> float:
        """What the column would cost, with its effect on how many sources its targets have."""
        others = np.array([len(self.sources[target] - {source}) for target in column.targets], dtype=int)
        return column.cost + float((self.crowding[others + 1] - self.crowding[others]).sum())

    def total(self) -> float:
        crowding = self.crowding[[len(sources) for sources in self.sources]].sum()
        return sum(column.cost for column in self.columns) + float(crowding)

    def learn(self) -> None:
        """Expect the graph to go on as it is: in its edges' weights, and in their number out and in."""
        self.evidence.learn(self.columns)
        n = self.evidence.n
        counts = np.bincount([len(sources) for sources in self.sources], minlength=n)
        at_random = poisson.pmf(np.arange(n), max(1, counts @ np.arange(n)) / n).clip(min=1 / n**2)
        self.crowding = -np.log(counts / at_random + PRIOR_FEATURES)

    def upstream(self, feature: int) -> set[int]:
        """The feature and its ancestors: an edge from it to one of these would close a cycle."""
        seen, waiting = {feature}, [feature]
        while waiting:
            fresh = self.sources[waiting.pop()] - seen
            seen |= fresh
            waiting += fresh
        return seen

    def matrix(self) -> np.ndarray:
        m = np.zeros((self.evidence.n, self.evidence.n))
        for source, column in enumerate(self.columns):
            m[list(column.targets), source] = column.weights
        return m

    def order(self) -> list[int]:
        return list(TopologicalSorter(dict(enumerate(self.sources))).static_order())


def search(evidence: Evidence, guess: np.ndarray) -> AcyclicGraph:
    """Start from the guess's strongest acyclic part."""
    graph = AcyclicGraph(evidence, guess)
    # Clear edges go first, so that no doubtful one can bar them by being part of a cycle.
    for stage, toll in enumerate(_TOLLS):
        if stage and evidence.n >= ENOUGH:
            graph.learn()
        evidence.learn_entries(graph.columns)
        evidence.toll = toll
        _settle(graph, f"Graph search {stage + 1} of {len(_TOLLS)}")
    return graph


def _settle(graph: AcyclicGraph, stage: str) -> None:
    n = graph.evidence.n
    for source, column in enumerate(graph.columns):
        graph.put(source, graph.evidence.fit(source, [column.targets], column)[0])
    waiting = set(range(n))
    for _ in range(_SWEEPS):
        before = [set(column.targets) for column in graph.columns]
        ancestors = [len(graph.upstream(j)) for j in range(n)]
        for done, source in enumerate(sorted(waiting), 1):
            _improve(graph, source)
            _try_afresh(graph, source)
            progress.step(stage, done, len(waiting))
        for source in sorted(waiting):
            for target in graph.columns[source].targets:
                if target in graph.columns[source].targets:
                    _try_reversing(graph, source, target)
        changed = {j for j in range(n) if before[j] != set(graph.columns[j].targets)}
        freed = {j for j in range(n) if len(graph.upstream(j)) < ancestors[j]}
        near = (before[j] | graph.sources[j] | set(graph.columns[j].targets) for j in changed)
        waiting = changed.union(freed, *near)
        if not waiting:
            return


def margin(graph: AcyclicGraph, source: int) -> list[float]:
    """For each edge out of the source, how many nats worse the column is without it."""
    column = graph.columns[source]
    return [
        graph.cost(source, other) - graph.cost(source, column)
        for other in _without_each(graph.evidence, source, column)
    ]


def _improve(graph: AcyclicGraph, source: int) -> None:
    """Change one of the source's edges at a time, for as long as that lowers the cost."""
    evidence, column = graph.evidence, graph.columns[source]
    barred = graph.upstream(source) | set(np.flatnonzero(evidence.silent).tolist())
    cost = partial(graph.cost, source)
    while True:
        targets, enough = column.targets, cost(column) - _GAIN
        options = _without_each(evidence, source, column)
        if not any(cost(option) < enough for option in options):
            fresh = _candidates(graph, source, column, barred)
            if fresh and len(targets) < MOST_TARGETS:
                options += evidence.fit(source, [(*targets, new) for new in fresh], column)
            if fresh and targets:
                weakest = min(options[: len(targets)], key=cost)
                options += evidence.fit(source, [(*weakest.targets, new) for new in fresh], column)
        best = min(options, key=cost, default=column)
        if cost(best) >= enough:
            graph.put(source, column)
            return
        column = best


def _try_afresh(graph: AcyclicGraph, source: int) -> None:
    """Rebuild the source's edges from none: several wrong edges can together imitate one right one."""
    old = graph.columns[source]
    if len(old.targets) > 1:
        graph.put(source, graph.evidence.fit(source, [()])[0])
        _improve(graph, source)
        if graph.cost(source, graph.columns[source]) >= graph.cost(source, old) - _GAIN:
            graph.put(source, old)


def _without_each(evidence: Evidence, source: int, column: Column) -> list[Column]:
    targets = column.targets
    fewer = [targets[:i] + targets[i + 1 :] for i in range(len(targets))]
    return evidence.fit(source, fewer, column) if fewer else []


def _candidates(graph: AcyclicGraph, source: int, column: Column, barred: set[int]) -> list[int]:
    """The most promising new targets: overall, next to the present ones, and among those with no source."""
    taken = barred | set(column.targets)
    scores = graph.evidence.screening_scores(source, column)
    scores[list(taken)] = -1
    near = set().union(*(graph.sources[t] | set(graph.columns[t].targets) for t in column.targets))
    ranked = np.argsort(-scores).tolist()
    groups = (ranked, (i for i in ranked if i in near), (i for i in ranked if not graph.sources[i]))
    return sorted({i for group in groups for i in islice(group, _CANDIDATES)} - taken)


def _try_reversing(graph: AcyclicGraph, source: int, target: int) -> None:
    """Let the two features trade their columns of B, which turns the edge round, if that costs less."""
    evidence = graph.evidence
    old = {feature: graph.columns[feature] for feature in (source, target)}
    others = tuple(t for t in old[source].targets if t != target)
    if evidence.silent[source] or graph.upstream(target).intersection(others):
        return
    cost = graph.total()
    inherited = tuple({*others, *old[target].targets})[:MOST_TARGETS]
    graph.put(source, evidence.fit(source, [inherited])[0])
    graph.put(target, evidence.fit(target, [(source, *others)])[0])
    if graph.total() < cost + _SLACK:
        _improve(graph, source)
        _improve(graph, target)
    if graph.total() >= cost - _GAIN:
        for feature, column in old.items():
            graph.put(feature, column)
