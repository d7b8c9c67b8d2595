"""What the tests of an edge within one block share: their trials, and how the outcomes become an estimate."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tempsae.base.errors import InputError
from tempsae.causal import trials, verdicts
from tempsae.causal.mechanism import before_and_after
from tempsae.causal.method import Method
from tempsae.causal.trials import Outcome, Place, Trial
from tempsae.causal.verdicts import CLEAN, EDITED, OTHER, Estimate
from tempsae.graph.edge import Edited
from tempsae.graph.keys import Link
from tempsae.model.block import Block

Tried = list[tuple[Trial, Outcome]]  # of one edge


class WithinBlock(Method):
    def check(self, links: Sequence[Link]) -> None:
        self.run.dictionary.require_autoencoder("`intervene`")
        if np.count_nonzero(self.run.count) < 3:
            raise InputError("Controls need a third feature that fires. Train with more --latents.")
        longest = self.model.site.context - 2
        for link in links:
            if link.lag_high > longest:
                name = self.run.nodes.key_name(link.key)
                raise InputError(f"A causal test of this run needs lags up to {longest}. Name {name}'s with --edge.")

    @cached_property
    def block(self) -> Block:
        return self.run.block(None, self.model.device)

    def trials_at(self, links: Sequence[Link], places: Sequence[list[Place]]) -> list[list[Trial]]:
        live = np.flatnonzero(self.run.count)
        return [trials.trials(link, own, live, self.seed) for link, own in zip(links, places, strict=True)]

    def estimate(self, tried: Tried) -> Estimate:
        if self.mode != "steer":
            self.require_stored_state([outcome.source[CLEAN] / trial.place.activation for trial, outcome in tried])
        targets = np.full((len(tried), 4), np.nan)
        for row, (trial, outcome) in zip(targets, tried, strict=True):
            arms = OTHER if trial.other is None else OTHER + 1
            row[:arms] = outcome.target[:arms].sum(1)
        found = verdicts.estimate(self.mode, np.array([trial.place.document for trial, _ in tried]), targets)
        return replace(found, edited=self._typical(tried))

    def _typical(self, tried: Tried) -> Edited | None:
        """The median change among trials in which the target fired, and so not the most flattering."""
        fired = [(trial, outcome) for trial, outcome in tried if outcome.target[[CLEAN, EDITED]].any()]
        if not fired:
            return None
        fired.sort(key=lambda pair: pair[1].target[CLEAN].sum() - pair[1].target[EDITED].sum())
        trial, outcome = fired[len(fired) // 2]
        index = int(np.abs(outcome.target[[CLEAN, EDITED]]).max(0).argmax())
        marked = [trial.place.at, trial.place.at + trial.link.lag_low + index]
        return before_and_after(self.vocabulary, outcome.tokens, marked, outcome.source, outcome.target[:, index])


def paired(each: Sequence[list[Trial]], outcomes: Sequence[Outcome]) -> list[Tried]:
    """Each edge's trials with their outcomes, which were found for all the edges together."""
    in_order = iter(outcomes)
    return [[(trial, next(in_order)) for trial in own] for own in each]
