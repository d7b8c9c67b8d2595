"""Ablating and steering: does an edit of the source change what the model goes on to write?

A prompt runs from its sequence's start, and the edit is made at the site, at its last token.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.causal import trials
from tempsae.causal.trials import Outcome, Trial
from tempsae.causal.verdicts import Estimate
from tempsae.causal.within_block import WithinBlock, paired
from tempsae.editing.changes import Edit, SetFeature, Shift
from tempsae.editing.sampling import Prompt, Writer
from tempsae.graph.keys import Link


class Generation(WithinBlock):
    def measure(self, links: Sequence[Link]) -> list[Estimate]:
        self.model.require_cache()
        if self.model.length_class(self.model.site.context):
            raise InputError(
                f"At this context, {self.model.site.model} scales its positions by a sequence's whole length, so a "
                "prompt alone does not give the stored state. Use --mode patch."
            )
        each = self.trials(links)
        return list(map(self.estimate, paired(each, self.outcomes([trial for own in each for trial in own]))))

    def trials(self, links: Sequence[Link]) -> list[list[Trial]]:
        context = self.model.site.context
        if self.mode == "ablate":
            return self.trials_at(links, trials.firings(self.run, links, self.samples, context, fixed_text=False))
        lengths = [min(trials.PROMPT, context - link.lag_high) for link in links]
        prompts = {length: trials.openings(self.run, length, self.samples, self.seed) for length in set(lengths)}
        return self.trials_at(links, [prompts[length] for length in lengths])

    def outcomes(self, every: Sequence[Trial]) -> list[Outcome]:
        prompts = list(map(self._prompt, every))
        texts = dict(progress.counted("Running the trials", self._writer.write(prompts), len(prompts)))
        found = []
        for index, (trial, prompt) in enumerate(zip(every, prompts, strict=True)):
            written, activations = texts[index]
            tokens = np.hstack([np.tile(prompt.tokens, (len(written), 1)), written])
            found.append(Outcome(tokens, activations[:, 0], activations[:, trial.link.lag_low :]))
        return found

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.engine, self.block, self.seed)

    def _prompt(self, trial: Trial) -> Prompt:
        link, place = trial.link, trial.place
        edits = self._steered(trial) if self.mode == "steer" else self._ablated(trial)
        features = np.r_[link.source, np.full(link.lag_high, link.target)]
        return Prompt(place.sequence[: place.at + 1], [[], *edits], trial.draws, features)

    def _ablated(self, trial: Trial) -> list[Edit]:
        source, at = trial.link.source, np.array([trial.place.at])
        return [
            [SetFeature(self.block, source, at, 0.0)],
            [SetFeature(self.block, source, at, 0.0, along=trial.control)],
            [SetFeature(self.block, trial.last_arm, at, 0.0)],
        ]

    def _steered(self, trial: Trial) -> list[Edit]:
        """The control's edit is as long as the source's."""
        length, at = self._steering_lengths[trial.link.source], np.array([trial.place.at])
        vectors = (length * self._directions[one : one + 1] for one in (trial.link.source, trial.control))
        return [[Shift(self.block.site.point, at, vector)] for vector in vectors]

    @cached_property
    def _directions(self) -> Tensor:
        return self.block.dictionary.directions()

    @cached_property
    def _steering_lengths(self) -> Tensor:
        """`strength` times each feature's largest activation in training."""
        largest = np.zeros(self.block.dictionary.features, np.float32)
        for codes in self.run.training_codes:
            np.maximum.at(largest, codes.z.indices, np.abs(codes.z.data))
        return torch.from_numpy(largest * self.strength).to(self.model.device) * self.block.decoder.norm(dim=1)
