"""From a store to a finished run, by one of three routes: joint training, a frozen SAE, or the square solver."""

import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tempsae import devices, progress
from tempsae.artifacts import capacity, files, folders
from tempsae.codes import CodeFiles, Codes
from tempsae.errors import InputError
from tempsae.fit import encoding
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.loop import Stage1, run_stage1
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.trainer import Trainer
from tempsae.fit.refit import moments
from tempsae.fit.refit.solver import default_penalty, refit
from tempsae.lm import vocabulary
from tempsae.model.dictionary import Dictionary
from tempsae.model.relations import Relations, Usage
from tempsae.ranks import Ranks
from tempsae.runs.folder import CHECKPOINT, Model, finish_run
from tempsae.settings.fitting import TrainSettings
from tempsae.store.reader import Store
from tempsae.store.split import Split, first_tokens, split

LOW_EXPLAINED_VARIANCE = 0.5
_DENSE_ENTRIES = 100_000_000  # the most dense code values that a run keeps from each side of the split


def check_shape(settings: TrainSettings, latents: int, width: int, device: torch.device, ranks: Ranks) -> None:
    """Refuse what cannot work, or cannot fit in memory, whatever the data."""
    if settings.solver == "ica":
        if ranks.size > 1:
            raise InputError("--solver ica runs in one process. Start it without torchrun.")
        if latents > width:
            raise InputError(f"ICA finds at most {width} features here, one for each dimension. Lower --latents.")
        return
    needed = moments.memory_needed(min(latents, settings.keep or latents), settings.tau, device) * settings.refit
    remedy = "Lower --tau, or relate fewer features with --keep."
    if not settings.sae:
        if settings.topk > latents:
            raise InputError(f"--topk {settings.topk} is above the {latents} features. Lower it, or raise --latents.")
        needed = max(needed, Plan.of(settings, latents, width, 1).memory(width, fused=device.type == "cpu"))
        remedy = "Lower --latents, --tau or --batch-size" + ("." if settings.topk else ", or use a --topk above 0.")
    capacity.need_memory(needed + (1 << 29), remedy, devices.memory(device))


