"""A circuit's folder while it is made or added to.

Until the manifest records their checksums, its files carry their own. One that fails is deleted, and so made again.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tempsae.artifacts import files, folders
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.base.ranks import Ranks
from tempsae.circuits.firings import strengths
from tempsae.circuits.stored import Stored
from tempsae.graph.circuit_tables import CircuitTables
from tempsae.graph.context_figures import ContextFigures
from tempsae.lm import vocabulary
from tempsae.lm.language_model import LanguageModel
from tempsae.model.block import Block
from tempsae.runs.folder import CIRCUIT, WORTH, Run, codes_name, dictionary_name
from tempsae.runs.manifest import RunManifest
from tempsae.runs.migrations import pieces
from tempsae.runs.results import ResultFiles
from tempsae.sequences.codes import CodeFiles, Codes

_CHUNK_TOKENS = 32_768
_PIECES = "weights-*.safetensors"


class CircuitFolder:
    def __init__(self, path: Path, runs: Sequence[Run]) -> None:
        self._path, self._runs = path, runs

    def finished(self) -> Run | None:
        return Run(self._path) if folders.finished(self._path, folders.RUN) else None

    def is_current(self, sample_size: int) -> bool:
        """Whether the finished circuit holds every piece, and has its figures from a sample of this size."""
        figures = Run(self._path).manifest.context
        return not self._unrecorded(WORTH, _PIECES) and figures is not None and figures.sample_size == sample_size

    def drop_damaged(self) -> None:
        finished = self.finished()
        for path in self._unrecorded(WORTH, _PIECES, "codes/*.safetensors"):
            try:
                pieces.seal_if_sound(path)
                arrays = files.read_sealed(path)
            except InputError:
                progress.note(f"{path} is damaged, so it is made again.")
                path.unlink()
                continue
            if (
                finished
                and path.match(_PIECES)
                and _targets(CircuitTables.from_arrays(arrays)) & _targets(finished.circuit.tables)
            ):
                path.unlink()  # it is in the circuit already, and a kill left it behind

    def _unrecorded(self, *patterns: str) -> list[Path]:
        finished = self.finished()
        recorded = finished.manifest.checksums if finished else {}
        found = (path for pattern in patterns for path in sorted(self._path.glob(pattern)))
        return [path for path in found if self._name(path) not in recorded]

    def _name(self, path: Path) -> str:
        return path.relative_to(self._path).as_posix()

    def _write(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        for run in self._runs:
            run.require_unchanged()
        files.write_sealed(self._path / name, arrays)
        files.read_sealed(self._path / name)

    # Worth and weights.

    def save_worth(self, arrays: dict[str, np.ndarray]) -> None:
        """Of the later blocks' features. The first block's are no targets, and have none."""
        self._write(WORTH, {name: np.pad(own, (self._runs[0].manifest.features, 0)) for name, own in arrays.items()})

    def worth(self) -> dict[str, np.ndarray]:
        """Empty if it is not known."""
        return files.read_sealed(self._path / WORTH) if (self._path / WORTH).exists() else {}

    def save_piece(self, piece: CircuitTables) -> None:
        self._write(_PIECES.replace("*", "{}-{}".format(*min(_targets(piece)))), piece.arrays())

    def weighed(self) -> set[tuple[int, int]]:
        """Each target's block and id."""
        finished = self.finished()
        return _targets(self._new_tables()) | (_targets(finished.circuit.tables) if finished else set())

    def _new_tables(self) -> CircuitTables:
        return CircuitTables.joined(
            [CircuitTables.from_arrays(files.read_sealed(path)) for path in self._unrecorded(_PIECES)]
        )

    # Codes.

    def write_codes(self, part: str, text: Codes, model: LanguageModel, blocks: Sequence[Block], ranks: Ranks) -> None:
        """The ranks share out the chunks, and skip those already written."""
        done, stored = 0, Stored(self._runs, text)
        for number, chunk in enumerate(text.pieces(_CHUNK_TOKENS)):
            if number % ranks.size == ranks.rank and not (self._path / codes_name(part, number)).exists():
                self._write(codes_name(part, number), stored.codes(chunk, model, blocks).arrays())
            progress.step(f"Encoding {part} tokens", done := done + len(chunk), len(text))

    def held_out(self, text: Codes) -> Codes:
        """The saved codes of this text, with its repeated passages marked."""
        paths = sorted(self._path.glob("codes/held-out-*.safetensors"))
        codes = Codes.joined(list(CodeFiles(paths, sum(run.manifest.features for run in self._runs))))
        return replace(codes, repeated=~text.fresh)

    # The manifest.

    def extend(self, figures: ContextFigures) -> None:
        """Record what was added to a finished circuit. Its identity stays, and so do the results saved in it."""
        circuit, added = Run(self._path), self._checksums(WORTH, _PIECES)
        with ResultFiles(circuit).writing(folders.RUN.manifest):
            manifest = msgspec.structs.replace(circuit.manifest, added=circuit.manifest.added | added, context=figures)
            folders.write_manifest(self._path, folders.RUN, manifest)

    def finish(self, settings: dict[str, Any], held_out: Codes, figures: ContextFigures, precision: str) -> None:
        runs, sites = self._runs, [run.require_site("circuit") for run in self._runs]
        checksums = self._checksums("codes/training-*.safetensors", "codes/held-out-*.safetensors")
        checksums[CIRCUIT] = files.write_arrays(self._path / CIRCUIT, self._arrays(held_out))
        for run, site in zip(runs, sites, strict=True):
            name = dictionary_name(site.layer)
            checksums[name] = files.write_arrays(self._path / name, run.dictionary.arrays())
        if (tokenizer := files.inside(runs[-1].path, vocabulary.FILE)).exists():
            checksums[vocabulary.FILE] = files.write_bytes(self._path / vocabulary.FILE, tokenizer.read_bytes())
        last, documents = runs[-1].manifest, int(held_out.document[-1]) + 1
        manifest = RunManifest(
            settings=settings,
            width=last.width,
            features=sum(run.manifest.features for run in runs),
            tau=max(site.context for site in sites) - 1,
            activation=last.activation,
            k=last.k,
            quality=replace(last.quality, tokens=int(held_out.mask.sum()), documents=documents),
            # Each block centres its own activations.
            site=replace(sites[-1], centred=False, precision=None if precision == "float32" else precision),
            data=last.data,
            documents=max(run.manifest.documents for run in runs),
            relations="circuit",
            doubts=list(dict.fromkeys(doubt for run in runs for doubt in run.manifest.doubts)),
            blocks=[run.blocks[None] for run in runs],
            context=figures,
            files=checksums,
            added=self._checksums(WORTH),
        )
        for run in runs:
            run.require_unchanged()
        folders.write_manifest(self._path, folders.RUN, manifest)
        for piece in self._path.glob(_PIECES):
            piece.unlink()

    def _arrays(self, held_out: Codes) -> dict[str, np.ndarray]:
        arrays = self._new_tables().arrays() | {"repeated": ~held_out.fresh & held_out.mask}
        for name in ("count", "mean", "sd"):
            arrays[name] = np.concatenate([getattr(run.relations, name) for run in self._runs])
        strength = [strengths(run.training_codes, run.manifest.features) for run in self._runs]
        return arrays | {"strength": np.concatenate(strength)}

    def _checksums(self, *patterns: str) -> dict[str, files.Checksum]:
        """Of files that are checked once more, as they are taken up."""
        paths = self._unrecorded(*patterns)
        for path in paths:
            files.read_sealed(path)
        return {self._name(path): files.checksum_of(path) for path in paths}


def _targets(tables: CircuitTables) -> set[tuple[int, int]]:
    return set(tables.targets[["target_layer", "target"]].tolist())
