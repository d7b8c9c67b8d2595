"""A run's folder: a dictionary for each of its blocks, their codes, and the weights between their features.

`train` makes a run at one block, whose weights are `B` and `M`. `circuit` makes one at several, with its own copy of
each dictionary, so it needs none of the runs that it came from.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tempsae.artifacts import files, folders
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.graph.circuit_tables import CircuitTables
from tempsae.graph.circuit_weights import CircuitWeights
from tempsae.graph.keys import Link, Nodes
from tempsae.graph.weights import RelationWeights, Weights
from tempsae.lm.site import Site
from tempsae.model.relations import Relations
from tempsae.runs.groups import read_given_groups
from tempsae.runs.manifest import RunManifest
from tempsae.runs.repeats import with_repeats
from tempsae.sequences.codes import CodeFiles, Codes, Groups
from tempsae.settings.base import Location

if TYPE_CHECKING:  # torch is imported only once the dictionary is asked for
    import torch

    from tempsae.model.block import Block
    from tempsae.model.dictionary import Dictionary
    from tempsae.model.fitted import Model

DICTIONARY = "dictionary.safetensors"
RELATIONS = "relations.safetensors"
CIRCUIT = "circuit.safetensors"
WORTH = "worth.safetensors"
GROUPS = "groups.safetensors"
CHECKPOINT = "checkpoint.safetensors"
LOG = "log.jsonl"

_OVERLAP = "M shows which features overlap at one token, much as their correlation does, and is no evidence of cause."
_ASSUMED = "The direction of an instantaneous edge is assumed, not identified: it runs "
_FROM_RARER = _ASSUMED + "from the rarer feature to the more frequent one."
_FROM_PEAKED = _ASSUMED + "from the feature with the heavier tails to the one with the lighter."
_FROM_SPARSITY = "The direction of an instantaneous edge is identified by the sparsity of B, if the model holds."


def codes_name(part: str, number: int) -> str:
    """`part` is "training" or "held-out"."""
    return f"codes/{part}-{number:05d}.safetensors"


def dictionary_name(layer: int | None) -> str:
    return DICTIONARY if layer is None else f"dictionary-{layer}.safetensors"


class Run:
    """A finished run. Each file is checked against its checksum when first read."""

    def __init__(self, location: Location) -> None:
        self.path, header = Path(location), folders.read_header(location, folders.RUN)
        if not header.finished:
            maker = "circuit" if "runs" in header.settings else "train"
            raise InputError(f"The run {self.path} is unfinished. Run the same `tempsae {maker}` again to resume it.")
        self.manifest = folders.read_manifest(location, folders.RUN, RunManifest)
        self.site: Site | None = self.manifest.site  # of its last block
        self.dense = self.manifest.activation == "linear"  # every feature is active at every token
        self.planted: bool = "world" in self.manifest.settings  # made by `synth`
        self.blocks = self.manifest.by_block()
        self.nodes = Nodes({layer: block.features for layer, block in self.blocks.items()})
        self.identity = files.fingerprint(self.manifest.files)
        self._written_at = self._time_of_writing()

    def _time_of_writing(self) -> int | None:
        with suppress(FileNotFoundError):
            return files.inside(self.path, next(iter(self.manifest.files), "")).stat().st_mtime_ns
        return None

    def require_unchanged(self) -> None:
        """Refuse to go on if the folder no longer holds the run that was opened. Call it before saving a result."""
        if folders.identity(self.path) != self.identity or self._time_of_writing() != self._written_at:
            raise InputError(
                f"{self.path} was replaced while this command was working on it, so nothing more is read from it or "
                "saved. Run this command again once the new run is finished."
            )

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        return files.read_arrays(files.inside(self.path, name), self.manifest.checksums[name])

    def block(self, layer: int | None, device: "torch.device") -> "Block":
        """One of its blocks, with all that is needed to read it in the model."""
        from tempsae.model.block import Block

        own, first = self.blocks[layer], self.nodes.first(layer)
        return Block(
            site=own.site or self.require_site("circuit"),
            dictionary=self.dictionaries[layer].to(device),
            cutoff=own.outlier_cutoff or np.inf,
            usual=self._stored["mean"][first : first + own.features],
            active=own.quality.l0,
        )

    @cached_property
    def dictionaries(self) -> dict[int | None, "Dictionary"]:
        import torch

        from tempsae.model.dictionary import Dictionary

        found = {}
        for layer, block in self.blocks.items():
            arrays = self._arrays(dictionary_name(layer))
            found[layer] = Dictionary(block.activation, block.k, {k: torch.from_numpy(v) for k, v in arrays.items()})
        return found

    @cached_property
    def directions(self) -> np.ndarray:
        """[nodes, d] decoder rows at unit length. Of several blocks, zero at one outside the residual stream."""
        found = {layer: dictionary.directions().numpy() for layer, dictionary in self.dictionaries.items()}
        apart = [layer for layer, own in self.blocks.items() if len(found) > 1 and own.site and not own.site.in_stream]
        width = max((rows.shape[1] for layer, rows in found.items() if layer not in apart), default=1)
        found |= {layer: np.zeros((len(found[layer]), width), np.float32) for layer in apart}
        return np.concatenate(list(found.values()))

    @cached_property
    def _stored(self) -> dict[str, np.ndarray]:
        return self._arrays(CIRCUIT if CIRCUIT in self.manifest.files else RELATIONS)

    @property
    def count(self) -> np.ndarray:
        """For each node, the tokens at which it fired in training."""
        return self._stored["count"]

    @cached_property
    def weights(self) -> Weights:
        if len(self.blocks) > 1:
            tables = CircuitTables.from_arrays(self._stored)
            if later := [self._arrays(name) for name in self.manifest.added if name != WORTH]:
                tables = CircuitTables.joined([tables, *map(CircuitTables.from_arrays, later)])
            worths = self._arrays(WORTH) if WORTH in self.manifest.added else {}
            return CircuitWeights(tables, self.nodes, self.manifest.tau, self._stored | worths)
        is_square = self.manifest.relations == "square"
        direction = _FROM_SPARSITY if is_square else _FROM_PEAKED if self.dense else _FROM_RARER
        return RelationWeights(self.relations, f"{_OVERLAP} {direction}" if self.site else direction)

    @property
    def direction(self) -> str:
        return self.weights.direction

    # For work that suits only one kind of run. Each refuses the other kind.

    def require_one_block(self) -> None:
        if len(self.blocks) > 1:
            raise InputError(f"{self.path} is a circuit, and this needs a run at one block. Give one of its runs.")

    @property
    def dictionary(self) -> "Dictionary":
        self.require_one_block()
        return self.dictionaries[None]

    @cached_property
    def relations(self) -> Relations:
        """`B` and `M`."""
        self.require_one_block()
        return Relations.from_arrays(self._stored)

    @property
    def circuit(self) -> CircuitWeights:
        if not isinstance(self.weights, CircuitWeights):
            raise InputError(f"{self.path} is a run at one block. `tempsae circuit` joins it with others.")
        return self.weights

    # Its text.

    @cached_property
    def training_codes(self) -> CodeFiles:
        return self._codes("training")

    @cached_property
    def held_out_codes(self) -> CodeFiles:
        """With text, their repeated passages are marked."""
        codes = self._codes("held-out")
        if "repeated" in self._stored:  # against the training text of all a circuit's runs
            return replace(codes, repeated=np.split(self._stored["repeated"], np.cumsum([*map(len, codes)])[:-1]))
        return with_repeats([self.training_codes, codes], self.site.opening_length) if self.site else codes

    @cached_property
    def groups(self) -> Groups | None:
        if self.manifest.groups:
            return Groups(self.manifest.groups, self._arrays(GROUPS)["group"])
        return read_given_groups(self.path)

    def _codes(self, part: str) -> CodeFiles:
        checksums = {
            name: checksum for name, checksum in self.manifest.files.items() if name.startswith(f"codes/{part}-")
        }
        codes = CodeFiles([files.inside(self.path, name) for name in checksums], self.manifest.features)
        for path, checksum in zip(codes.paths, checksums.values(), strict=True):
            files.check_content(path, checksum)
            try:
                Codes.read(path, codes.n).validate()
            except ValueError as error:
                raise files.damaged(path, f"it does not hold codes ({error})") from error
        return codes

    def overlaps(self, links: Sequence[Link]) -> list[float]:
        """The cosine of each link's two decoder vectors."""
        return [float(self.directions[link.source] @ self.directions[link.target]) for link in links]

    def require_site(self, command: str) -> Site:
        if self.site is None:
            raise InputError(
                f"`{command}` needs text and a language model, and {self.path} was trained on an array. "
                "Read its edges with `aggregate` or `report`."
            )
        return self.site

    def model(self, device: str = "cpu") -> "Model":
        from tempsae.model.fitted import Model

        return Model(self.dictionary.to(device), self.relations)


