"""Patching: with the text fixed, does the model carry the source forward to the target?

An edit at the site reaches the site at no later token. So at the source's token, at the input of each block before
the site, the stream is lowered to its usual level along each of the source's two upstream directions u:

    x <- x - max(0, (x - usual) . u) u

Each sequence runs from its start, so the clean arm is the state that the store recorded.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tempsae.base.errors import InputError
from tempsae.causal import trials, upstream
from tempsae.causal.mechanism import CASES, LEAST_CHANGE, Shown, with_mechanisms
from tempsae.causal.trials import Outcome, Trial
from tempsae.causal.verdicts import CLEAN, EDITED, Estimate
from tempsae.causal.within_block import Tried, WithinBlock, paired
from tempsae.editing.changes import Lower
from tempsae.editing.engine import Arm
from tempsae.editing.heads import Case, Heads
from tempsae.editing.readings import Activation
from tempsae.graph.keys import Link
from tempsae.lm.site import Site


def can_patch(site: Site) -> bool:
    return site.in_stream and bool(upstream.points(site))


class Patching(WithinBlock):
    def check(self, links: Sequence[Link]) -> None:
        super().check(links)
        if not can_patch(self.model.site):
            raise InputError(
                f"--mode patch needs a site in the residual stream's space with attention before it, and this run "
                f"reads {self.model.site}. Use --mode ablate."
            )

    def measure(self, links: Sequence[Link]) -> list[Estimate]:
        each = self.trials(links)
        tried = paired(each, self.outcomes([trial for own in each for trial in own]))
        estimates = [replace(self.estimate(own), source_left=_source_left(own)) for own in tried]
        shown = [self._shown(edge, own) for edge, own in enumerate(tried)]
        heads = Heads(self.engine, self._upstream.points[0], self.model.site.point)
        return with_mechanisms(
            self, estimates, shown, heads, self.block.dictionary.slopes([link.target for link in links])
        )

    def trials(self, links: Sequence[Link]) -> list[list[Trial]]:
        places = trials.firings(self.run, links, self.samples, self.model.site.context, fixed_text=True)
        return self.trials_at(links, places)

    def outcomes(self, every: Sequence[Trial]) -> list[Outcome]:
        self._upstream.learn([feature for trial in every for feature in (trial.link.source, trial.last_arm)])
        values = self.engine.values(
            [arm for trial in every for arm in self._arms(trial)], "Running the trials", together=3
        )
        found = []
        for trial, source, control, other in zip(every, values[::3], values[1::3], values[2::3], strict=True):
            by_arm = np.stack([*source, control[EDITED], other[EDITED]])
            text = trial.place.sequence[: trial.reach[-1] + 1]
            found.append(Outcome(np.tile(text, (len(by_arm), 1)), by_arm[:, 0], by_arm[:, 1:]))
        return found

    @cached_property
    def _upstream(self) -> upstream.Upstream:
        return upstream.Upstream(self.run, self.engine, self.block)

    def _arms(self, trial: Trial) -> list[Arm]:
        """Each reads the source at the edited token, and then the target at each lag."""
        link, at = trial.link, trial.place.at
        features = np.r_[link.source, np.full(len(trial.reach), link.target)]
        reading = Activation(self.block, features, np.r_[at, trial.reach])
        source, direction = self._patch(link.source, at), self._upstream.directions[trial.control]
        control = [replace(change, control=(change, direction)) for change in source]
        edits = (source, control, self._patch(trial.last_arm, at))
        return [Arm(trial.place.sequence, edit, [reading]) for edit in edits]

    def _patch(self, feature: int, at: int) -> list[Lower]:
        before = self._upstream
        return [
            Lower(point, np.array([at]), plane, usual)
            for point, plane, usual in zip(before.points, before.planes[feature], before.usual, strict=True)
        ]

    def _shown(self, edge: int, tried: Tried) -> list[Shown]:
        """Among the first trials in which the target changed, the cheapest to run."""
        first = sorted(tried, key=lambda pair: not _changed(pair[1]).any())[: 3 * CASES]
        first.sort(key=lambda pair: (not _changed(pair[1]).any(), pair[0].place.at))
        shown = []
        for trial, outcome in first[:CASES]:
            edit = self._patch(trial.link.source, trial.place.at)
            shown.append((Case(edge, trial.place.sequence, edit, trial.reach[_changed(outcome)]), trial.reach))
        return shown


def _source_left(tried: Tried) -> float:
    if not tried:
        return 0.0
    source = np.sum([outcome.source for _, outcome in tried], axis=0)
    return float(source[EDITED] / source[CLEAN])


def _changed(outcome: Outcome) -> np.ndarray:
    """At each lag."""
    clean, edited = outcome.target[[CLEAN, EDITED]]
    return np.abs(clean - edited) > LEAST_CHANGE * np.abs(clean)
