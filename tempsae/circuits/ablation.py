"""The causal test of a circuit's edge: with the text fixed, does the target need the source?

A trial is one firing of the target in held-out text, drawn as those behind the weights were. Over the edge's lags
before it, the source is set to its usual level u at its own block:

    x <- x - (z - u) decoder

The control's edit is as long, along a random feature. The other feature's arm does the same as the source's to the
strongest other feature at each token where the source fires.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from tempsae.base.errors import InputError
from tempsae.causal import verdicts
from tempsae.causal.mechanism import CASES, LEAST_CHANGE, Shown, before_and_after, with_mechanisms
from tempsae.causal.method import Method
from tempsae.causal.verdicts import CLEAN, EDITED, Estimate
from tempsae.circuits.firings import Firings, draw_repeatedly
from tempsae.editing.changes import Edit, SetFeature
from tempsae.editing.engine import Arm
from tempsae.editing.heads import Case, Heads
from tempsae.editing.readings import Activation
from tempsae.graph.keys import Key, Link
from tempsae.model.block import Block


@dataclass
class _Trial:
    document: int
    sequence: np.ndarray  # whole, as it was stored
    at: int  # the target's firing
    activation: float  # the target's, as stored
    window: np.ndarray  # the positions within the edge's lags. Early in a sequence there may be none
    source: np.ndarray  # its stored activation over the window
    arms: list[Arm]  # the source's, the control's and the other feature's

    @property
    def firings(self) -> np.ndarray:
        """The source's positions."""
        return self.window[self.source > 0]


_Tried = list[tuple[_Trial, np.ndarray]]  # with the target's activation in each arm, the clean one first


class Ablation(Method):
    def check(self, links: Sequence[Link]) -> None:
        if self.mode != "ablate":
            raise InputError(f"A circuit's edges are tested by ablation, and not by --mode {self.mode}. Leave it out.")

    def measure(self, links: Sequence[Link]) -> list[Estimate]:
        """The edges between two blocks share their passes."""
        strength, targets = self.run.circuit.strength, np.unique([link.target for link in links])
        drawn = draw_repeatedly(self.run.held_out_codes, strength, targets, self.samples, self.seed)
        by_blocks = defaultdict(list)
        for link in links:
            by_blocks[self.end(link.source)[0].layer, self.end(link.target)[0].layer].append(link)
        found: dict[Key, Estimate] = {}
        for own in by_blocks.values():
            found |= dict(zip((link.key for link in own), self._between_two_blocks(own, drawn), strict=True))
        return [found[link.key] for link in links]

    def _between_two_blocks(self, links: list[Link], drawn: Firings) -> list[Estimate]:
        each = [self._trials(link, drawn.only([link.target])) for link in links]
        arms = [arm for own in each for trial in own for arm in trial.arms]
        values = np.reshape(self.engine.values(arms, "Running the trials"), (-1, 3, 2))
        source_arm, control, other = values.swapaxes(0, 1)
        by_arm = iter(np.c_[source_arm, control[:, EDITED], other[:, EDITED]])
        tried = [[(trial, next(by_arm)) for trial in own] for own in each]

        (source, _), (target, _) = self.end(links[0].source), self.end(links[0].target)
        shown = [self._shown(edge, link, own) for edge, (link, own) in enumerate(zip(links, tried, strict=True))]
        heads = Heads(self.engine, source.site.point, target.site.point)
        slopes = target.slopes([self.end(link.target)[1] for link in links])
        return with_mechanisms(self, list(map(self._estimate, tried)), shown, heads, slopes)

    @cached_property
    def blocks(self) -> dict[int | None, Block]:
        return {layer: self.run.block(layer, self.model.device) for layer in self.run.blocks}

    @cached_property
    def _codes(self) -> sparse.csr_array:
        return sparse.vstack([codes.z for codes in self.run.held_out_codes], format="csr")

    def end(self, node: int) -> tuple[Block, int]:
        """Its block, and its id there."""
        layer, feature = self.run.nodes.place(node)
        return self.blocks[layer], feature

    def _trials(self, link: Link, firings: Firings) -> list[_Trial]:
        (block, source), (later, target) = self.end(link.source), self.end(link.target)
        nodes = slice(link.source - source, link.source - source + block.dictionary.features)
        if not len(live := np.setdiff1d(np.flatnonzero(self.run.count[nodes]), [source])):
            raise InputError(
                f"Controls need a second feature of block {block.layer} that fires. Train with more --latents."
            )
        controls = np.random.default_rng([self.seed, *link.key]).choice(live, len(firings)).tolist()
        trials = []
        for index, (firing, control) in enumerate(zip(firings.table, controls, strict=True)):
            document, start, at, activation = firing[["document", "start", "position", "activation"]].item()
            window = np.arange(max(at - link.lag_high, 0), at - link.lag_low + 1)
            z = self._codes[start + window][:, nodes].toarray()
            own, z[:, source] = z[:, source].copy(), 0
            strongest = [(window[row], z[row].argmax()) for row in np.flatnonzero((own > 0) & z.any(1))]
            edits = (
                to_usual(block, source, window),
                to_usual(block, source, window, along=control),
                [change for position, other in strongest for change in to_usual(block, other, np.array([position]))],
            )
            sequence, reading = firings.sequence(index), Activation(later, target, np.array([at]))
            arms = [Arm(sequence, edit, [reading]) for edit in edits]
            trials.append(_Trial(document, sequence, at, activation, window, own, arms))
        return trials

    def _shown(self, edge: int, link: Link, tried: _Tried) -> list[Shown]:
        """Heads and the prediction come from an edit of only the tokens at which the source fires."""
        shown = []
        for trial, target in tried:
            if trial.source.any():
                edit, end = to_usual(*self.end(link.source), trial.firings), np.array([trial.at])
                changed = abs(target[CLEAN] - target[EDITED]) > LEAST_CHANGE * target[CLEAN]
                shown.append((Case(edge, trial.sequence, edit, end if changed else end[:0]), end))
        return shown[:CASES]

    def _estimate(self, tried: _Tried) -> Estimate:
        self.require_stored_state([target[CLEAN] / trial.activation for trial, target in tried])
        documents = np.array([trial.document for trial, _ in tried])
        found = verdicts.estimate("patch", documents, np.array([target for _, target in tried]))  # the text is fixed
        if not (fired := [(trial, target) for trial, target in tried if trial.source.any()]):
            return found
        fired.sort(key=lambda pair: pair[1][CLEAN] - pair[1][EDITED])
        trial, target = fired[len(fired) // 2]  # the median change, and so not the most flattering
        marked = [int(trial.window[trial.source.argmax()]), trial.at]
        text, source = np.tile(trial.sequence[: trial.at + 1], (2, 1)), np.array([trial.source.max(), 0])
        return replace(found, edited=before_and_after(self.vocabulary, text, marked, source, target))


def to_usual(block: Block, feature: int, positions: np.ndarray, along: int | None = None) -> Edit:
    """The removal of a feature."""
    return [SetFeature(block, int(feature), positions, float(block.usual[feature]), along)]
