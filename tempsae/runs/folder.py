"""A run's folder: the dictionary, the relations, and the codes that every later command works from."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tempsae.artifacts import files, folders
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.graph import ranking
from tempsae.graph.keys import Key, Link, Nodes
from tempsae.graph.neighbours import neighbours
from tempsae.lm.site import Site
from tempsae.model.relations import Entries, Relations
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
GROUPS = "groups.safetensors"
CHECKPOINT = "checkpoint.safetensors"
LOG = "log.jsonl"

_ASSUMED = "The direction of an instantaneous edge is assumed, not identified: it runs "
_FROM_RARER = _ASSUMED + "from the rarer feature to the more frequent one."
_FROM_PEAKED = _ASSUMED + "from the feature with the heavier tails to the one with the lighter."
_FROM_SPARSITY = "The direction of an instantaneous edge is identified by the sparsity of B, if the model holds."


def codes_name(part: str, number: int) -> str:
    """`part` is "training" or "held-out"."""
    return f"codes/{part}-{number:05d}.safetensors"


def maker_of(header: folders.Header) -> str:
    """The command that began a run's folder."""
    return "circuit" if "runs" in header.settings else "train"


class Run:
    """A finished run. Each file is checked against its checksum when first read."""

    maker = "train"

    def __init__(self, location: Location) -> None:
        self.path, header = Path(location), folders.read_header(location, folders.RUN)
        if (maker := maker_of(header)) != self.maker:
            raise InputError(f"{self.path} is a circuit, and this needs a run at one block. Give one of its runs.")
        if not header.finished:
            raise InputError(f"The run {self.path} is unfinished. Run the same `tempsae {maker}` again to resume it.")
        self.manifest = folders.read_manifest(location, folders.RUN, RunManifest)
        self.site: Site | None = self.manifest.site
        self.dense = self.manifest.activation == "linear"  # every feature is active at every token
        self.planted: bool = "world" in self.manifest.settings  # made by `synth`
        self.nodes = Nodes({None: self.manifest.features})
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
        return files.read_arrays(files.inside(self.path, name), self.manifest.files[name])

    @cached_property
    def dictionary(self) -> "Dictionary":
        return self._dictionary(DICTIONARY, self.manifest.activation, self.manifest.k)

    def _dictionary(self, file: str, activation: str, k: int) -> "Dictionary":
        import torch

        from tempsae.model.dictionary import Dictionary

        weights = {name: torch.from_numpy(array) for name, array in self._arrays(file).items()}
        return Dictionary(activation, k, weights)

    def block(self, layer: int | None, device: "torch.device") -> "Block":
        """One of its sites, with all that is needed to read it in the model."""
        from tempsae.model.block import Block

        cutoff, l0 = self.manifest.outlier_cutoff or np.inf, self.manifest.quality.l0
        return Block(self.require_site("circuit"), self.dictionary.to(device), cutoff, self.relations.mean, l0)

    @cached_property
    def directions(self) -> np.ndarray:
        """[nodes, d] decoder rows at unit length."""
        return self.dictionary.directions().numpy()

    @cached_property
    def relations(self) -> Relations:
        return Relations.from_arrays(self._arrays(RELATIONS))

    @cached_property
    def training_codes(self) -> CodeFiles:
        return self._codes("training")

    @cached_property
    def held_out_codes(self) -> CodeFiles:
        """With text, their repeated passages are marked."""
        codes = self._codes("held-out")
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

    @property
    def direction(self) -> str:
        """How the direction of instantaneous edges was decided, as a sentence."""
        return _FROM_SPARSITY if self.manifest.relations == "square" else _FROM_PEAKED if self.dense else _FROM_RARER

    def links(self, keys: Sequence[Key]) -> list[Link]:
        return ranking.links_of(self.relations, keys)

    def entry_strengths(self) -> Entries:
        """Each entry with its strength as its weight, so that no rescaling of a feature changes it."""
        return self.relations.edges._replace(weight=self.relations.strength(self.relations.edges))

    def overlaps(self, links: Sequence[Link]) -> list[float]:
        """The cosine of each link's two decoder vectors."""
        return [float(self.directions[link.source] @ self.directions[link.target]) for link in links]

    def neighbours(self, nodes: list[int], count: int) -> dict[int, list[Link]]:
        return neighbours(self.relations, nodes, count)

    def unexplained(self, node: int) -> dict[str, float]:
        """For each earlier block, the share of the node that its edges from there leave."""
        return {}

    def neuronpedia(self, layer: int | None) -> str | None:
        """The path of the pages of a site's SAE."""
        return self.manifest.neuronpedia

    def was_weighed(self, source: int, target: int) -> bool:
        """Whether the pair could have had a weight. If not, its having none says nothing."""
        return bool(np.isin([source, target], self.relations.kept).all())

    def is_testable(self, link: Link) -> bool:
        """At one token and one site, an edit only measures how two vectors overlap."""
        return link.lag > 0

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