@dataclass
class Fitting:
    settings: TrainSettings
    store: Store
    latents: int
    folder: Path
    device: torch.device
    ranks: Ranks

    @cached_property
    def _split(self) -> Split:
        return split(self.store)

    @cached_property
    def _training_tokens(self) -> int:
        return int(self.store.index.length[self._split.training].sum())

    @cached_property
    def _plan(self) -> Plan:
        return Plan.of(
            self.settings, self.latents, self.store.width, self._training_tokens, int(self.store.index.length.max())
        )

    def check(self) -> None:
        """Refuse what this store or the disk rules out, before any long work."""
        settings = self.settings
        if settings.tau >= (longest := self.store.index.length.max()):
            raise InputError(
                f"--tau {settings.tau} is not below the length of the longest sequence, {longest}. "
                f"Use --tau {longest - 1} or less, or extract longer sequences."
            )
        if self.store.site and (self.store.index.length[self._split.held_out] - 1).sum() < 2:
            raise InputError("The held-out documents have fewer than two used tokens. Extract more, or longer, text.")
        if settings.solver == "adam" and not settings.sae:
            self._need_disk(settings.topk or self.latents, 0.6 * self._plan.memory(self.store.width))

    def _kept_sequences(self, l0: float) -> tuple[np.ndarray, np.ndarray]:
        most = self.store.tokens if l0 < self.latents else _DENSE_ENTRIES // self.latents
        training = first_tokens(self.store, self._split.training, min(most, self.settings.refit_tokens))
        return training, first_tokens(self.store, self._split.held_out, most)

    def _need_disk(self, l0: float, besides: float) -> None:
        tokens = sum(self.store.index.length[ids].sum() for ids in self._kept_sequences(l0))
        written = sum(path.stat().st_size for path in self.folder.glob("codes/*.safetensors"))
        needed = tokens * (8 * l0 + 17) + besides - written
        capacity.need_disk(self.folder, needed, "Lower --refit-tokens, or choose another --out.")

    def joint(self, identity: dict[str, Any]) -> Stage1:
        plan, settings = self._plan, self.settings
        epochs = plan.tokens / self._training_tokens
        progress.note(
            f"Training {plan.latents:,} features on {plan.tokens:,} tokens: {epochs:.3g} epochs of the "
            f"{self._training_tokens:,} not held out, in {plan.steps:,} steps of {plan.batch_size:,}."
        )
        if not (self.folder / CHECKPOINT).exists():
            self._drop_codes()
        if plan.batch_size < self.store.index.length.max() <= plan.tokens:
            progress.warn("A step takes at least one whole sequence, so longer ones repeat. Raise --batch-size.")
        loader = Loader(self.store, self._split.training, plan, self.device, self.ranks)
        trainer = Trainer(plan, self.store.width, loader, self.device, self.ranks)
        stage1 = run_stage1(trainer, self.folder, self.ranks, settings.checkpoint_every, settings.wandb)
        dictionary, edges, order = (
            trainer.model.dictionary(),
            trainer.model.edges(),
            trainer.model.order.cpu().numpy(),
        )
        del trainer
        training, held_out = self._encode(dictionary)
        fields: dict[str, Any] = {"plan": asdict(plan), "steps": plan.steps, "tokens": plan.tokens}
        fields |= {"tokens_per_second": stage1.tokens_per_second}
        if settings.refit:
            relations, facts = self._refit(training)
            fields = facts | fields
        else:
            relations = Relations.of(edges, plan.tau, Usage.of(training, training.n), order)
            fields["relations"] = "joint"
        self._finish(identity, Model(dictionary, relations), training, held_out, fields)
        return stage1

    def frozen(self, identity: dict[str, Any], dictionary: Dictionary, neuronpedia: str | None) -> None:
        training, held_out = self._encode(dictionary.to(self.device))
        explained = encoding.quality(held_out).explained_variance  # now, so that a wrong SAE shows before the refit
        progress.note(f"The SAE explains {explained:.1%} of the variance of this store's held-out tokens.")
        if explained < LOW_EXPLAINED_VARIANCE:
            progress.warn(
                f"That explained variance is low (under {LOW_EXPLAINED_VARIANCE:.0%}), so these may not be the "
                "activations that it was trained on, and its edges may mean little. Use `extract --sae`."
            )
        relations, facts = self._refit(training)
        self._finish(identity, Model(dictionary, relations), training, held_out, facts | {"neuronpedia": neuronpedia})

    def square(self, identity: dict[str, Any]) -> None:
        from tempsae.fit.square.as_model import dictionary_of, relations_of
        from tempsae.fit.square.solver import solve

        settings, store = self.settings, self.store
        ids = first_tokens(store, self._split.training, settings.tokens or store.tokens)
        groups = store.grouped(ids, max(1024, (1 << 22) // store.width))
        fit = solve(
            lambda: (store.read(group, self.device) for group in groups),
            tau=settings.tau,
            latents=self.latents,
            seed=settings.seed,
            device=self.device,
        )
        dictionary = dictionary_of(fit)
        self._drop_codes()
        training, held_out = self._encode(dictionary.to(self.device))
        fields = {"relations": "square", "doubts": fit.doubts, "tokens": int(store.index.length[ids].sum())}
        model = Model(dictionary, relations_of(fit, Usage.of(training, training.n)))
        self._finish(identity, model, training, held_out, fields)

    def _drop_codes(self) -> None:
        """An earlier attempt's codes suit only the dictionary that it had reached."""
        for stale in self.folder.glob("codes/*.safetensors") if self.ranks.leads else ():
            if re.fullmatch(folders.RUN.contents, f"codes/{stale.name}"):
                stale.unlink()

    def _encode(self, dictionary: Dictionary) -> tuple[CodeFiles, CodeFiles]:
        l0: float = dictionary.features if dictionary.dense else dictionary.k
        if not l0:
            sample = self.store.read(first_tokens(self.store, self._split.held_out, 1024), dictionary.device)
            l0 = 2 ** np.ceil(np.log2(1 + Codes.of(sample, dictionary).z.nnz / len(sample)))
            l0 = min(l0, dictionary.features - 1)
        self._need_disk(l0, 8 * dictionary.features * dictionary.width)
        training, held_out = (
            encoding.write_codes(self.folder, part, dictionary, self.store, ids, l0, self.ranks)
            for part, ids in zip(("training", "held-out"), self._kept_sequences(l0), strict=True)
        )
        return training, held_out

    def _refit(self, training: CodeFiles) -> tuple[Relations, dict[str, Any]]:
        """The relations, and what the manifest records of them."""
        settings, ranks = self.settings, self.ranks
        mine = CodeFiles(training.paths[ranks.rank :: ranks.size], training.n)
        usage = Usage.of(mine, mine.n, ranks, self.device)
        kept = np.sort(np.argsort(-usage.order())[: settings.keep])
        penalty = settings.refit_penalty or default_penalty(usage.tokens)
        progress.note(
            f"Refitting B and M for {len(kept):,} features on {usage.tokens:,} tokens, at penalty {penalty:.3g}."
        )
        sums = moments.Moments(mine.only(kept), len(kept), settings.tau, self.device, ranks)
        facts = {"relations": "refit", "refit_penalty": penalty, "tokens": usage.tokens}
        return refit(sums, penalty).widened(kept, usage), facts

    def _finish(
        self,
        identity: dict[str, Any],
        model: Model,
        training: CodeFiles,
        held_out: CodeFiles,
        fields: dict[str, Any],
    ) -> None:
        if self.ranks.leads:
            written = [*training.paths, *held_out.paths]
            if (tokenizer := files.inside(self.store.path, vocabulary.FILE)).exists():
                written.append(self.folder / vocabulary.FILE)
                files.write_bytes(written[-1], tokenizer.read_bytes())
            origin = {key: self.store.manifest[key] for key in ("site", "outlier_cutoff")}
            origin["data"] = self.store.manifest["settings"].get("data")
            origin["documents"] = int(self.store.index.document.max()) + 1
            fields = origin | fields | {"quality": asdict(encoding.quality(held_out))}
            finish_run(self.folder, identity, model, written, fields)
        self.ranks.wait()
