"""From some runs to a finished circuit. The ranks share out the work, and a piece that is on disk is never redone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile
from pathlib import Path

import numpy as np

from tempsae.artifacts import files, folders
from tempsae.base import devices, progress
from tempsae.base.chunks import chunked
from tempsae.base.errors import InputError
from tempsae.base.ranks import Ranks
from tempsae.circuits import members, saving, text
from tempsae.circuits.firings import Firings, draw, strengths
from tempsae.circuits.settings import CircuitSettings
from tempsae.circuits.weighing import LEAST_FIRINGS, pieces, weigh
from tempsae.graph.circuit_tables import CircuitTables
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.sequences import tokenise
from tempsae.model.block import Block
from tempsae.runs.folder import Run
from tempsae.runs.repeats import with_repeats
from tempsae.sequences.codes import Codes
from tempsae.text.sources import text_of

_PIECES = "weights-*.safetensors"


class CircuitJob:
    def __init__(self, settings: CircuitSettings) -> None:
        self._settings, self._least = settings, min(LEAST_FIRINGS, settings.firings)
        self._runs = members.in_order([Run(path) for path in settings.runs])  # type: ignore[union-attr]
        sites = [run.require_site("circuit") for run in self._runs]
        self._layers = [site.layer for site in sites]
        self._more = text_of(settings) if settings.data else None
        self._model = LanguageModel.for_run(replace(sites[-1], centred=False), settings)  # each block centres itself
        # The check sees no gradients, so they get only the precision that has the range of float32 and most digits.
        self._model.precisions = tuple(one for one in self._model.precisions if one == "tf32" and not settings.exact)
        self.ranks = Ranks.join(devices.choose(settings.device))

        self.identity = settings.essential() | {"runs": [run.identity for run in self._runs]}
        self.identity |= {"target": [f"{layer}/{id}" for layer, id in settings.targets()]} if settings.target else {}
        self.identity |= {"data": self._more.identity} if self._more else {}
        stem = f"{Path(sites[-1].model).name}-circuit-L{'-'.join(map(str, self._layers))}"
        self.folder = Path(settings.out or folders.default_name("runs", stem, self.identity))

    def check(self) -> None:
        """Meet every refusal before anything is written or replaced."""
        if any(self.folder.resolve() == run.path.resolve() for run in self._runs):
            raise InputError(f"{self.folder} is one of the runs to join. Choose another --out.")
        if self._more and self._more.from_stdin:
            raise InputError("A circuit must be able to read its --data again to resume. Save the text to a file.")
        sizes = {layer: run.manifest.features for layer, run in zip(self._layers[1:], self._runs[1:], strict=True)}
        for layer, feature in self._settings.targets():
            if feature >= sizes.get(layer, 0):
                choices = ", and ".join(f"{layer}/0 to {layer}/{size - 1}" for layer, size in sizes.items())
                raise InputError(
                    f"{layer}/{feature} cannot be a target. The features with an earlier run are {choices}."
                )
        if not any(self._firings.values()):
            raise InputError(f"No feature fires in {self._least} training documents. Train the runs on more text.")
        if self._model.length_class(max(run.require_site("circuit").context for run in self._runs)):
            raise InputError(
                f"At this context, {self._model.site.model} scales its positions by a sequence's whole length, so a "
                "token depends on those after it. Extract with a shorter --context."
            )
        _ = self._held_out, self._model.loaded()

    def complete(self) -> None:
        blocks = [run.block(None, self._model.device) for run in self._runs]
        if self._model.precisions:
            self._model.speed_up(self._held_out.by_sequence("tokens")[0], [block.site.point for block in blocks])
        done = self._weights().targets
        self.ranks.wait()  # so that every rank has seen the same pieces
        if len(done):
            progress.note(f"Resuming after {len(np.unique(done[['target_layer', 'target']])):,} targets.")
        for index, block in enumerate(blocks[1:], 1):
            drawn = self._firings[block.layer]
            waiting = np.setdiff1d(drawn.table["feature"], done["target"][done["target_layer"] == block.layer])
            if len(waiting):
                self._weigh(blocks[:index], block, drawn.of(waiting), most=-(-len(waiting) // self.ranks.size))

        codes = []
        for part, own in (("training", text.sample(self._runs[-1], self._settings.seed)), ("held-out", self._held_out)):
            codes += saving.write_codes(self.folder, part, own, self._runs, self._model, blocks, self.ranks)
        self.ranks.wait()
        if self.ranks.leads:
            precision = self._model.tracer().precision
            saving.finish(self.folder, self.identity, self._runs, self._weights(), self._held_out, codes, precision)
            for piece in self.folder.glob(_PIECES):
                piece.unlink()
        self.ranks.wait()

    @cached_property
    def _firings(self) -> dict[int, Firings]:
        """Of each later block's targets."""
        return {layer: self._draw(run, layer) for run, layer in zip(self._runs[1:], self._layers[1:], strict=True)}

    def _draw(self, run: Run, layer: int) -> Firings:
        settings, n = self._settings, run.manifest.features
        named = np.array([feature for own, feature in settings.targets() if own == layer], int)
        codes = with_repeats([run.training_codes], run.require_site("circuit").opening_length)
        wanted = named if settings.target else np.arange(n)
        drawn = draw(codes, strengths(run.training_codes, n), wanted, settings.firings, settings.seed)
        counts = np.bincount(drawn.table["feature"], minlength=n)
        if len(rare := named[counts[named] < self._least]):
            raise InputError(
                f"{layer}/{rare[0]} fires strongly in {counts[rare[0]]} training documents, and its sources can be "
                f"weighed only from {self._least}. Leave it out, or train {run.path} on more text."
            )
        return drawn.of(np.flatnonzero(counts >= self._least))

    @cached_property
    def _held_out(self) -> Codes:
        if not self._more:
            return text.held_out(self._runs)
        read = max(
            (run.manifest.documents for run in self._runs if run.manifest.data == self._more.identity), default=0
        )
        sequences = tokenise(self._more.documents(), self._model.tokenizer, self._model.site)
        unread = dropwhile(lambda sequence: sequence.document < read, sequences)
        if not (first := next(chunked(unread, lambda sequence: len(sequence.ids), self._settings.tokens), None)):
            raise InputError("--data has no text beyond what the runs read. Give other text, or leave it out.")
        return text.held_out(self._runs, [text.Candidate(text.of_sequences(first), self._more.identity)])

    def _weigh(self, sources: Sequence[Block], target: Block, waiting: Firings, most: int) -> None:
        mine = list(pieces(waiting, sources, most))[self.ranks.rank :: self.ranks.size]
        total, done = sum(map(len, mine)), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress.step(f"Weighing the sources of block {target.layer}", done, total)

        for piece in mine:
            name = _PIECES.replace("*", f"{target.layer}-{piece.table['feature'][0]}")
            with devices.products_in(self._model.tracer().precision, self._model.device):  # backward passes too
                found = weigh(self._model, sources, target, piece, advance)
            files.write_arrays(self.folder / name, found.arrays())

    def _weights(self) -> CircuitTables:
        return CircuitTables.joined(
            [CircuitTables.from_arrays(files.read_arrays(path)) for path in self.folder.glob(_PIECES)]
        )
