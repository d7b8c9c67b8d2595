"""A causal language model, read and edited through nnsight at any of its blocks."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from tempsae import devices
from tempsae.batch import Batch
from tempsae.errors import InputError, TempsaeError
from tempsae.kernels import matmul
from tempsae.lm import hub
from tempsae.lm.site import Point, Site

OUTLIER_FACTOR = 5.0  # a token is masked when its norm exceeds the median by this factor
_ORDER = ("input", "attention", "mlp", "output")  # within a block

Change = Callable[[Tensor], Tensor]


class Pass(NamedTuple):
    """What one forward pass gave."""

    activations: dict[Point, Tensor]  # each [rows, T, d], in float32
    logits: Tensor  # [rows, vocabulary] for "last", [rows, T, vocabulary] for "all", and empty for "none"
    cache: Any


class LanguageModel:
    """Its tokenizer and weights load on first use."""

    def __init__(self, site: Site, device: torch.device, trust_remote_code: bool = False) -> None:
        self.site = site
        self.device = device
        self._load = partial(hub.load, name=site.model, pinned=site.revision, trust_remote_code=trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self._load(AutoTokenizer)
        if hub.tokenizer_fingerprint(tokenizer) != self.site.tokenizer:
            raise InputError(f"The tokenizer of {self.site.model} has changed since extraction. Restore it.")
        return tokenizer

    @cached_property
    def network(self) -> Any:
        from transformers import AutoModelForCausalLM

        network = self._load(AutoModelForCausalLM, dtype=getattr(torch, self.site.dtype))
        if hub.is_folder(self.site.model) and hub.revision(self.site.model) != self.site.revision:
            raise InputError(f"The weights in {self.site.model} have changed since extraction. Restore them.")
        if self.device.type == "cpu":
            matmul.use_in(network)
        return network.to(self.device).eval().requires_grad_(False)

    def loaded(self) -> Self:
        """Load everything now, so that a failure comes early and no rate includes the wait."""
        _ = self.tokenizer, self._blocks, self._traced
        return self

    @cached_property
    def _blocks(self) -> str:
        """The dotted name of the list of blocks."""
        depth = self.network.config.get_text_config().num_hidden_layers
        stacks = [
            (sum(weight.numel() for weight in module.parameters()), name)
            for name, module in self.network.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == depth
        ]
        if not stacks:
            raise InputError(
                f"Cannot find the {depth} blocks of {self.site.model}. Store its activations with --from-array."
            )
        return max(stacks)[1]

    def _path(self, point: Point) -> str:
        """The dotted name of the module at whose input or output the point lies."""
        path = f"{self._blocks}.{point.layer}"
        block = self.network.get_submodule(path)
        if point.hook in ("input", "output"):
            return path
        if hasattr(block, "post_feedforward_layernorm"):  # these normalise a sublayer's output before adding it
            return f"{path}.post_{'feedforward' if point.hook == 'mlp' else 'attention'}_layernorm"
        names = ("mlp",) if point.hook == "mlp" else ("self_attn", "attention", "attn")
        return f"{path}.{next(name for name in names if hasattr(block, name))}"

    @cached_property
    def _traced(self) -> Any:
        from nnsight import NNsight

        return NNsight(self.network)

    @cached_property
    def _special(self) -> Tensor:
        added = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        return torch.tensor([*self.tokenizer.all_special_ids, *added], dtype=torch.int64)

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        *,
        read: Sequence[Point] = (),
        edits: Mapping[Point, Change] | None = None,
        logits: Literal["none", "last", "all"] = "none",
        cache: Any = None,
    ) -> Pass:
        """One forward pass over [rows, T] ids. Padding on the right changes nothing before it.

        Each edit adds `change(activations)` at its point, and a point that is also read is read after its edit.
        `cache=True` starts a key-value cache, and a cache from an earlier pass is continued in place. Without
        logits or a cache, no block runs after the last point.
        """
        edits, whole = edits or {}, logits != "none" or cache is not None
        options: dict[str, Any] = {"use_cache": cache is not None}
        if cache is not None and cache is not True:
            options["past_key_values"] = cache
        if logits != "all" and "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            options["logits_to_keep"] = 1
        points = sorted({*read, *edits}, key=lambda point: (point.layer, _ORDER.index(point.hook)))
        seen, outputs = {}, []
        with self._traced.trace(tokens.to(self.device), **options) as tracer:
            for point in points:
                hidden = self._visit(point, edits.get(point))
                if point in read:
                    seen[point] = self._as_stored(hidden)
            if not whole:
                tracer.stop()
            outputs.append(self._traced.output)
        scores = torch.empty(0) if logits == "none" else outputs[0].logits[:, -1 if logits == "last" else slice(None)]
        return Pass(seen, scores, None if cache is None else outputs[0].past_key_values)

    def _visit(self, point: Point, change: Change | None) -> Tensor:
        """Inside a trace, wait for the model to reach the point, and edit it there."""
        envoy, side = self._traced.get(self._path(point)), "input" if point.hook == "input" else "output"
        value = getattr(envoy, side)
        hidden = value[0] if isinstance(value, tuple) else value
        if change:
            hidden = hidden + change(self._as_stored(hidden)).to(hidden.dtype)
            setattr(envoy, side, (hidden, *value[1:]) if isinstance(value, tuple) else hidden)
        return hidden

    def read(self, tokens: Tensor) -> Tensor:
        """[rows, T] ids -> [rows, T, d] at the site."""
        return self.run(tokens, read=[self.site.point]).activations[self.site.point]

    def _as_stored(self, hidden: Tensor) -> Tensor:
        hidden = hidden.float()
        return hidden - hidden.mean(-1, keepdim=True) if self.site.centred else hidden

    def read_each(self, sequences: Sequence[np.ndarray], batch_size: int | None = None) -> Iterator[tuple[int, Tensor]]:
        """Each sequence's index and its [T, d] activations, longest first so that batches need little padding."""
        batch_size = batch_size or devices.batch_tokens(self.device)
        waiting = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        while waiting:
            rows = max(1, batch_size // len(sequences[waiting[0]]))
            chosen, waiting = waiting[:rows], waiting[rows:]
            hidden = self.read(padded([sequences[index] for index in chosen]))
            if not hidden.abs().amax().isfinite():
                raise TempsaeError(
                    f"{self.site.model} produced an inf or a NaN in {self.site.dtype}, and it was not stored. "
                    "Run it in a wider --dtype, such as float32."
                )
            for row, index in enumerate(chosen):
                yield index, hidden[row, : len(sequences[index])]

    def batch(self, sequences: Sequence[np.ndarray], documents: Sequence[int], cutoff: float) -> Batch:
        """The sequences with their activations and masks, on the model's device."""
        found = dict(self.read_each(sequences))
        activations = torch.cat([found[index] for index in range(len(sequences))])
        tokens = torch.from_numpy(np.concatenate(sequences)).long()
        position = torch.cat([torch.arange(len(sequence)) for sequence in sequences])
        mask = self.usable(tokens, position, activations.norm(dim=-1).cpu(), cutoff)
        document = torch.from_numpy(np.repeat(documents, [len(sequence) for sequence in sequences]))
        return Batch(activations, mask, position, tokens, document).to(self.device)

    def usable(self, tokens: Tensor, position: Tensor, norms: Tensor, cutoff: float) -> Tensor:
        """False at position 0, special tokens and norm outliers."""
        return (position > 0) & ~torch.isin(tokens, self._special.to(tokens.device)) & (norms <= cutoff)

    def outlier_cutoff(self, sequences: Sequence[np.ndarray]) -> float:
        norms = torch.cat([hidden[1:].norm(dim=-1) for _, hidden in self.read_each([s[:64] for s in sequences])])
        if not len(norms):
            raise InputError("The first documents are one token long, so no token could be used. Give longer text.")
        return OUTLIER_FACTOR * float(norms.median())


def padded(sequences: Sequence[np.ndarray]) -> Tensor:
    """[rows, longest] ids, padded on the right."""
    return nn.utils.rnn.pad_sequence([torch.from_numpy(ids).long() for ids in sequences], batch_first=True)
