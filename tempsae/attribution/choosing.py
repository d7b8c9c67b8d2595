"""Choosing a task's features, heads and edges. Estimates shortlist them, and swaps overrule the estimates.

The estimates are cheap enough for every row, and the swaps are made on a sample. So a part's size is

    its estimate on all the rows + (its swap - its estimate on the sample) x rows / the sample's rows

That is unbiased for the swap, and is the swap itself where the sample is all the rows. A feature keeps its estimate if
the two nearly agree: that is less noisy, and it credits small features that only count together.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tempsae.attribution.parts import Anatomy, Ends, Unit
from tempsae.attribution.task import PairRow
from tempsae.lm.site import HookPoint

COUNTS = (1, 2, 3, 5, 10, 20, 50)  # of features that are swapped together
_SAMPLE = 64  # rows
_SHORTLIST = 2  # times as many as are listed
_NOTHING = 1e-4  # of the gap. What has less is not listed
_AGREEMENT = 0.02  # of the gap
_ROUTED_FEATURES, _ROUTED_HEADS = 3, 5

T = TypeVar("T")


class Chosen(NamedTuple):
    """Each from the largest down, whatever its sign."""

    ranked: dict[int, list[int]]  # each block's features, which may be more than are listed
    heads: list[Unit]
    edges: list[Ends]
    routes: list[Ends]  # to the first heads, from the first features of the block before each


class _Estimates(NamedTuple):
    """Summed over some rows."""

    heads: np.ndarray
    features: dict[int, np.ndarray]  # by block
    lengths: dict[int, np.ndarray]  # of each feature's swap


def choose(anatomy: Anatomy, rows: Sequence[PairRow], gap: float, top: int) -> Chosen:
    """`rows` are in a random order, and `gap` is their sum."""
    sample, least = rows[:_SAMPLE], _NOTHING * gap
    scale = len(rows) / len(sample)
    of_sample, of_rest = (
        _estimated(anatomy, "Estimating", sample),
        _estimated(anatomy, "Estimating more", rows[_SAMPLE:]),
    )

    # Each size starts as the part of the formula that needs no swap.
    estimates = of_sample.heads + of_rest.heads
    heads = {
        anatomy.heads[one]: estimates[one] - scale * of_sample.heads[one] for one in _first(estimates, _SHORTLIST * top)
    }
    features: dict[int, dict[int, float]] = {}
    for layer, own in of_sample.features.items():
        estimates = own + of_rest.features[layer]
        # A gradient can miss a feature altogether, so those that change most are tried too.
        tried = _first(estimates, max(_SHORTLIST * top, COUNTS[-1])) + _first(of_sample.lengths[layer], top)
        features[layer] = {one: estimates[one] - scale * own[one] for one in tried}

    for parts in anatomy.in_batches("Choosing", sample):
        for head, lost in zip(heads, parts.swap_heads(list(heads)), strict=True):
            heads[head] += scale * lost.sum()
        for layer, sizes in features.items():
            for feature, (lost, _) in zip(sizes, parts.swap_features(layer, list(sizes)), strict=True):
                sizes[feature] += scale * lost.sum()
    for layer, sizes in features.items():
        estimates = of_sample.features[layer] + of_rest.features[layer]
        sizes |= {
            one: estimates[one]
            for one in sizes
            if estimates[one] and abs(sizes[one] - estimates[one]) < _AGREEMENT * gap
        }
    ranked = {layer: _largest(sizes, least) for layer, sizes in features.items()}
    listed, first_heads = {layer: own[:top] for layer, own in ranked.items()}, _largest(heads, least)[:top]
    edges = _edges(anatomy, sample, listed, least / scale, top) if len(listed) > 1 else []
    return Chosen(ranked, first_heads, edges, _routes(anatomy, listed, first_heads))


def _estimated(anatomy: Anatomy, stage: str, rows: Sequence[PairRow]) -> _Estimates:
    def zeros() -> dict[int, np.ndarray]:
        return {layer: np.zeros(block.dictionary.features) for layer, block in anatomy.blocks.items()}

    found = _Estimates(np.zeros(len(anatomy.heads)), zeros(), zeros())
    for parts in anatomy.in_batches(stage, rows):
        found.heads[:] += parts.head_estimates()
        for layer, block in anatomy.blocks.items():
            change = parts.changes(layer)
            found.features[layer] += (change * parts.slopes(layer)).sum((0, 1)).cpu().numpy()
            found.lengths[layer] += (change.abs().sum((0, 1)) * block.decoder.norm(dim=1)).cpu().numpy()
    return found


def _edges(
    anatomy: Anatomy, rows: Sequence[PairRow], listed: dict[int, list[int]], least: float, top: int
) -> list[Ends]:
    estimates: dict[Ends, float] = defaultdict(float)
    for parts in anatomy.in_batches("Estimating edges", rows):
        for ends, estimate in parts.edge_estimates(listed):
            estimates[ends] += estimate
    sizes = dict.fromkeys(_largest(estimates, least)[: _SHORTLIST * top], 0.0)
    for parts in anatomy.in_batches("Choosing edges", rows) if sizes else ():
        for ends, trial in parts.swap_edges(list(sizes)).items():
            sizes[ends] += trial.lost.sum()
    return _largest(sizes, least)[:top]


def _routes(anatomy: Anatomy, listed: dict[int, list[int]], heads: list[Unit]) -> list[Ends]:
    found = []
    for head in heads[:_ROUTED_HEADS]:
        outputs = HookPoint(head[0], "z").order()
        earlier = [layer for layer, block in anatomy.blocks.items() if block.site.point.order() < outputs]
        found += [((layer, feature), head) for layer in earlier[-1:] for feature in listed[layer][:_ROUTED_FEATURES]]
    return found


def _first(sizes: np.ndarray, count: int) -> list[int]:
    order = np.argsort(-abs(sizes), kind="stable")[:count]
    return order[sizes[order] != 0].tolist()


def _largest(sizes: Mapping[T, float], least: float) -> list[T]:
    return sorted((name for name in sizes if abs(sizes[name]) > least), key=lambda name: -abs(sizes[name]))
