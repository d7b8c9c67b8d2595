"""The runs that are measured. Each has a fixed folder, so one that is finished is never made again."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import tempsae
from tempsae.lm import hub
from tempsae.settings.common import SEED

OTHER_SEED = 789


@dataclass
class Subjects(ABC):
    folder: Path
    trained: str  # the model
    data: str | None
    changes: list[str]  # of the recipes

    @abstractmethod
    def circuit(self, random: bool = False) -> tuple[Path, int]:
        """With its edges selected; and the samples for their test."""

    @abstractmethod
    def run(self, random: bool = False, seed: int = SEED) -> Path:
        """At one block, with its edges selected."""

    @abstractmethod
    def for_outside_check(self) -> Path: ...

    def model(self, random: bool) -> str:
        """The trained model, or its configuration and tokenizer with weights that were never trained."""
        if not random:
            return self.trained
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        if not (folder := self.folder / "random-model").exists():
            name, unfinished = hub.canonical(self.trained), folder.with_suffix(".partial")
            torch.manual_seed(SEED)
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).save_pretrained(unfinished)
            AutoTokenizer.from_pretrained(name).save_pretrained(unfinished)
            unfinished.rename(folder)
        return str(folder)


class RecipeRuns(Subjects):
    """What the README's commands make."""

    def circuit(self, random: bool = False) -> tuple[Path, int]:
        point = self._recipe("circuit", random, SEED)
        return point.steps["circuit"].path, point.steps["intervene"].samples

    def run(self, random: bool = False, seed: int = SEED) -> Path:
        return self._recipe("quickstart", random, seed).steps["aggregate"].path

    def for_outside_check(self) -> Path:
        return self.run()

    def _recipe(self, name: str, random: bool, seed: int) -> Any:
        changes = [f"extract.model={self.model(random)}", *([f"extract.data={self.data}"] if self.data else [])]
        changes += [f"train.seed={seed}"] if seed != SEED else []
        own = [
            one.removeprefix(f"{name}:")
            for one in self.changes
            if ":" not in one.split("=")[0] or one.startswith(f"{name}:")
        ]
        out = self.folder / f"{name}{'-random' * random}{f'-{seed}' * (seed != SEED)}"
        return tempsae.run(name, set=changes + own, out=out).points[0]


class ReferenceRuns(Subjects):
    """4,096 features at blocks 1 and 3. A random model's runs have half as many, and less text."""

    def circuit(self, random: bool = False) -> tuple[Path, int]:
        store = self._store(1, 700_000 if random else 800_000, random)
        shape: dict[str, Any] = {"latents": 2048 if random else 4096, "topk": 32, "tau": 1, "alpha": 0, "refit": False}
        early = tempsae.train(store, **shape, tokens=1_600_000, out=self._named("early", random)).path
        path = tempsae.circuit([early, self.run(random)], out=self._named("circuit", random)).path
        tempsae.aggregate(path, min_lag=2)
        return path, 64

    def run(self, random: bool = False, seed: int = SEED) -> Path:
        store = self._store(3, 700_000 if random else 2_000_000, random)
        shape: dict[str, Any] = {"latents": 2048, "alpha": 0} if random else {"latents": 4096}
        path = tempsae.train(store, **shape, topk=32, tau=20, seed=seed, out=self._named(f"run-{seed}", random)).path
        tempsae.aggregate(path, min_lag=2, top=50 if random else 100)
        return path

    def for_outside_check(self) -> Path:
        shape: dict[str, Any] = {"latents": 4096, "topk": 40, "tau": 1, "alpha": 0, "refit": False}
        return tempsae.train(self._store(3, 2_000_000, False), **shape, out=self.folder / "outside").path

    def _store(self, layer: int, tokens: int, random: bool) -> Path:
        out, data = self._named(f"store-{layer}", random), self.data or ()
        return tempsae.extract(model=self.model(random), layer=layer, data=data, tokens=tokens, out=out).path

    def _named(self, name: str, random: bool) -> Path:
        return self.folder / f"{name}{'-random' * random}"
