"""A few trials of an edge, in the form in which its heads and its prediction are measured, whatever the edit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tempsae.base import progress
from tempsae.lm.branches import Branches, Fork, Pack
from tempsae.lm.site import Point
from tempsae.lm.tracing import Change


class Case(NamedTuple):
    edge: int  # the edge's number
    trial: int  # the number by which `Edit` knows it
    fork: Fork
    sources: np.ndarray  # the positions at which the source fires
    targets: np.ndarray  # those at which the target does, with the edit or without
    reach: np.ndarray  # those that lie within the edge's lags


# From some trials, and the origin of an arm of each in a pass (see `Pack`), to the edits of their sources there.
Edit = Callable[[list[int], np.ndarray], Mapping[Point, Change]]


def packed(branches: Branches, cases: Sequence[Case], arms: int, stage: str) -> Iterator[tuple[Pack, list[Case]]]:
    """Each pass, with its cases."""
    packs = branches.packs([case.fork for case in cases], arms)
    for pack in progress.counted(stage, packs, len(cases), lambda pack: len(pack.forks)):
        yield pack, [cases[index] for index in pack.forks]


def places(pack: Pack, arm: int, positions: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Given positions for each of the pack's forks: where each lies in this arm, and the fork that it belongs to."""
    fork = np.arange(len(positions)).repeat([len(own) for own in positions])
    return pack.origins[fork, arm] + np.concatenate(positions).astype(np.int64), fork
