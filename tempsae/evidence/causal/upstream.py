"""What a feature looks like before its site, at the input of each earlier block.

Its decoder vector describes it at the site, and misses much of what early blocks compute it from. So each block gets
a second direction: the stream's mean where the feature fires, less its usual level, made orthogonal to the decoder
vectors of the feature and of its companions. That spares what features that fire along with it write.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tempsae.edges import Link
from tempsae.evidence.causal.subject import Subject
from tempsae.evidence.causal.trials import CONTEXT, firings
from tempsae.lm.language_model import padded
from tempsae.lm.site import Point, Site

COMPANIONS = 8  # at most, of the features that are active at half or more of a feature's firings
_FIRINGS = 24  # from which a feature's direction is taken
_PIECES = 256  # of text, over which the usual level is taken


def points(site: Site) -> list[Point]:
    """The inputs of the blocks whose attention comes before the site."""
    return [Point(layer, "input") for layer in range(site.layer + (site.hook != "input"))]


class Upstream:
    def __init__(self, subject: Subject) -> None:
        self._subject, self.points = subject, points(subject.site)
        self._planes: dict[int, Tensor] = {}

    @cached_property
    def usual(self) -> Tensor:
        """[points, d] means, from pieces spread over the held-out text."""
        codes, pieces = self._subject.run.held_out_codes, []
        for chunk in codes:
            rows = np.flatnonzero(chunk.mask)
            for row in rows[:: max(1, len(rows) * len(codes.paths) // _PIECES)]:
                pieces.append(chunk.tokens[row - min(CONTEXT, chunk.position[row]) : row + 1].copy())
        return self._at_ends(pieces)[0].mean(1)

    def learn(self, features: Sequence[int]) -> None:
        """Find these features' planes, in one pass over the codes."""
        new, subject = sorted(set(features) - self._planes.keys()), self._subject
        alone = [Link("instantaneous", feature, feature, 0, 0.0, 0.0) for feature in new]
        found = firings(subject.run, alone, _FIRINGS, subject.site.context, fixed_text=True) if new else []
        for feature, places in zip(new, found, strict=True):
            self._planes[feature] = self._plane(feature, [place.tokens for place in places])

    def planes(self, features: Sequence[int]) -> Tensor:
        """[features, points, 2, d]: orthonormal pairs, whose second is zero where the first explains the mean."""
        return torch.stack([self._planes[feature] for feature in features])

    def _plane(self, feature: int, pieces: list[np.ndarray]) -> Tensor:
        subject, (before, at_site) = self._subject, self._at_ends(pieces)
        z = subject.dictionary.encode(at_site)
        totals = z.sum(0) * (2 * (z > 0).sum(0) >= len(z))
        totals[feature] = torch.inf
        sizes, spared = totals.topk(min(1 + COMPANIONS, len(totals)))
        spanned = subject.directions[spared] * (sizes > 0)[:, None]
        difference = before.mean(1) - self.usual
        rest = difference - difference @ torch.linalg.pinv(spanned, rtol=1e-3) @ spanned
        length = rest.norm(dim=1, keepdim=True)
        second = (rest / length).where(length > 1e-3 * difference.norm(dim=1, keepdim=True), 0)
        return torch.stack([spanned[0].expand_as(second), second], 1)

    def _at_ends(self, pieces: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """At each piece's last token: [points, pieces, d] before the site, and [pieces, d] at it."""
        subject, found = self._subject, []
        read, size = [*self.points, subject.site.point], max(1, subject.batch_size // (CONTEXT + 1))
        for start in range(0, len(pieces), size):
            batch = pieces[start : start + size]
            seen = subject.model.run(subject.send(padded(batch).numpy()), read=read).activations
            rows, ends = subject.send([range(len(batch)), [len(ids) - 1 for ids in batch]])
            found.append(torch.stack([seen[point][rows, ends] for point in read]))
        whole = torch.cat(found, 1)
        return whole[:-1], whole[-1]
