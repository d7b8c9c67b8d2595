"""Which heads bring an edit to one token, and whether by query, key or value. Every figure is a real swap.

1. Run the edit in one arm. In a second, every attention layer gets that arm's keys, and in a third its values. A fourth
   has the edit with the clean keys and values, which leaves only its queries. Note each head's output at the token,
   and then put the arm's own output back, so that no layer disturbs the next.
2. In the clean model, give one head at a time its edited output at that token, and take the reading.
3. For the heads that move it most, do the same with each of the other three outputs.

`heads.py` shares an effect out by gradients, which is cheap enough for a corpus, and blind to a saturated head.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.base.chunks import chunked
from tempsae.editing.attention import Via
from tempsae.editing.branches import Fork, Pack
from tempsae.editing.changes import Edit, SetHead
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import Reading
from tempsae.lm.site import HookPoint

MOST_HEADS = 3  # for each value of a reading
LEAST_SHARE = 0.05
_TRUNK, _EDITED, _QUERY, _KEY, _VALUE = range(5)  # the arms
_SWAPS = 256  # at a time, since each may have a row of logits

_Swap = tuple[int, tuple[int, int], int]  # a route, a head with its block, and the arm whose output it takes


class Route(NamedTuple):
    edit: Edit
    reading: Reading  # of one position, at which the heads are swapped
    lost: np.ndarray  # what the whole edit takes from each of the reading's values, or 0 where no heads are wanted

    @property
    def span(self) -> np.ndarray:
        return np.arange(min(change.positions.min() for change in self.edit), self.reading.positions[0] + 1)


class Carried(NamedTuple):
    """What a reading loses when only this head sees the edit: wholly, or in just one of its three inputs."""

    layer: int
    head: int
    whole: float
    query: float
    key: float
    value: float


class Routes:
    """Through the heads of some blocks, in one sequence."""

    def __init__(self, engine: Engine, sequence: np.ndarray, layers: range) -> None:
        self._engine, self._sequence = engine, sequence
        self._counts = engine.attention.heads(layers)
        self._heads = [(layer, head) for layer, count in self._counts.items() for head in range(count)]

    def carrying(self, routes: Sequence[Route]) -> list[list[list[Carried]]]:
        """For each route, and each value of its reading, the heads from the largest share down."""
        found: list[list[list[Carried]]] = [[[] for _ in route.lost] for route in routes]
        if not (self._heads and routes):
            return found
        outputs = self._outputs(routes)
        each_head = [(number, head, _EDITED) for number in range(len(routes)) for head in self._heads]
        lost = self._swapped(routes, outputs, each_head)

        chosen = []
        for number, route in enumerate(routes):
            for column in np.flatnonzero(route.lost):
                shares = np.array([lost[number, head, _EDITED][column] for head in self._heads]) / route.lost[column]
                largest = np.argsort(-shares, kind="stable")[:MOST_HEADS]
                chosen += [(number, column, self._heads[one]) for one in largest if shares[one] >= LEAST_SHARE]
        each_input = {(number, head, arm): None for number, _, head in chosen for arm in (_QUERY, _KEY, _VALUE)}
        lost |= self._swapped(routes, outputs, list(each_input))
        for number, column, head in chosen:
            sizes = (float(lost[number, head, arm][column]) for arm in (_EDITED, _QUERY, _KEY, _VALUE))
            found[number][column].append(Carried(*head, *sizes))
        return found

    def _swapped(
        self, routes: Sequence[Route], outputs: dict[int, dict[int, Tensor]], swaps: list[_Swap]
    ) -> dict[_Swap, np.ndarray]:
        lost: dict[_Swap, np.ndarray] = {}
        for some in chunked(sorted(swaps, key=lambda swap: swap[1]), lambda _: 1, _SWAPS):
            arms = []
            for number, (layer, head), arm in some:
                reading = routes[number].reading
                change = SetHead(layer, head, reading.positions, outputs[number][layer][arm, head][None])
                arms.append(Arm(self._sequence, [change], [reading]))
            losses = [(effect.clean - effect.edited).flatten() for (effect,) in self._engine.run(arms)]
            lost |= zip(some, torch.stack(losses).cpu().numpy(), strict=True)
        return lost

    def _outputs(self, routes: Sequence[Route]) -> dict[int, dict[int, Tensor]]:
        """For each route and block, [arms, heads, width] at the route's token."""
        forks = [Fork(self._sequence, int(route.span[0]), int(route.span[-1]) + 1) for route in routes]
        found = {}
        for pack in self._engine.branches.packs(forks, _VALUE):
            by_layer = self._pass(pack, [routes[number] for number in pack.forks])
            for fork, number in enumerate(pack.forks):
                found[number] = {layer: outputs[:, fork] for layer, outputs in by_layer.items()}
        return found

    def _pass(self, pack: Pack, routes: list[Route]) -> dict[int, Tensor]:
        model = self._engine.model

        def in_each_arm(positions: list[np.ndarray]) -> Tensor:
            places = np.array([pack.places(arm, positions)[0] for arm in range(_VALUE + 1)])
            return devices.send(torch.from_numpy(places), model.network.device)

        spans = in_each_arm([route.span for route in routes])
        ends = in_each_arm([route.reading.positions for route in routes])
        found = {}

        def copied(values: Tensor, origins: dict[int, int]) -> Tensor:
            """Each of these arms takes another's values."""
            for arm, origin in origins.items():
                values = values.index_copy(0, spans[arm], values[spans[origin]])
            return values

        def on_states(layer: int, via: Via, states: Tensor) -> Tensor:
            return copied(states, {_KEY if via == "key" else _VALUE: _EDITED, _QUERY: _TRUNK})

        def on_outputs(layer: int, z: Tensor) -> Tensor:
            found[layer] = z[ends].unflatten(2, (self._counts[layer], -1)).to(model.device, torch.float32)
            return copied(z, {_KEY: _TRUNK, _VALUE: _TRUNK, _QUERY: _EDITED})

        edits, tap = [route.edit for route in routes], (self._counts, on_states, on_outputs)
        self._engine.tapped(pack, edits, [_EDITED, _QUERY], tap, HookPoint(max(self._counts)))
        return found
