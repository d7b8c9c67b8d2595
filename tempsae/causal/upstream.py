"""What a feature looks like before its site, at the input of each earlier block.

Its decoder vector describes it at the site, and misses much of what early blocks compute it from. So each block gets
a second direction: the stream's mean where the feature fires, less its usual level, made orthogonal to the decoder
vectors of the feature and of its companions. That spares what features that fire along with it write.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tempsae.causal.trials import Place, firings
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import Hidden
from tempsae.graph.keys import Link
from tempsae.lm.site import HookPoint, Site
from tempsae.model.block import Block
from tempsae.runs.folder import Run

COMPANIONS = 8  # at most, of the features that are active at half or more of a feature's firings
_FIRINGS = 24  # from which a feature's direction is taken
_SEQUENCES = 64  # over which the usual level is taken


def points(site: Site) -> list[HookPoint]:
    """The inputs of the blocks whose attention comes before the site."""
    return [HookPoint(layer, "input") for layer in range(site.layer + (site.hook != "input"))]


class Upstream:
    def __init__(self, run: Run, engine: Engine, block: Block) -> None:
        self._run, self._engine, self._site = run, engine, block.site
        self.points, self.directions = points(block.site), block.dictionary.directions()
        # For each feature that was learnt, an orthonormal pair at each point. The second is zero where the first
        # explains the mean.
        self.planes: dict[int, Sequence[Tensor]] = {}

    @cached_property
    def usual(self) -> Tensor:
        """[points, d] means over the used tokens of sequences spread through the held-out text."""
        held_out = self._run.held_out_codes
        count = sum(len(codes.offsets) - 1 for codes in held_out)
        every = (pair for codes in held_out for pair in zip(*codes.by_sequence("tokens", "mask"), strict=True))
        used = [(tokens, np.flatnonzero(mask)) for tokens, mask in islice(every, 0, None, max(1, count // _SEQUENCES))]
        return torch.stack([total for _, total in self._sums(used)]).sum(0) / sum(len(own) for _, own in used)

    def learn(self, features: Sequence[int]) -> None:
        """Find these features' planes, in one pass over the sequences where they fire."""
        if not (new := sorted(set(features) - self.planes.keys())):
            return
        alone = [Link("instantaneous", feature, feature, 0, 0.0, 0.0) for feature in new]
        places = firings(self._run, alone, _FIRINGS, self._site.context, fixed_text=True)
        fired = [(place.sequence, np.array([place.at])) for own in places for place in own]
        owner = np.repeat(np.arange(len(new)), [len(own) for own in places]).tolist()
        totals = self.usual.new_zeros(len(new), *self.usual.shape)
        for index, streams in self._sums(fired, "Finding the sources upstream"):
            totals[owner[index]] += streams
        for feature, total, own in zip(new, totals, places, strict=True):
            self.planes[feature] = self._plane(total / len(own), [feature, *_companions(feature, own)]).unbind()

    def _plane(self, mean: Tensor, spared: list[int]) -> Tensor:
        """From the [points, d] mean stream at a feature's firings. `spared` are it and its companions."""
        spanned = self.directions[self._engine.send(spared)]
        difference = mean - self.usual
        rest = difference - difference @ torch.linalg.pinv(spanned, rtol=1e-3) @ spanned
        length = rest.norm(dim=1, keepdim=True)
        second = (rest / length).where(length > 1e-3 * difference.norm(dim=1, keepdim=True), 0)
        return torch.stack([spanned[0].expand_as(second), second], 1)

    def _sums(
        self, places: list[tuple[np.ndarray, np.ndarray]], stage: str | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """For each sequence and some positions in it: its index, and the [points, d] sums of the stream there."""
        arms = [Arm(tokens, [], [Hidden(point, positions) for point in self._read]) for tokens, positions in places]
        for batch in self._engine.batches(arms, stage):
            for index, effects in batch.items():
                yield index, torch.stack([effect.clean for effect in effects]).sum(1)

    @cached_property
    def _read(self) -> list[HookPoint]:
        """The points. The last is read as the output of the block before, if that is the same, which is less work."""
        *earlier, last = self.points
        if not earlier:
            return self.points
        tokens = torch.arange(2, 8)[None]
        leaving, entering = self._engine.model.tracer().run(tokens, [last.stream_before, last]).activations.values()
        return [*earlier, last.stream_before] if torch.equal(leaving, entering) else self.points


def _companions(feature: int, places: Sequence[Place]) -> list[int]:
    """The strongest of the other features that are active at half or more of the places."""
    values = defaultdict(list)
    for place in places:
        for other, value in place.active.items():
            values[other].append(value)
    totals = {other: sum(own) for other, own in values.items() if 2 * sum(one > 0 for one in own) >= len(places)}
    return nlargest(COMPANIONS, (other for other in totals if other != feature), key=totals.__getitem__)
