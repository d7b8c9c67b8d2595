"""What one `train` works from, all opened before any work: its data, its SAE if any, and its folder."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tempsae.artifacts import folders
from tempsae.base import devices
from tempsae.base.ranks import ALONE, Ranks
from tempsae.fit.joint.plan import FEATURES_PER_DIMENSION, Plan
from tempsae.model.dictionary import Dictionary
from tempsae.runs import migrations
from tempsae.saes import pretrained
from tempsae.settings.training import STREAM_OPTIONS, TrainSettings
from tempsae.store.dtype import settle_dtype
from tempsae.store.reader import Store
from tempsae.store.split import Split, first_tokens, split
from tempsae.store.stream import Stream

_DENSE_ENTRIES = 100_000_000  # the most dense code values that a run keeps from each side of the split


@dataclass
class TrainingJob:
    settings: TrainSettings
    source: Store | Stream  # a stream has a `store` only once the folder is claimed
    latents: int
    identity: dict[str, Any]  # all that decides the result
    folder: Path
    device: torch.device = devices.CPU
    ranks: Ranks = ALONE
    frozen: Dictionary | None = None  # a pretrained SAE
    about_sae: dict[str, Any] = field(default_factory=dict)  # for the manifest
    doubts: list[str] = field(default_factory=list)  # the mismatches that were allowed, and what the refit left out

    @classmethod
    def open(cls, settings: TrainSettings) -> "TrainingJob":
        """Writes nothing."""
        ranks = Ranks.join(device := devices.choose(settings.device))
        sae = pretrained.describe(str(settings.sae)) if settings.sae else None
        find_model = partial(pretrained.language_model, settings, sae)
        source = Store(settings.store) if settings.store else Stream(settings, ranks, find_model)
        site, width = source.site, source.width
        trusted, stored = settings.trust_remote_code, bool(settings.store)
        doubts = sae.check(site, width, trusted, stored, settings.allowed) if sae else []
        frozen = sae.dictionary if sae else None
        usual = width if settings.solver == "ica" else FEATURES_PER_DIMENSION * width
        latents = frozen.features if frozen else settings.latents or usual
        stem = f"{Path(site.model).name}-L{site.layer}" if site else "array"
        identity = partial(_identity, settings, source, latents, frozen)

        def folder() -> Path:
            name = f"{stem}-n{latents}-tau{settings.tau}"
            return Path(settings.out or folders.default_name("runs", name, identity()))

        if isinstance(source, Stream):  # its dtype is part of the identity
            settle_dtype([source.extraction], lambda: [folder() / "text"], settings, settings.overwrite)
        doubts += source.site.doubts if source.site else []
        about_sae = {"neuronpedia": sae.neuronpedia} if sae else {}
        job = cls(settings, source, latents, identity(), folder(), device, ranks, frozen, about_sae, doubts)
        if settings.solver == "adam" and not sae:
            job._decide_settling()
        return job

    def _decide_settling(self) -> None:
        """The choice is recorded even at its default, though only --no-settle changes a folder's name."""
        if not self.settings.overwrite and migrations.began_before_settling(self.folder):
            self.settings = replace(self.settings, settle=False)
            self.identity.pop("settle", None)
        else:
            self.identity["settle"] = self.settings.settle

    @cached_property
    def store(self) -> Store:
        return self.source if isinstance(self.source, Store) else self.source.read(self.folder)

    @cached_property
    def split(self) -> Split:
        return split(self.store)

    @cached_property
    def training_tokens(self) -> int:
        return int(self.store.index.length[self.split.training].sum())

    @cached_property
    def plan(self) -> Plan:
        longest = int(self.store.index.length.max())
        return Plan.decided(self.settings, self.latents, self.source.width, self.training_tokens, longest)

    def kept_sequences(self, l0: float) -> tuple[np.ndarray, np.ndarray]:
        """Those whose codes the run keeps, from each side of the split, if `l0` features are active at a token."""
        most = self.store.tokens if l0 < self.latents else _DENSE_ENTRIES // self.latents
        training = first_tokens(self.store, self.split.training, min(most, self.settings.refit_tokens))
        return training, first_tokens(self.store, self.split.held_out, most)


def _identity(
    settings: TrainSettings, source: Store | Stream, latents: int, frozen: Dictionary | None
) -> dict[str, Any]:
    """The store and the SAE are known by their content and not their place."""
    identity = {name: value for name, value in settings.essential().items() if name not in STREAM_OPTIONS}
    identity["latents"] = latents
    identity |= {"store": source.identity} if isinstance(source, Store) else source.identity
    if frozen:
        digest = xxhash.xxh3_64(f"{frozen.activation} {frozen.k}".encode())
        for array in frozen.arrays().values():
            digest.update(array.data)
        identity["sae"] = digest.hexdigest()
    return identity
