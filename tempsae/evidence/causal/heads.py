"""Which attention heads carry an edge from the source's token to later ones, and whether by key or by value.

1. Run the edit in one arm. In two more, give every attention layer that arm's keys, or its values, at the source's
   tokens. Note each head's output z at the other tokens, and then put the clean output back, so that no layer
   disturbs the next.
2. A head's effect is (clean z - swapped z) . (the target's gradient with respect to z). Its share is that over the
   effect of the edit. Heads that share keys and values still have their own outputs, so each gets its own share.
3. Check the top head by really swapping it, and reading the target.

Heads in a chain each carry the same effect, so shares may add up to more than 1.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.evidence.causal.cases import Case, Edit, packed, places
from tempsae.graph.edge import Head
from tempsae.kernels.sparse_backward import SparseBackward
from tempsae.lm.branches import Branches, Pack
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import Point

LEAST_SHARE = 0.05
MOST_HEADS = 5
_VIA: tuple[Literal["key", "value"], ...] = ("key", "value")
_TRUNK, _EDITED, _SWAPPED = 0, 1, 2  # the arms. The first pass swaps keys in arm 2 and values in arm 3
_CLEAN = 4  # like the trunk, but with gradients of its own


class Heads:
    """For targets at one point of the model."""

    def __init__(self, model: LanguageModel, branches: Branches, target: Point) -> None:
        self._model, self._branches, self._target = model, branches, target
        layout, config = model.tracer().layout, model.network.config.get_text_config()
        self._count = getattr(config, "num_attention_heads", 0)
        self._layers = [layer for layer in range(target.layer + 1) if self._count and "z" in layout.places(layer)]

    def of(self, cases: Sequence[Case], edit: Edit, slopes: Tensor) -> list[list[Head]]:
        """For each edge, its heads from the largest share down. `slopes` is [edges, d]: the targets' encoder rows."""
        cases = [case for case in cases if len(case.sources) and not np.isin(case.targets, case.sources).all()]
        if not (self._layers and cases):
            return [[] for _ in slopes]
        effects, total = np.zeros((len(slopes), self._target.layer + 1, self._count, 2)), np.zeros(len(slopes))
        for pack, own in packed(self._branches, cases, _CLEAN, "Finding the heads"):
            edges = [case.edge for case in own]
            by_head, whole = self._attribute(pack, own, edit, slopes[self._send(edges)])
            np.add.at(effects, edges, by_head)
            np.add.at(total, edges, whole)
        heads = [_largest(own / whole) if whole else [] for own, whole in zip(effects, total, strict=True)]

        swapped = np.zeros(len(slopes))
        carried = [case for case in cases if heads[case.edge]]
        for pack, own in packed(self._branches, carried, _SWAPPED, "Swapping the top heads"):
            edges = [case.edge for case in own]
            top = [heads[edge][0] for edge in edges]
            np.add.at(swapped, edges, self._swap(pack, own, edit, slopes[self._send(edges)], top))
        for edge, own_heads in enumerate(heads):
            for head in own_heads[:1]:
                head.swapped_share = float(swapped[edge] / total[edge])
        return heads

    @torch.enable_grad()
    def _attribute(self, pack: Pack, cases: list[Case], edit: Edit, slopes: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each case's [layers, heads, key or value] effects, and the edit's whole effect."""
        whole = [np.arange(case.fork.start, case.fork.stop) for case in cases]
        clean, fork = map(self._send, places(pack, _CLEAN, whole))
        arms = self._send([places(pack, arm, whole)[0] for arm in (_SWAPPED, _SWAPPED + 1)])
        later = self._send(np.concatenate([~np.isin(own, case.sources) for own, case in zip(whole, cases)]))  # noqa: B905
        sources = [self._send(places(pack, arm, [case.sources for case in cases])[0]) for arm in range(_CLEAN)]
        differences, probes = {}, {}

        def on_keys(layer: int, via: int, states: Tensor) -> Tensor:
            kept = states.detach().index_copy(0, clean, states[clean])  # no gradient is needed before the fork
            return kept.index_copy(0, sources[_SWAPPED + via], states[sources[_EDITED]].detach())

        def on_outputs(layer: int, z: Tensor) -> Tensor:
            differences[layer] = (z[clean] - z[arms]).detach() * later[:, None]
            probes[layer] = torch.zeros_like(z[clean], requires_grad=True)
            return z.index_copy(0, arms.flatten(), z[clean].detach().repeat(2, 1)).index_add(0, clean, probes[layer])

        with SparseBackward():
            x = self._run(pack, cases, edit, on_keys, on_outputs, gradients=True)
        effects = torch.zeros(len(cases), self._target.layer + 1, self._count, 2, device=self._model.device)
        level = self._read(x, pack, _CLEAN, cases, slopes).sum()
        if level.requires_grad:
            gradients = torch.autograd.grad(level, list(probes.values()), materialize_grads=True)
            for layer, gradient in zip(probes, gradients, strict=True):
                by_head = (differences[layer].float() * gradient).unflatten(2, (self._count, -1)).sum(3)
                effects[:, layer].index_add_(0, fork, by_head.permute(1, 2, 0))
        x = x.detach()
        total = self._read(x, pack, _TRUNK, cases, slopes) - self._read(x, pack, _EDITED, cases, slopes)
        return effects.cpu().numpy(), total.cpu().numpy()

    def _swap(self, pack: Pack, cases: list[Case], edit: Edit, slopes: Tensor, heads: list[Head]) -> np.ndarray:
        """Each case's effect when only its head sees the edit."""
        layer_of, head_of, via_of = np.array([(head.layer, head.head, _VIA.index(head.via)) for head in heads]).T
        whole = [np.arange(case.fork.start, case.fork.stop) for case in cases]
        is_source = np.concatenate([np.isin(own, case.sources) for own, case in zip(whole, cases, strict=True)])
        (trunk, fork), (edited, _), (swapped, _) = (places(pack, arm, whole) for arm in (_TRUNK, _EDITED, _SWAPPED))

        def on_keys(layer: int, via: int, states: Tensor) -> Tensor:
            chosen = is_source & (layer_of[fork] == layer) & (via_of[fork] == via)
            return states.index_copy(0, self._send(swapped[chosen]), states[self._send(edited[chosen])])

        def on_outputs(layer: int, z: Tensor) -> Tensor:
            restored = (np.arange(self._count) != head_of[fork, None]) | is_source[:, None]
            token, head = (restored & (layer_of[fork] == layer)[:, None]).nonzero()
            into, origin, head = self._send([swapped[token], trunk[token], head])
            by_head = z.unflatten(1, (self._count, -1))
            return by_head.index_put((into, head), by_head[origin, head]).flatten(1)

        x = self._run(pack, cases, edit, on_keys, on_outputs)
        return (self._read(x, pack, _TRUNK, cases, slopes) - self._read(x, pack, _SWAPPED, cases, slopes)).cpu().numpy()

    def _run(
        self,
        pack: Pack,
        cases: list[Case],
        edit: Edit,
        on_keys: Callable[[int, int, Tensor], Tensor],
        on_outputs: Callable[[int, Tensor], Tensor],
        gradients: bool = False,
    ) -> Tensor:
        """The target's point. Here and in the two callbacks, the first axis is the pass's rows laid end to end."""
        edits = edit([case.trial for case in cases], pack.origins[:, _EDITED])
        after = self._branches.head_start(pack, list(edits), self._target.layer)
        inputs = {**self._branches.inputs(pack), "past_key_values": _editing_cache(self._model.network, on_keys)}
        with self._editing_outputs(on_outputs):
            tracer = self._model.tracer()
            done = tracer.run(pack.tokens, [self._target], edits, inputs=inputs, gradients=gradients, after=after)
        return done.activations[self._target].flatten(0, 1)

    @contextmanager
    def _editing_outputs(self, on_outputs: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
        def hook(layer: int, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return on_outputs(layer, inputs[0].flatten(0, -2)).view_as(inputs[0]), *inputs[1:]

        tracer = self._model.tracer()
        with ExitStack() as hooks:
            for layer in self._layers:
                projection = tracer.network.get_submodule(tracer.layout.locate(layer, "z").module)
                hooks.enter_context(projection.register_forward_pre_hook(partial(hook, layer)))
            yield

    def _read(self, x: Tensor, pack: Pack, arm: int, cases: list[Case], slopes: Tensor) -> Tensor:
        """For each case, its target's pre-activation summed over its tokens, up to a constant."""
        place, fork = map(self._send, places(pack, arm, [case.targets for case in cases]))
        return x.new_zeros(len(cases)).index_add(0, fork, (x[place] * slopes[fork]).sum(1))

    def _send(self, values: Any) -> Tensor:
        return devices.send(torch.from_numpy(np.array(values, np.int64)), self._model.device)


def _editing_cache(network: Any, on_keys: Callable[[int, int, Tensor], Tensor]) -> Any:
    """Every family hands its keys and values to the cache, as [rows, heads, T, width], and uses what comes back."""
    from transformers import DynamicCache

    def edited(layer: int, via: int, states: Tensor) -> Tensor:
        by_token = states.transpose(1, 2)
        return on_keys(layer, via, by_token.flatten(0, 1)).view(by_token.shape).transpose(1, 2)

    def update(keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return edited(layer, 0, keys), edited(layer, 1, values)

    cache: Any = DynamicCache(config=network.config)
    cache.update = update
    return cache


def _largest(shares: np.ndarray) -> list[Head]:
    """From [layers, heads, key or value]. A head that works against the edge does not carry it."""
    order = np.argsort(-shares, axis=None, kind="stable")[:MOST_HEADS]
    found = zip(*np.unravel_index(order, shares.shape), shares.ravel()[order].tolist(), strict=True)
    return [Head(int(layer), int(head), _VIA[via], share) for layer, head, via, share in found if share >= LEAST_SHARE]
