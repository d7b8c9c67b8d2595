"""From some runs to a finished circuit.

1. Find what each feature is worth, and choose the targets that depend on context (`worth.py`).
2. Weigh their sources, a piece at a time (`weighing.py`). The ranks share the pieces, and none is ever redone.
3. Save the codes of the held-out text and of a sample of the rest (`text.py`, `saving.py`).
4. Measure how much of the gain from context the targets give back (`context.py`).

On a finished circuit, it weighs the targets that are asked for and missing, and measures step 4 again.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tempsae.artifacts import folders
from tempsae.base import devices, progress
from tempsae.base.errors import InputError
from tempsae.base.ranks import Ranks
from tempsae.circuits import context, members, saving, text, worth
from tempsae.circuits.cut import CutModel, spread_sample
from tempsae.circuits.firings import Firings, draw, strengths
from tempsae.circuits.settings import CircuitSettings
from tempsae.circuits.weighing import LEAST_FIRINGS, pieces, weigh
from tempsae.graph.context_figures import ContextFigures
from tempsae.lm.language_model import LanguageModel
from tempsae.model.block import Block
from tempsae.runs.folder import Run
from tempsae.runs.repeats import with_repeats
from tempsae.sequences.codes import CodeFiles, Codes
from tempsae.text.sources import text_of

_WHICH_TARGETS = ("target", "all")  # the settings in which a later command may differ, to add to a circuit


class CircuitJob:
    def __init__(self, settings: CircuitSettings) -> None:
        self._settings, self._least = settings, min(LEAST_FIRINGS, settings.firings)
        self.runs = members.in_order([Run(path) for path in settings.runs])  # type: ignore[union-attr]
        sites = [run.require_site("circuit") for run in self.runs]
        self._later = {site.layer: run for site, run in zip(sites[1:], self.runs[1:], strict=True)}
        self._more = text_of(settings) if settings.data else None
        self._model = LanguageModel.for_run(replace(sites[-1], centred=False), settings)  # each block centres itself
        # The check sees no gradients, so they get only the precision that has the range of float32 and most digits.
        self._model.precisions = tuple(one for one in self._model.precisions if one == "tf32" and not settings.exact)
        self.ranks = Ranks.join(devices.choose(settings.device))

        self.identity = settings.essential() | {"runs": [run.identity for run in self.runs]}
        self.identity |= {"target": [f"{layer}/{id}" for layer, id in settings.targets()]} if settings.target else {}
        self.identity |= {"data": self._more.identity} if self._more else {}
        stem = f"{Path(sites[-1].model).name}-circuit-L{'-'.join(str(site.layer) for site in sites)}"
        self.folder = Path(settings.out or folders.default_name("runs", stem, self.identity))
        if folders.kind_of(self.folder) == folders.RUN and not settings.overwrite:
            begun = folders.read_header(self.folder, folders.RUN).settings
            self.identity = {name: value for name, value in self.identity.items() if name not in _WHICH_TARGETS}
            self.identity |= {name: begun[name] for name in _WHICH_TARGETS if name in begun}
        self._saved = saving.CircuitFolder(self.folder, self.runs)

    def check(self) -> None:
        """Meet every refusal before anything is written or replaced."""
        if any(self.folder.resolve() == run.path.resolve() for run in self.runs):
            raise InputError(f"{self.folder} is one of the runs to join. Choose another --out.")
        if self._more and self._more.from_stdin:
            raise InputError("A circuit must be able to read its --data again to resume. Save the text to a file.")
        sizes = {layer: run.manifest.features for layer, run in self._later.items()}
        for layer, feature in self._settings.targets():
            if feature >= sizes.get(layer, 0):
                choices = ", and ".join(f"{layer}/0 to {layer}/{size - 1}" for layer, size in sizes.items())
                raise InputError(
                    f"{layer}/{feature} cannot be a target. The features with an earlier run are {choices}."
                )
        if not any(self._firings.values()):
            raise InputError(f"No feature fires in {self._least} training documents. Train the runs on more text.")
        if self._settings.overwrite or not folders.finished(self.folder, folders.RUN):
            if self._model.length_class(max(run.require_site("circuit").context for run in self.runs)):
                raise InputError(
                    f"At this context, {self._model.site.model} scales its positions by a sequence's whole length, so "
                    "a token depends on those after it. Extract with a shorter --context."
                )
            _ = self._held_out, self._cut  # each may refuse

    def complete(self) -> None:
        if self.ranks.leads:
            self._saved.drop_damaged()
            if not self._saved.worth() and self._cut:
                self._saved.save_worth(self._worths(self._cut))
        self.ranks.wait()
        waiting, finished = self._waiting(), self._saved.finished()
        self.ranks.wait()  # so that every rank has seen the same pieces
        if finished and not any(waiting.values()) and self._saved.is_current(self._settings.context_tokens):
            progress.note(f"{self.folder} is already finished.")
            return
        if not finished and (done := len(self._saved.weighed())):
            progress.note(f"Resuming after {done:,} targets.")
        self._choose_precision()
        for index, block in enumerate(self._blocks[1:], 1):
            if waiting[block.layer]:
                self._weigh(self._blocks[:index], block, waiting[block.layer])
        if not finished:
            parts = {
                "training": text.sample(self.runs[-1].training_codes, self._settings.seed),
                "held-out": self._held_out,
            }
            for part, own in parts.items():
                self._saved.write_codes(part, own, self._model, self._blocks, self.ranks)
        self.ranks.wait()
        if self.ranks.leads and finished:
            self._saved.extend(self._figures())
        elif self.ranks.leads:
            self._saved.finish(self.identity, self._held_out, self._figures(), self._model.tracer().precision)
        self.ranks.wait()

    # The model.

    @cached_property
    def _blocks(self) -> list[Block]:
        return [run.block(None, self._model.device) for run in self.runs]

    @cached_property
    def _cut(self) -> CutModel | None:
        """None if the whole model cannot be loaded. The weights need only its blocks up to the last site."""
        try:
            return CutModel(self._model.loaded(whole=True), self._blocks)
        except InputError as error:
            self._model.loaded()
            progress.warn(f"The whole model cannot be loaded, so every target is weighed, and has no worth. {error}")
            return None

    def _choose_precision(self) -> None:
        if self._model.precisions:
            (sequences,) = next(iter(self.runs[-1].training_codes)).by_sequence("tokens")
            self._model.loaded(whole=bool(self._cut)).speed_up(sequences, [block.site.point for block in self._blocks])

    # The targets.

    def _worths(self, model: CutModel) -> dict[str, np.ndarray]:
        seed = self._settings.seed
        training = list(self._training.values())
        sample = spread_sample([text.sample(training[-1], seed)], worth.sample_size(self._blocks), seed)
        return worth.worths(model, sample, training, seed)

    @cached_property
    def _training(self) -> dict[int, CodeFiles]:
        """Each later block's codes, with their repeated passages marked."""
        return {
            layer: with_repeats([run.training_codes], run.require_site("circuit").opening_length)
            for layer, run in self._later.items()
        }

    def _context_worth(self) -> dict[int, np.ndarray] | None:
        """By block."""
        if (found := self._saved.worth().get("context_worth")) is None:
            return None
        ends = np.cumsum([run.manifest.features for run in self.runs])
        return dict(zip(self._later, np.split(found, ends)[1:], strict=False))

    def _waiting(self) -> dict[int, Firings]:
        """Of the targets that are asked for, and not yet weighed."""
        done, context_worth, found = self._saved.weighed(), self._context_worth(), {}
        for layer, drawn in self._firings.items():
            targets = np.unique(drawn.table["feature"])
            if len(targets) and context_worth and not (self._settings.all or self._settings.target):
                targets = targets[worth.holding_most(context_worth[layer][targets])]
            found[layer] = drawn.only([feature for feature in targets.tolist() if (layer, feature) not in done])
        return found

    @cached_property
    def _firings(self) -> dict[int, Firings]:
        """Of the features of each later block that may be targets."""
        return {layer: self._draw(run, layer) for layer, run in self._later.items()}

    def _draw(self, run: Run, layer: int) -> Firings:
        settings, n = self._settings, run.manifest.features
        named = np.array([feature for own, feature in settings.targets() if own == layer], int)
        wanted = named if settings.target else np.arange(n)
        drawn = draw(self._training[layer], strengths(run.training_codes, n), wanted, settings.firings, settings.seed)
        counts = np.bincount(drawn.table["feature"], minlength=n)
        if len(rare := named[counts[named] < self._least]):
            raise InputError(
                f"{layer}/{rare[0]} fires strongly in {counts[rare[0]]} training documents, and its sources can be "
                f"weighed only from {self._least}. Leave it out, or train {run.path} on more text."
            )
        return drawn.only(np.flatnonzero(counts >= self._least))

    def _weigh(self, sources: Sequence[Block], target: Block, waiting: Firings) -> None:
        most = -(-len(np.unique(waiting.table["feature"])) // self.ranks.size)
        mine = list(pieces(waiting, sources, most))[self.ranks.rank :: self.ranks.size]
        total, done = sum(map(len, mine)), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress.step(f"Weighing the sources of block {target.layer}", done, total)

        for piece in mine:
            with devices.products_in(self._model.tracer().precision, self._model.device):  # backward passes too
                self._saved.save_piece(weigh(self._model, sources, target, piece, advance))

    # The held-out text.

    @cached_property
    def _held_out(self) -> Codes:
        more = [text.further(self.runs, self._more, self._model, self._settings.tokens)] if self._more else []
        return text.held_out(self.runs, more)

    def _figures(self) -> ContextFigures:
        tokens, seed = self._settings.context_tokens, self._settings.seed
        if not self._cut:
            return ContextFigures(sample_size=tokens, reason="the gain from context needs the whole model")
        if why_not := self._cut.why_not:
            return ContextFigures(sample_size=tokens, reason=f"the gain from context is not measured: {why_not}")
        worths: Any = self._context_worth()
        targets = sorted(self._saved.weighed(), key=lambda target: -worths[target[0]][target[1]])
        live = [
            (layer, feature) for layer, run in self._later.items() for feature in np.flatnonzero(run.count).tolist()
        ]
        finished = self._saved.finished()
        held_out = finished.held_out_codes if finished else [self._saved.held_out(self._held_out)]
        sample = spread_sample(held_out, tokens, seed)
        return replace(context.explained(self._cut, sample, targets, live, seed), sample_size=tokens)
