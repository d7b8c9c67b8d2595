"""Patching: with the text fixed, does the model carry the source forward to the target?

An edit at the site reaches the site at no later token. So at the source's token, at the input of each block before
the site, the stream is lowered to its usual level along each of the source's two upstream directions u:

    x <- x - max(0, (x - usual) . u) u
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tempsae.evidence.causal.subject import Subject
from tempsae.evidence.causal.trials import Outcome, Trial
from tempsae.evidence.causal.upstream import Upstream
from tempsae.evidence.causal.verdicts import CLEAN, CONTROL, EDITED
from tempsae.lm.language_model import padded

ARMS = 4


class Patching:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._upstream = subject, Upstream(subject)

    def outcomes(self, trials: Sequence[Trial]) -> Iterator[tuple[int, Outcome]]:
        """Each trial's index and outcome, longest first so that batches need little padding."""
        self._upstream.learn([feature for trial in trials for feature in (trial.link.source, trial.last_arm)])
        waiting = sorted(range(len(trials)), key=lambda index: -len(trials[index].place.tokens))
        while waiting:
            rows = max(1, self._subject.batch_size // (ARMS * len(trials[waiting[0]].place.tokens)))
            chosen, waiting = waiting[:rows], waiting[rows:]
            yield from zip(chosen, self._batch([trials[index] for index in chosen]), strict=True)

    def _batch(self, trials: list[Trial]) -> Iterator[Outcome]:
        subject, upstream, site = self._subject, self._upstream, self._subject.site.point
        tokens = subject.send(padded([trial.place.tokens for trial in trials]).numpy()).repeat(ARMS, 1, 1)
        at, controls = subject.send([[trial.place.at for trial in trials], [trial.control for trial in trials]])
        own = upstream.planes([trial.link.source for trial in trials])
        planes = torch.stack([own, own, own, upstream.planes([trial.last_arm for trial in trials])])
        remove = partial(_removal, at=at, controls=subject.directions[controls])
        edits = {
            point: partial(remove, usual=upstream.usual[index], planes=planes[:, :, index])
            for index, point in enumerate(upstream.points)
        }
        x = subject.model.run(tokens.flatten(0, 1), read=[site], edits=edits).activations[site].unflatten(0, (ARMS, -1))
        reads = [
            [(row, t.place.at, t.link.source)]
            + [(row, t.place.at + lag, t.link.target) for lag in range(t.link.lag_low, t.link.lag_high + 1)]
            for row, t in enumerate(trials)
        ]
        row, position, feature = subject.send(np.concatenate(reads).T)
        found = subject.fetch(subject.activation(x[:, row, position], tokens[:, row, position], feature))
        for trial, values in zip(trials, np.split(found, np.cumsum([*map(len, reads)])[:-1], axis=1), strict=True):
            yield Outcome(np.tile(trial.place.tokens, (ARMS, 1)), values[:, 0], values[:, 1:])


def _removal(x: Tensor, at: Tensor, usual: Tensor, planes: Tensor, controls: Tensor) -> Tensor:
    """What to add to [arms x trials, T, d], given [arms, trials, 2, d] planes and [trials, d] control directions."""
    x, rows = x.unflatten(0, (ARMS, -1)), torch.arange(len(at), device=at.device)
    excess = ((x[:, rows, at] - usual)[:, :, None] * planes).sum(-1, keepdim=True).relu()
    removed = (excess * planes).sum(2)
    removed[CLEAN], removed[CONTROL] = 0, removed[EDITED].norm(dim=-1, keepdim=True) * controls
    change = torch.zeros_like(x)
    change[:, rows, at] = -removed
    return change.flatten(0, 1)
