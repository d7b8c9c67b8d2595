"""A causal language model, read and edited through nnsight at any of its blocks."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from tempsae.base import devices, progress
from tempsae.base.errors import InputError, TempsaeError
from tempsae.lm import checks, fast_layers, hub
from tempsae.lm.layout import within
from tempsae.lm.precision import Deviation, fastest_accurate, outputs
from tempsae.lm.site import HookPoint, Site
from tempsae.lm.tracing import Addition, Logits, Pass, Tracer
from tempsae.sequences.batch import Batch
from tempsae.settings.model import ModelOptions

OUTLIER_FACTOR = 5.0  # a token is masked when its norm exceeds the median by this factor


class NotFinite(TempsaeError):
    """The model gave an inf or a NaN."""


class NoFloat32(TempsaeError):
    """The model's float32 weights cannot be loaded, so no other precision can be checked against them."""


class LanguageModel:
    """Its tokenizer and weights load on first use: the blocks up to the site, or all of them once a pass needs more."""

    def __init__(self, site: Site, device: torch.device, trust_remote_code: bool = False) -> None:
        self.site, self._trusted = site, trust_remote_code
        self.device = devices.for_results(device)
        self._runs_on = device
        self._checkpoint = site.checkpoint(trust_remote_code)
        self._tracer: Tracer | None = None
        self._whole = self._cache_checked = False
        self._lender: LanguageModel | None = None
        # Those that are left for `speed_up` to try.
        self.precisions = devices.fast_precisions(device)

    @classmethod
    def for_run(cls, site: Site, options: ModelOptions) -> Self:
        """The model that a run was trained on.

        16 bits that passed their check did so only up to the site, and with no gradients. float32 gives the same
        activations there, and is right elsewhere too. Other 16 bits are kept, since the dictionary was fitted to them.
        """
        if site.dtype_check == "passed":
            site = replace(site, dtype="float32", dtype_check=None, dtype_error=None)
        return cls(site.moved(options.model), devices.for_language_model(options.device), options.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self._checkpoint.part(AutoTokenizer)
        if hub.tokenizer_fingerprint(tokenizer) != self.site.tokenizer:
            raise InputError(f"The tokenizer of {self.site.model} has changed since extraction. Restore it.")
        return tokenizer

    @property
    def network(self) -> Any:
        """The transformers model, with as many blocks as passes have needed so far."""
        return self.tracer().network

    def loaded(self, whole: bool = False) -> Self:
        """Load and check the model now, so that a failure comes early and no rate includes the wait."""
        _ = self.tokenizer, self.tracer(whole)
        return self

    @property
    def is_whole(self) -> bool:
        """Whether all its blocks and its output matrix are loaded."""
        return self._tracer is not None and self._whole

    def at(self, site: Site) -> Self:
        """The same network, read at an earlier site."""
        other = copy(self)
        other.site, other._lender, other._tracer = site, self, None
        return other

    def tracer(self, whole: bool = False) -> Tracer:
        """The loaded and checked network: the blocks up to the site, or with `whole`, all of them and the head."""
        if self._lender:
            if (lent := self._lender.tracer(whole)) is not self._tracer:
                checks.check_site(lent, self.site)
            self._tracer = lent
        elif self._tracer is None or whole > self._whole:
            site, checkpoint = self.site, self._checkpoint
            self.unload()
            site.require_unchanged()
            blocks = None if whole else max(site.layer, 1) + 1  # the checks compare two blocks
            network = checkpoint.load(site.dtype, blocks, head=whole, device=self._runs_on)
            if self._runs_on.type == "cpu":
                fast_layers.use_in(network)
            tracer = Tracer(network, checkpoint.layout, self.device, site.centred)
            checks.check_site(tracer, site)
            self._tracer, self._whole = tracer, whole
        return self._tracer

    def unload(self) -> None:
        """Free the weights. They load again if they are needed."""
        if self._tracer is not None:
            self._tracer, self._whole = None, False
            devices.collect()

    @property
    def precision(self) -> str:
        """That of its products."""
        return self.tracer().precision if self.site.dtype == "float32" else self.site.dtype

    def use_dtype(self, dtype: str, check: str | None = None, error: float | None = None) -> None:
        """From now on run in this dtype. The rest is what its site records of the dtype's check."""
        if dtype != self.site.dtype:
            self.unload()
        self.site = replace(self.site, dtype=dtype, dtype_check=check, dtype_error=error)

    def deviations(self, sample: Sequence[np.ndarray], points: Sequence[HookPoint]) -> list[Deviation]:
        """How far its dtype is from true float32 weights on these sequences, at each of some points in order."""
        _require_embedded(self._checkpoint.config.get_text_config().vocab_size, padded(sample), self.site)
        try:
            exact = self._in_float32(sample, points)
        except NoFloat32:
            self.loaded()  # which names any fault that is not float32's own
            raise
        self.require_finite(torch.cat(exact, 1).numpy())
        return list(map(Deviation.between, outputs(self.tracer(), sample, points), exact))

    def _in_float32(self, sample: Sequence[np.ndarray], points: Sequence[HookPoint]) -> list[Tensor]:
        """16 bits are often chosen because float32 does not fit on the GPU, so the CPU is tried too."""
        self.unload()
        for device in dict.fromkeys([self._runs_on, devices.CPU]):
            twin = LanguageModel(replace(self.site, dtype="float32"), device, self._trusted)
            try:
                return outputs(twin.tracer(), sample, points)
            except (InputError, torch.OutOfMemoryError) as error:
                cause = str(error).partition(". ")[0]  # without the remedy, which is for a model that is to be used
            finally:
                twin.unload()
        raise NoFloat32(cause)

    def speed_up(self, sample: Sequence[np.ndarray], points: Sequence[HookPoint] = ()) -> None:
        """From now on use a GPU's tensor cores, in the fastest precision that is accurate on these sequences.

        That is judged at the site, at any other `points`, and at the logits if the whole model is loaded.
        Only the first call acts.
        """
        candidates, self.precisions = self.precisions, ()
        if not candidates or self.site.dtype != "float32":
            return
        tracer = self.tracer()
        tracer.precision = fastest_accurate(tracer, sample, [self.site.point, *points], self._whole, candidates)
        progress.note(f"The fastest precision that agrees with float32 on this model is {tracer.precision}.")

    def require_cache(self) -> None:
        """Refuse, by name, a model that cannot generate with a key-value cache."""
        if not self._cache_checked:
            checks.check_cache(self.tracer(whole=True), self.site)
            self._cache_checked = True

    @cached_property
    def special(self) -> np.ndarray:
        """The ids of the special tokens."""
        added = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        return np.array([*self.tokenizer.all_special_ids, *added], np.int64)

    def weights_fingerprint(self) -> str:
        """Of samples of the embedding and of the blocks up to the site, whatever files they came in."""
        network, blocks = self.network, self._checkpoint.layout.blocks
        paths = [f"{blocks}.{layer}" for layer in range(self.site.layer + 1)]
        weights = [weight for name, weight in network.named_parameters() if any(within(name, path) for path in paths)]
        digest = xxhash.xxh3_64()
        for weight in (network.get_input_embeddings().weight, *weights):
            sample = weight.flatten()[:: 1 + weight.numel() // 4096]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def length_class(self, length: int) -> int:
        """Sequences may share a pass if their lengths are of one class. Most models have only the class 0.

        With longrope, as in Phi-3, a pass that is longer than a set length rescales every position of every row.
        """
        return sum(length > longest for longest in self._checkpoint.rescaled_beyond)

    def run(
        self,
        tokens: Tensor,
        *,
        read: Sequence[HookPoint] = (),
        edits: Mapping[HookPoint, Addition] | None = None,
        logits: Logits = "none",
        cache: Any = None,
    ) -> Pass:
        """One forward pass over [rows, T] ids. Padding on the right changes nothing before it.

        Each edit adds `change(activations)` at its point, and a point that is also read is read after its edit.
        `cache=True` starts a key-value cache, and a cache from an earlier pass is continued in place. Without
        logits or a cache, no block runs after the last point.
        """
        if cache is not None:
            self.require_cache()
        beyond = any(point.layer > self.site.layer for point in (*read, *(edits or ())))
        tracer = self.tracer(whole=beyond or logits != "none")
        _require_embedded(tracer.vocabulary, tokens, self.site)
        return tracer.run(tokens, read, edits, logits, cache)

    def read(self, tokens: Tensor) -> Tensor:
        """[rows, T] ids -> [rows, T, d] at the site."""
        return self.run(tokens, read=[self.site.point]).activations[self.site.point]

    def read_rows(
        self, sequences: Sequence[np.ndarray], points: Sequence[HookPoint], batch_size: int | None = None
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """For each pass, rows of the sequences laid end to end, and their activations at each point.

        The activations may not be finite. The longest sequences go first, so that batches need little padding.
        Nothing here waits for the device.
        """
        batch_size, length = batch_size or devices.batch_tokens(self.device), np.array([*map(len, sequences)])
        starts, waiting = np.cumsum(length) - length, np.argsort(-length, kind="stable")
        classes = np.array([self.length_class(len(sequence)) for sequence in sequences])
        while len(waiting):
            candidates = waiting[: max(1, batch_size // length[waiting[0]])]
            chosen = candidates[classes[candidates] == classes[waiting[0]]]
            waiting = waiting[len(chosen) :]
            tokens = padded([sequences[index] for index in chosen])
            seen = self.run(tokens, read=points).activations
            row, position = np.nonzero(np.arange(tokens.shape[1]) < length[chosen, None])
            places = np.stack([starts[chosen][row] + position, row * tokens.shape[1] + position])
            rows, real = devices.send(torch.from_numpy(places), self.device)
            yield rows, [seen[point].flatten(0, 1).index_select(0, real) for point in points]

    def require_finite(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            remedy = "Check its weights." if self.site.dtype == "float32" else "Extract with --dtype float32."
            raise NotFinite(
                f"{self.site.model} produced an inf or a NaN in {self.site.dtype}, and it was not stored. {remedy}"
            )

    def batch(self, sequences: Sequence[np.ndarray], documents: Sequence[int], cutoff: float) -> Batch:
        """The sequences with their activations and masks, on the model's device."""
        batch = self.unchecked_batch(sequences, documents, cutoff)
        self.require_finite(batch.activations.abs().amax().cpu().numpy())
        return batch

    def unchecked_batch(self, sequences: Sequence[np.ndarray], documents: Sequence[int], cutoff: float) -> Batch:
        tokens = torch.from_numpy(np.concatenate(sequences)).long()
        activations = torch.empty(len(tokens), self.site.width, device=self.device)
        for rows, (hidden,) in self.read_rows(sequences, [self.site.point]):
            activations.index_copy_(0, rows, hidden)
        position = torch.cat([torch.arange(len(sequence)) for sequence in sequences])
        ordinary = self.usable(tokens, position, torch.zeros(len(tokens)), cutoff)
        mask = devices.send(ordinary, self.device) & (activations.norm(dim=-1) <= cutoff)
        document = torch.from_numpy(np.repeat(documents, [len(sequence) for sequence in sequences]))
        return Batch(activations, mask, position, tokens, document).to(self.device)

    def usable(self, tokens: Tensor, position: Tensor, norms: Tensor, cutoff: float) -> Tensor:
        """False at position 0, special tokens and norm outliers."""
        special = devices.send(torch.from_numpy(self.special), tokens.device)
        return (position > 0) & ~torch.isin(tokens, special) & (norms <= cutoff)

    def outlier_cutoff(self, sequences: Sequence[np.ndarray]) -> float:
        batch = self.batch([sequence[:64] for sequence in sequences], range(len(sequences)), np.inf)
        norms = batch.activations[batch.position > 0].norm(dim=-1)
        if not len(norms):
            raise InputError("The first documents are one token long, so no token could be used. Give longer text.")
        return OUTLIER_FACTOR * float(norms.median())


def _require_embedded(vocabulary: int, tokens: Tensor, site: Site) -> None:
    if tokens.is_cpu and (largest := int(tokens.max())) >= vocabulary:
        raise InputError(
            f"The text has the token id {largest}, and {site.model} has only {vocabulary} embeddings. "
            "Save the model with its own tokenizer."
        )


def padded(sequences: Sequence[np.ndarray]) -> Tensor:
    """[rows, longest] ids, padded on the right."""
    return nn.utils.rnn.pad_sequence([torch.from_numpy(ids).long() for ids in sequences], batch_first=True)
