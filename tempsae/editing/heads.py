"""Which attention heads carry an edit from its tokens to later ones, and whether by key or by value.

1. Run the edit in one arm. In two more, give every attention layer that arm's keys, or its values, at the edited
   tokens. Note each head's output z at the other tokens, and then put the clean output back, so that no layer
   disturbs the next.
2. A head's effect is (clean z - swapped z) . (the target's gradient with respect to z). Its share is that over the
   effect of the edit. Heads that share keys and values still have their own outputs, so each gets its own share.
3. Check the top head by really swapping it, and reading the target.

Heads in a chain each carry the same effect, so shares may add up to more than 1.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tempsae.base import devices, progress
from tempsae.editing.attention import OnOutputs, OnStates, Via
from tempsae.editing.branches import Fork, Pack
from tempsae.editing.changes import Edit
from tempsae.editing.engine import Engine
from tempsae.graph.edge import Head
from tempsae.kernels.sparse_backward import SparseBackward
from tempsae.lm.site import HookPoint

LEAST_SHARE = 0.05
MOST_HEADS = 5
_VIA: tuple[Via, ...] = ("key", "value")
_TRUNK, _EDITED, _SWAPPED = 0, 1, 2  # the arms. The first pass swaps keys in arm 2 and values in arm 3
_CLEAN = 4  # like the trunk, but with gradients of its own


class Case(NamedTuple):
    """One trial of an edge."""

    edge: int  # the edge's number
    sequence: np.ndarray
    edit: Edit  # of the source, at the tokens where it fires
    targets: np.ndarray  # the positions at which it changes the target

    @property
    def sources(self) -> np.ndarray:
        return np.unique(np.concatenate([change.positions for change in self.edit]))

    @property
    def span(self) -> np.ndarray:
        return np.arange(self.sources[0], max(self.sources[-1], self.targets.max()) + 1)


class Heads:
    """For edits that begin at `source`, and targets at a later point."""

    def __init__(self, engine: Engine, source: HookPoint, target: HookPoint) -> None:
        self._engine, self._target = engine, target
        between = source.attention_until(target)
        self._counts = engine.attention.heads(between)
        self.why_not = engine.attention.why_not(between)
        if self.why_not:
            progress.warn(self.why_not)

    def carrying(self, cases: Sequence[Case], slopes: Tensor) -> list[list[Head]]:
        """For each edge, its heads from the largest share down. `slopes` is [edges, d]: the targets' encoder rows."""
        cases = [case for case in cases if not np.isin(case.targets, case.sources).all()]
        if not (self._counts and cases):
            return [[] for _ in slopes]
        effects = np.zeros((len(slopes), self._target.layer + 1, max(self._counts.values()), len(_VIA)))
        total = np.zeros(len(slopes))
        for pack, own in self._packed(cases, _CLEAN, "Finding the heads"):
            edges = [case.edge for case in own]
            by_layer, whole = self._attribute(pack, own, slopes[self._engine.send(edges)])
            for layer, by_head in by_layer.items():
                np.add.at(effects[:, layer, : self._counts[layer]], edges, by_head)
            np.add.at(total, edges, whole)
        heads = [_largest(own / whole) if whole else [] for own, whole in zip(effects, total, strict=True)]

        swapped = np.zeros(len(slopes))
        carried = [case for case in cases if heads[case.edge]]
        for pack, own in self._packed(carried, _SWAPPED, "Swapping the top heads"):
            edges = [case.edge for case in own]
            top = [heads[edge][0] for edge in edges]
            np.add.at(swapped, edges, self._swap(pack, own, slopes[self._engine.send(edges)], top))
        for edge, own_heads in enumerate(heads):
            for head in own_heads[:1]:
                head.swapped_share = float(swapped[edge] / total[edge])
        return heads

    def _packed(self, cases: Sequence[Case], arms: int, stage: str) -> Iterator[tuple[Pack, list[Case]]]:
        forks = [Fork(case.sequence, int(case.span[0]), int(case.span[-1]) + 1) for case in cases]
        packs = self._engine.branches.packs(forks, arms)
        for pack in progress.counted(stage, packs, len(cases), lambda pack: len(pack.forks)):
            yield pack, [cases[index] for index in pack.forks]

    @torch.enable_grad()
    def _attribute(self, pack: Pack, cases: list[Case], slopes: Tensor) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """For each block, each case's [heads, key or value] effects; and the edit's whole effect."""
        spans = [case.span for case in cases]
        clean, fork = map(self._send, pack.places(_CLEAN, spans))
        arms = self._send([pack.places(arm, spans)[0] for arm in (_SWAPPED, _SWAPPED + 1)])
        later = self._send(np.concatenate([~np.isin(case.span, case.sources) for case in cases]))
        sources = [self._send(pack.places(arm, [case.sources for case in cases])[0]) for arm in range(_CLEAN)]
        differences, probes = {}, {}

        def on_states(layer: int, via: Via, states: Tensor) -> Tensor:
            kept = states.detach().index_copy(0, clean, states[clean])  # no gradient is needed before the fork
            return kept.index_copy(0, sources[_SWAPPED + _VIA.index(via)], states[sources[_EDITED]].detach())

        def on_outputs(layer: int, z: Tensor) -> Tensor:
            differences[layer] = (z[clean] - z[arms]).detach() * later[:, None]
            probes[layer] = torch.zeros_like(z[clean], requires_grad=True)
            return z.index_copy(0, arms.flatten(), z[clean].detach().repeat(2, 1)).index_add(0, clean, probes[layer])

        with SparseBackward():
            x = self._run(pack, cases, on_states, on_outputs, gradients=True)
        effects, level = {}, self._read(x, pack, _CLEAN, cases, slopes).sum()
        if level.requires_grad:
            gradients = torch.autograd.grad(level, list(probes.values()), materialize_grads=True)
            for layer, gradient in zip(probes, gradients, strict=True):
                by_head = (differences[layer].float() * gradient).unflatten(2, (self._counts[layer], -1)).sum(3)
                by_case = by_head.new_zeros(len(_VIA), len(cases), self._counts[layer]).index_add(1, fork, by_head)
                effects[layer] = by_case.permute(1, 2, 0).cpu().numpy()
        return effects, self._lost(x.detach(), pack, _EDITED, cases, slopes)

    def _swap(self, pack: Pack, cases: list[Case], slopes: Tensor, heads: list[Head]) -> np.ndarray:
        """Each case's effect when only its head sees the edit."""
        spans = [case.span for case in cases]
        is_source = np.concatenate([np.isin(case.span, case.sources) for case in cases])
        (trunk, fork), (edited, _), (swapped, _) = (pack.places(arm, spans) for arm in (_TRUNK, _EDITED, _SWAPPED))
        layer_of, head_of, via_of = np.array([(head.layer, head.head, _VIA.index(head.via)) for head in heads])[fork].T

        def on_states(layer: int, via: Via, states: Tensor) -> Tensor:
            chosen = is_source & (layer_of == layer) & (via_of == _VIA.index(via))
            return states.index_copy(0, self._send(swapped[chosen]), states[self._send(edited[chosen])])

        def on_outputs(layer: int, z: Tensor) -> Tensor:
            restored = (np.arange(self._counts[layer]) != head_of[:, None]) | is_source[:, None]
            token, head = (restored & (layer_of == layer)[:, None]).nonzero()
            into, origin, head = self._send([swapped[token], trunk[token], head])
            by_head = z.unflatten(1, (self._counts[layer], -1))
            return by_head.index_put((into, head), by_head[origin, head]).flatten(1)

        return self._lost(self._run(pack, cases, on_states, on_outputs), pack, _SWAPPED, cases, slopes)

    def _run(
        self, pack: Pack, cases: list[Case], on_states: OnStates, on_outputs: OnOutputs, gradients: bool = False
    ) -> Tensor:
        """The target's point, with the pass's rows laid end to end."""
        edits, tap = [case.edit for case in cases], (self._counts, on_states, on_outputs)
        return self._engine.tapped(pack, edits, [_EDITED], tap, self._target, gradients)

    def _lost(self, x: Tensor, pack: Pack, arm: int, cases: list[Case], slopes: Tensor) -> np.ndarray:
        return (self._read(x, pack, _TRUNK, cases, slopes) - self._read(x, pack, arm, cases, slopes)).cpu().numpy()

    def _read(self, x: Tensor, pack: Pack, arm: int, cases: list[Case], slopes: Tensor) -> Tensor:
        """For each case, its target's pre-activation summed over its tokens, up to a constant."""
        place, fork = map(self._engine.send, pack.places(arm, [case.targets for case in cases]))
        return x.new_zeros(len(cases)).index_add(0, fork, (x[place] * slopes[fork]).sum(1))

    def _send(self, values: ArrayLike) -> Tensor:
        """To where the network is. On Apple's GPU, that is not where its results are."""
        return devices.send(torch.from_numpy(np.array(values, np.int64)), self._engine.model.network.device)


def _largest(shares: np.ndarray) -> list[Head]:
    """From [layers, heads, key or value]. A head that works against the edge does not carry it."""
    order = np.argsort(-shares, axis=None, kind="stable")[:MOST_HEADS]
    found = zip(*np.unravel_index(order, shares.shape), shares.ravel()[order].tolist(), strict=True)
    return [Head(int(layer), int(head), _VIA[via], share) for layer, head, via, share in found if share >= LEAST_SHARE]
