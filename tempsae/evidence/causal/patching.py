"""Patching: with the text fixed, does the model carry the source forward to the target?

An edit at the site reaches the site at no later token. So at the source's token, at the input of each block before
the site, the stream's component along the source's decoder vector u is lowered to its usual level:

    x <- x - max(0, (x - mean) . u) u
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tempsae.evidence.causal.subject import Subject
from tempsae.evidence.causal.trials import CONTEXT, Outcome, Trial
from tempsae.evidence.causal.verdicts import CLEAN, CONTROL, EDITED
from tempsae.lm.language_model import padded
from tempsae.lm.site import Point, Site

ARMS = 4
_MEAN_PIECES = 128  # of training text, over which the usual level is taken


def upstream(site: Site) -> list[Point]:
    """The inputs of the blocks whose attention comes before the site."""
    return [Point(layer, "input") for layer in range(site.layer + (site.hook != "input"))]


class Patching:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._points = subject, upstream(subject.site)

    @cached_property
    def _means(self) -> dict[Point, Tensor]:
        subject = self._subject
        every = (ids for codes in subject.run.training_codes for ids in codes.by_sequence("tokens")[0] if len(ids) > 1)
        pieces = [ids[: CONTEXT + 1] for ids in islice(every, _MEAN_PIECES)]
        tokens = subject.send(padded(pieces).numpy())
        seen = subject.model.run(tokens, read=[*self._points, subject.site.point]).activations
        within = subject.send(range(1, tokens.shape[1])) < subject.send([len(ids) for ids in pieces])[:, None]
        used = within & subject.usable(seen[subject.site.point][:, 1:], tokens[:, 1:])
        return {point: seen[point][:, 1:][used].mean(0) for point in self._points}

    def outcomes(self, trials: Sequence[Trial]) -> Iterator[tuple[int, Outcome]]:
        """Each trial's index and outcome, longest first so that batches need little padding."""
        waiting = sorted(range(len(trials)), key=lambda index: -len(trials[index].place.tokens))
        while waiting:
            rows = max(1, self._subject.batch_size // (ARMS * len(trials[waiting[0]].place.tokens)))
            chosen, waiting = waiting[:rows], waiting[rows:]
            yield from zip(chosen, self._batch([trials[index] for index in chosen]), strict=True)

    def _batch(self, trials: list[Trial]) -> Iterator[Outcome]:
        subject, site = self._subject, self._subject.site.point
        tokens = subject.send(padded([trial.place.tokens for trial in trials]).numpy()).repeat(ARMS, 1, 1)
        at, features = subject.send([trial.place.at for trial in trials]), subject.features(trials)[0]
        remove = partial(_removal, directions=subject.directions[features], at=at)
        edits = {point: partial(remove, mean=mean) for point, mean in self._means.items()}
        x = subject.model.run(tokens.flatten(0, 1), read=[site], edits=edits).activations[site].unflatten(0, (ARMS, -1))
        reads = [
            [(row, t.place.at, t.link.source)]
            + [(row, t.place.at + lag, t.link.target) for lag in range(t.link.lag_low, t.link.lag_high + 1)]
            for row, t in enumerate(trials)
        ]
        row, position, feature = subject.send(np.concatenate(reads).T)
        found = subject.fetch(subject.activation(x[:, row, position], tokens[:, row, position], feature))
        for trial, own in zip(trials, np.split(found, np.cumsum([*map(len, reads)])[:-1], axis=1), strict=True):
            yield Outcome(np.tile(trial.place.tokens, (ARMS, 1)), own[:, 0], own[:, 1:])


def _removal(x: Tensor, mean: Tensor, directions: Tensor, at: Tensor) -> Tensor:
    """What to add to [arms x trials, T, d], given [arms, trials, d] directions and each trial's token."""
    x, rows = x.unflatten(0, (ARMS, -1)), torch.arange(len(at), device=at.device)
    size = ((x[:, rows, at] - mean) * directions).sum(-1).relu()
    size[CLEAN], size[CONTROL] = 0, size[EDITED]
    change = torch.zeros_like(x)
    change[:, rows, at] = -size[..., None] * directions
    return change.flatten(0, 1)
