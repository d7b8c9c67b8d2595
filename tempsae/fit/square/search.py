"""Local search for the acyclic M of least cost: add, drop, move and reverse edges, refitting each time."""

from graphlib import TopologicalSorter

import numpy as np

from tempsae import progress
from tempsae.fit.square.evidence import Column, Evidence

MOST_TARGETS = 24
_CANDIDATES = 6
_SWEEPS = 6
_GAIN = 0.05  # nats; anything less is rounding
_GUESSED = 0.05  # the least weight at which the first guess proposes an edge


class Graph:
    """The edges out of each feature. It never holds a cycle."""

    def __init__(self, evidence: Evidence, guess: np.ndarray) -> None:
        self.evidence, self.guess = evidence, guess
        self.columns = [Column((), np.zeros(0), 0.0)] * evidence.n
        self.sources: list[set[int]] = [set() for _ in range(evidence.n)]
        for target, source in sorted(np.argwhere(np.abs(guess) > _GUESSED), key=lambda e: -abs(guess[*e])):
            old = self.columns[source]
            if len(old.targets) < MOST_TARGETS and target not in self.upstream(source):
                weights = np.append(old.weights, guess[target, source])
                self.put(int(source), Column((*old.targets, int(target)), weights, 0.0))
        for source, column in enumerate(self.columns):
            self.put(source, evidence.fit(source, [column.targets], column)[0])

    def put(self, source: int, column: Column) -> None:
        for target in self.columns[source].targets:
            self.sources[target].remove(source)
        for target in column.targets:
            self.sources[target].add(source)
        self.columns[source] = column

    def upstream(self, feature: int) -> set[int]:
        """The feature and its ancestors: an edge from it to one of these would close a cycle."""
        seen, waiting = {feature}, [feature]
        while waiting:
            fresh = self.sources[waiting.pop()] - seen
            seen |= fresh
            waiting += fresh
        return seen

    def matrix(self) -> np.ndarray:
        m = np.zeros_like(self.guess, dtype=np.float64)
        for source, column in enumerate(self.columns):
            m[list(column.targets), source] = column.weights
        return m

    def order(self) -> list[int]:
        return list(TopologicalSorter(dict(enumerate(self.sources))).static_order())


def search(evidence: Evidence, guess: np.ndarray) -> Graph:
    graph = Graph(evidence, guess)
    waiting = set(range(evidence.n))
    for sweep in range(_SWEEPS):
        before = [set(column.targets) for column in graph.columns]
        for done, source in enumerate(sorted(waiting), 1):
            _improve(graph, source)
            progress.step(f"Graph search {sweep + 1}", done, len(waiting))
        for source in sorted(waiting):
            for target in graph.columns[source].targets:
                if target in graph.columns[source].targets:
                    _try_reversing(graph, source, target)
        changed = {j for j in range(evidence.n) if before[j] != set(graph.columns[j].targets)}
        waiting = changed.union(
            *(before[j] | graph.sources[j] | set(graph.columns[j].targets) for j in changed)
        )
    return graph


def margin(graph: Graph, source: int) -> list[float]:
    """For each edge out of the source, how many nats worse the column is without it."""
    column = graph.columns[source]
    return [other.cost - column.cost for other in _without_each(graph.evidence, source, column)]


def _improve(graph: Graph, source: int) -> None:
    """Change one of the source's edges at a time, for as long as that lowers the cost."""
    evidence, column = graph.evidence, graph.columns[source]
    barred = graph.upstream(source)
    while True:
        targets = column.targets
        options = _without_each(evidence, source, column)
        if not any(option.cost < column.cost - _GAIN for option in options):
            fresh = _candidates(graph, source, column, barred)
            if fresh and len(targets) < MOST_TARGETS:
                options += evidence.fit(source, [(*targets, new) for new in fresh], column)
            if fresh and targets:
                weakest = min(options[: len(targets)], key=lambda option: option.cost)
                options += evidence.fit(source, [(*weakest.targets, new) for new in fresh], column)
        best = min(options, key=lambda option: option.cost, default=column)
        if best.cost >= column.cost - _GAIN:
            graph.put(source, column)
            return
        column = best


def _without_each(evidence: Evidence, source: int, column: Column) -> list[Column]:
    targets = column.targets
    fewer = [targets[:i] + targets[i + 1 :] for i in range(len(targets))]
    return evidence.fit(source, fewer, column) if fewer else []


def _candidates(graph: Graph, source: int, column: Column, barred: set[int]) -> list[int]:
    """The most promising new targets, and the neighbours of the present ones, which resemble them."""
    taken = barred | set(column.targets)
    promise = graph.evidence.promise(source, column)
    promise[list(taken)] = -1
    near = set().union(*(graph.sources[t] | set(graph.columns[t].targets) for t in column.targets))
    best = np.argsort(-promise)[:_CANDIDATES].tolist()
    return sorted({*best, *sorted(near, key=lambda i: -promise[i])[:_CANDIDATES]} - taken)


def _try_reversing(graph: Graph, source: int, target: int) -> None:
    """Let the two features trade their columns of B, which turns the edge round, if that costs less."""
    evidence = graph.evidence
    old = {feature: graph.columns[feature] for feature in (source, target)}
    others = tuple(t for t in old[source].targets if t != target)
    if any(t in graph.upstream(target) for t in others):
        return
    cost = old[source].cost + old[target].cost
    inherited = tuple({*others, *old[target].targets})[:MOST_TARGETS]
    graph.put(source, evidence.fit(source, [inherited])[0])
    graph.put(target, evidence.fit(target, [(source, *others)])[0])
    if graph.columns[source].cost + graph.columns[target].cost < cost + SLACK:
        _improve(graph, source)
        _improve(graph, target)
    if graph.columns[source].cost + graph.columns[target].cost >= cost - _GAIN:
        for feature, column in old.items():
            graph.put(feature, column)


SLACK = 20