def warn_of_equal_weights(runs: Sequence[Run]) -> None:
    for one, other in combinations(runs, 2):
        if one.site and one.site.repeats(other.site):
            progress.warn(
                f"{one.path} and {other.path} name two revisions, but their weights up to block {one.site.layer} are "
                "the same. So this compares a model with itself."
            )


def finish_run(folder: Path, model: "Model", written: Sequence[Path], **fields: Any) -> None:
    """Save the model, and mark the run finished. `written` are its other files, and `fields` its manifest's."""
    dictionary = model.dictionary
    checksums = {
        DICTIONARY: files.write_arrays(folder / DICTIONARY, dictionary.arrays()),
        RELATIONS: files.write_arrays(folder / RELATIONS, model.relations.arrays()),
    }
    checksums |= {path.relative_to(folder).as_posix(): files.checksum_of(path) for path in written}
    fields |= {"width": dictionary.width, "features": dictionary.features, "tau": model.tau, "k": dictionary.k}
    folders.write_manifest(
        folder, folders.RUN, RunManifest(activation=dictionary.activation, files=checksums, **fields)
    )
    (folder / CHECKPOINT).unlink(missing_ok=True)


def read_log(folder: Path) -> list[dict[str, Any]]:
    """Stage 1's entries so far. A line that a kill cut short is left out."""
    path, entries = files.inside(folder, LOG), []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return entries
