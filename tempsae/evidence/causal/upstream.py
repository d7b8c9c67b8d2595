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

from tempsae.base import progress
from tempsae.evidence.causal.model_under_test import ModelUnderTest
from tempsae.evidence.causal.trials import Place, firings
from tempsae.graph.keys import Link
from tempsae.lm.branches import Fork
from tempsae.lm.site import Point, Site

COMPANIONS = 8  # at most, of the features that are active at half or more of a feature's firings
_FIRINGS = 24  # from which a feature's direction is taken
_SEQUENCES = 64  # over which the usual level is taken


def points(site: Site) -> list[Point]:
    """The inputs of the blocks whose attention comes before the site."""
    return [Point(layer, "input") for layer in range(site.layer + (site.hook != "input"))]


class Upstream:
    def __init__(self, under_test: ModelUnderTest) -> None:
        self._under_test, self.points = under_test, points(under_test.site)
        self._planes: dict[int, Tensor] = {}

    @cached_property
    def usual(self) -> Tensor:
        """[points, d] means over the used tokens of sequences spread through the held-out text."""
        held_out = self._under_test.run.held_out_codes
        count = sum(len(codes.offsets) - 1 for codes in held_out)
        every = (pair for codes in held_out for pair in zip(*codes.by_sequence("tokens", "mask"), strict=True))
        chosen = islice(every, 0, None, max(1, count // _SEQUENCES))
        forks = [Fork(tokens, at, at + 1) for tokens, mask in chosen for at in np.flatnonzero(mask).tolist()]
        return torch.stack([streams.sum(1) for _, streams in self._streams(forks)]).sum(0) / len(forks)

    def learn(self, features: Sequence[int]) -> None:
        """Find these features' planes, in one pass over the sequences where they fire."""
        new, under_test = sorted(set(features) - self._planes.keys()), self._under_test
        if not new:
            return
        alone = [Link("instantaneous", feature, feature, 0, 0.0, 0.0) for feature in new]
        places = firings(under_test.run, alone, _FIRINGS, under_test.site.context, fixed_text=True)
        forks = [Fork(place.sequence, place.at, place.at + 1) for own in places for place in own]
        owner = np.repeat(np.arange(len(new)), [len(own) for own in places])
        before = self.usual.new_zeros(len(self.points), len(new), under_test.site.width)
        passes = progress.counted("Finding the sources upstream", self._streams(forks), len(forks), lambda x: len(x[0]))
        for chosen, streams in passes:
            before.index_add_(1, under_test.send(owner[chosen]), streams)
        for feature, total, own in zip(new, before.unbind(1), places, strict=True):
            self._planes[feature] = self._plane(total / len(own), [feature, *_companions(feature, own)])

    def planes(self, features: Sequence[int]) -> Tensor:
        """[features, points, 2, d]: orthonormal pairs, whose second is zero where the first explains the mean."""
        return torch.stack([self._planes[feature] for feature in features])

    def _plane(self, mean: Tensor, spared: list[int]) -> Tensor:
        """From the [points, d] mean stream at a feature's firings. `spared` are it and its companions."""
        spanned = self._under_test.directions[self._under_test.send(spared)]
        difference = mean - self.usual
        rest = difference - difference @ torch.linalg.pinv(spanned, rtol=1e-3) @ spanned
        length = rest.norm(dim=1, keepdim=True)
        second = (rest / length).where(length > 1e-3 * difference.norm(dim=1, keepdim=True), 0)
        return torch.stack([spanned[0].expand_as(second), second], 1)

    def _streams(self, forks: list[Fork]) -> Iterator[tuple[list[int], Tensor]]:
        """For each pass, some of the forks, and [points, forks, d] at their tokens."""
        under_test, read = self._under_test, self._read
        for pack in under_test.branches.packs(forks, arms=0):
            wanted = pack.origins[:, 0] + [forks[one].start for one in pack.forks]
            seen, places = under_test.branches.run(pack, read, wanted=wanted).activations, under_test.send(wanted)
            yield pack.forks, torch.stack([seen[point].flatten(0, 1)[places] for point in read])

    @cached_property
    def _read(self) -> list[Point]:
        """The points. The last is read as the output of the block before, if that is the same, which is less work."""
        *earlier, last = self.points
        if not earlier:
            return self.points
        tokens = torch.arange(2, 8)[None]
        leaving, entering = self._under_test.model.tracer().run(tokens, [last.stream_before, last]).activations.values()
        return [*earlier, last.stream_before] if torch.equal(leaving, entering) else self.points


def _companions(feature: int, places: Sequence[Place]) -> list[int]:
    """The strongest of the other features that are active at half or more of the places."""
    values = defaultdict(list)
    for place in places:
        for other, value in place.active.items():
            values[other].append(value)
    totals = {other: sum(own) for other, own in values.items() if 2 * sum(one > 0 for one in own) >= len(places)}
    return nlargest(COMPANIONS, (other for other in totals if other != feature), key=totals.__getitem__)
