"""The causal test of a circuit's edges. Its trials and arms are `removal.py`'s, and the rest is as for any run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tempsae.base import devices
from tempsae.base.errors import InputError
from tempsae.evidence.causal import passages, verdicts
from tempsae.evidence.causal.cases import Case
from tempsae.evidence.causal.experiment import Experiment, with_outcomes
from tempsae.evidence.causal.mechanism import LEAST_CHANGE, with_mechanisms
from tempsae.evidence.causal.removal import Outcome, Removal, Trial
from tempsae.evidence.causal.verdicts import CLEAN, EDITED, Estimate
from tempsae.fit.circuit.firings import draw_repeatedly
from tempsae.graph.keys import Link
from tempsae.lm.branches import Branches
from tempsae.model.block import Block
from tempsae.runs.circuit import Circuit

_Tried = list[tuple[Trial, Outcome]]


@dataclass
class CircuitExperiment(Experiment):
    def check(self) -> None:
        if self.mode != "ablate":
            raise InputError(f"A circuit's edges are tested by ablation, and not by --mode {self.mode}. Leave it out.")

    @property
    def _circuit(self) -> Circuit:
        assert isinstance(self.graph.run, Circuit)
        return self.graph.run

    @cached_property
    def _blocks(self) -> dict[int | None, Block]:
        return {layer: self._circuit.block(layer, self.model.device) for layer in self._circuit.blocks}

    @cached_property
    def _branches(self) -> Branches:
        branches = Branches(self._loaded(), self.batch_size or 2 * devices.batch_tokens(self.model.device))
        branches.speed_up(self._circuit.held_out_codes)
        return branches

    def _trials(self, links: Sequence[Link]) -> list[Any]:
        """Each link, with its trials."""
        circuit, targets = self._circuit, np.unique([link.target for link in links])
        drawn = draw_repeatedly(circuit.held_out_codes, circuit.strengths, targets, self.samples, self.seed)
        each = []
        for link in links:
            (layer, source), (_, target) = map(circuit.nodes.place, (link.source, link.target))
            first, own = circuit.nodes.first(layer), drawn.of([link.target])
            live = np.flatnonzero(circuit.relations.count[first : first + circuit.nodes.sizes[layer]])
            if not len(live := np.setdiff1d(live, [source])):
                raise InputError(
                    f"Controls need a second feature of block {layer} that fires. Train with more --latents."
                )
            controls = np.random.default_rng([self.seed, *link.key]).choice(live, len(own)).tolist()
            trials = []
            for index, (firing, control) in enumerate(zip(own.table, controls, strict=True)):
                document, at, activation = firing[["document", "position", "activation"]].item()
                window = np.arange(max(at - link.lag_high, 0), at - link.lag_low + 1)
                trials.append(Trial(source, target, control, document, own.sequence(index), at, activation, window))
            each.append((link, trials))
        return each

    def _measure(self, each: Sequence[Any]) -> list[Estimate]:
        """The edges between two blocks share their passes."""
        by_blocks = defaultdict(list)
        for number, (link, _) in enumerate(each):
            by_blocks[tuple(self._circuit.nodes.place(node)[0] for node in (link.source, link.target))].append(number)
        found: dict[int, Estimate] = {}
        for (source, target), numbers in by_blocks.items():
            estimates = self._between(self._blocks[source], self._blocks[target], [each[one] for one in numbers])
            found |= dict(zip(numbers, estimates, strict=True))
        return [found[number] for number in range(len(each))]

    def _between(self, source: Block, target: Block, each: list[tuple[Link, list[Trial]]]) -> list[Estimate]:
        removal = Removal(self.model, self._branches, source, target)
        tried = with_outcomes([own for _, own in each], removal.outcomes)

        # Heads and the prediction come from an edit of only the tokens at which the source fires.
        narrowed: list[Trial] = []
        cases: list[list[Case]] = [[] for _ in each]
        for edge, own in enumerate(tried):
            for trial, outcome in own:
                if outcome.source.any():
                    narrowed.append(trial := trial._replace(window=trial.window[outcome.source > 0]))
                    end = np.array([trial.at])
                    changed = abs(outcome.target[CLEAN] - outcome.target[EDITED]) > LEAST_CHANGE * outcome.target[CLEAN]
                    cases[edge].append(
                        Case(edge, len(narrowed) - 1, trial.fork, trial.window, end[: int(changed)], end)
                    )
        return with_mechanisms(
            list(map(self._estimate_of, tried)),
            cases,
            removal.edit_of(narrowed),
            self.model,
            self._branches,
            target.site.point,
            target.slopes([self._circuit.nodes.place(link.target)[1] for link, _ in each]),
            self._vocabulary,
        )

    def _estimate_of(self, tried: _Tried) -> Estimate:
        self._require_stored_state([outcome.target[CLEAN] / trial.activation for trial, outcome in tried])
        documents = np.array([trial.document for trial, _ in tried])
        found = verdicts.estimate("patch", documents, np.array([outcome.target for _, outcome in tried]))  # fixed text
        if not (fired := [pair for pair in tried if pair[1].source.any()]):
            return found
        fired.sort(key=lambda pair: pair[1].target[CLEAN] - pair[1].target[EDITED])
        trial, outcome = fired[len(fired) // 2]  # the median change, and so not the most flattering
        marked = [int(trial.window[outcome.source.argmax()]), trial.at]
        text, sources = np.tile(trial.sequence[: trial.at + 1], (2, 1)), np.array([outcome.source.max(), 0])
        edited = passages.before_and_after(self._vocabulary, text, marked, sources, outcome.target)
        return replace(found, edited=edited)
