"""The model with its distant context cut off, and with chosen features given back.

In the blocks between a circuit's first site and its last, a token of the *cut* model attends only to itself, to the
token before it, and to the masked tokens, which hold the attention sinks. A feature is *given back* by moving it, along
its decoder row, to its activation in the whole model.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tempsae.base import devices, progress
from tempsae.base.chunks import chunked
from tempsae.circuits.firings import turns
from tempsae.circuits.shortlist import Shortlist
from tempsae.kernels import matmul
from tempsae.kernels.sparse_backward import SparseBackward
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.lm.site import HookPoint
from tempsae.lm.tracing import Addition, Logits, Pass, reproduces
from tempsae.model.block import Block
from tempsae.sequences.codes import Codes

_VOCABULARY = 25_000  # beyond which a batch is made smaller, for the sake of its logits


def spread_sample(chunks: Iterable[Codes], tokens: int, seed: int) -> Codes:
    """Random whole sequences of about this many tokens. No document gives a second until each has given one."""
    text = Codes.joined(list(chunks))
    starts, lengths = text.offsets[:-1], np.diff(text.offsets)
    shuffled = np.random.default_rng(seed).permutation(len(starts))
    turn = turns(text.document[starts], seed)
    by_document = shuffled[np.argsort(turn[shuffled], kind="stable")]
    place = np.arange(len(starts)) - np.searchsorted(turn[by_document], turn[by_document])
    order = by_document[np.argsort(place, kind="stable")]
    chosen = np.zeros(len(starts), bool)
    chosen[order[: np.searchsorted(np.cumsum(lengths[order]), tokens) + 1]] = True
    return text.take(np.flatnonzero(chosen.repeat(lengths)))


class CutModel:
    def __init__(self, model: LanguageModel, blocks: Sequence[Block]) -> None:
        self.model, self.blocks, self.targets = model, blocks, blocks[1:]
        self.layers = blocks[0].site.point.attention_until(blocks[-1].site.point)
        self._tracer = model.tracer(whole=True)
        # A pass goes on from where an earlier one was the same: before the cut, or before the first target.
        self._before_cut = HookPoint(self.layers.start - 1)
        self._before_targets = self.targets[0].site.point.stream_before
        streams = [point for point in (self._before_cut, self._before_targets) if point.layer >= 0]
        self._streams = [point for point in streams if self._tracer.can_resume(point.layer, self._tracer.layout.depth)]
        self._read = [block.site.point for block in self.targets] + self._streams

    @cached_property
    def why_not(self) -> str | None:
        """Why the model cannot be cut, if it cannot. That is checked by its effect."""
        if not self.layers:
            return "no attention lies between these sites"
        length = min(len(self.layers) + 4, self.model.site.context)
        tokens, end = torch.arange(length)[None] % min(self._tracer.vocabulary, 9), HookPoint(self.layers[-1])
        nudge = torch.zeros(1, length, self._tracer.layout.width(end.layer, "output"))
        nudge[0, 1, ::2] = 1

        def last_token(is_sink: bool, size: float) -> Tensor:
            edits = {HookPoint(self.layers[0], "input"): lambda x: size * x.std() * nudge.to(x)}
            with self._cut(torch.full(tokens.shape, is_sink)):
                return self._tracer.run(tokens, [end], edits).activations[end][0, -1]

        plain = self._tracer.run(tokens, [end]).activations[end][0, -1]
        rounding = max(1e-4, 4 * torch.finfo(getattr(torch, self.model.site.dtype)).eps)
        if self._tracer.precision != "float32":
            rounding = max(rounding, 0.01)
        if reproduces(plain, lambda: last_token(True, 0), rounding) and reproduces(
            last_token(False, 0), lambda: last_token(False, 10), 1e-5
        ):
            return None
        return f"the attention of this {self._tracer.family} model cannot be cut off from distant tokens"

    def batches(self, text: Codes, stage: str) -> Iterator["CutBatch"]:
        """`stage` names the work, for a progress bar."""
        most, done = devices.batch_tokens(self.model.device), 0
        size = min(most, most * _VOCABULARY // self._tracer.vocabulary)
        sequences = zip(*text.by_sequence("tokens", "mask", "fresh", "document"), strict=True)
        for some in chunked(sequences, lambda one: len(one[0]), size):
            yield CutBatch(self, *zip(*some, strict=True))
            progress.step(stage, done := done + sum(len(ids) for ids, *_ in some), len(text))

    def whole(self, tokens: Tensor, logits: Logits) -> Pass:
        return self._tracer.run(tokens, self._read, logits=logits)

    def cut(self, batch: "CutBatch", logits: Logits) -> Pass:
        with self._cut(~batch.used):
            after = self._after(self._before_cut, batch.hidden)
            return self._tracer.run(batch.tokens, self._read, logits=logits, after=after)

    def edited(self, batch: "CutBatch", edits: Mapping[HookPoint, Addition]) -> Tensor:
        """The whole model's logits with these edits at its targets, and with gradients."""
        after = self._after(self._before_targets, batch.hidden)
        with SparseBackward():
            return self._tracer.run(batch.tokens, (), edits, "all", gradients=True, after=after).logits

    def cut_and_edited(self, batch: "CutBatch", edits: Mapping[HookPoint, Addition]) -> Tensor:
        """The cut model's, without gradients."""
        after = self._after(self._before_targets, batch.cut_hidden)
        with self._cut(~batch.used):
            return self._tracer.run(batch.tokens, (), edits, "all", after=after).logits

    def _after(self, stream: HookPoint, hidden: Mapping[HookPoint, Tensor]) -> tuple[int, Tensor] | None:
        return (stream.layer, hidden[stream]) if stream in self._streams else None

    @contextmanager
    def _cut(self, is_sink: Tensor) -> Iterator[None]:
        network, position = self._tracer.network, torch.arange(is_sink.shape[1], device=is_sink.device)
        lag = position[:, None] - position
        hidden = (lag < 0) | ((lag > 1) & ~is_sink[:, None, None])
        mask = devices.send(hidden, network.device).to(network.dtype) * torch.finfo(network.dtype).min
        with ExitStack() as hooks:
            for layer in self.layers:
                block = network.get_submodule(f"{self._tracer.layout.blocks}.{layer}")
                hooks.enter_context(block.register_forward_pre_hook(partial(_with_mask, mask), with_kwargs=True))
            yield


def _with_mask(mask: Tensor, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names = list(inspect.signature(type(block).forward).parameters)[1 : 1 + len(args)]
    if "attention_mask" not in names:
        return args, kwargs | {"attention_mask": mask}
    return tuple(mask if name == "attention_mask" else one for name, one in zip(names, args, strict=True)), kwargs


class CutBatch:
    """Some sequences, padded to [rows, T]. Run `whole`, then `cut`, and then the others."""

    def __init__(
        self,
        model: CutModel,
        ids: Sequence[np.ndarray],
        masks: Sequence[np.ndarray],
        fresh: Sequence[np.ndarray],
        documents: Sequence[np.ndarray],
    ) -> None:
        self._model, self.sequences, self.tokens = model, ids, padded(ids)
        self.following = self.tokens.roll(-1, 1)
        self.documents = [int(own[0]) for own in documents]
        self.used = devices.send(padded(masks).bool(), model.model.device)
        self.counted = devices.send(padded([np.append(own[:-1], False) for own in fresh]), model.model.device)
        self.predictions = np.array([own[:-1].sum() for own in fresh])  # no repeated passage's loss counts
        self.hidden: dict[HookPoint, Tensor] = {}
        self.cut_hidden: dict[HookPoint, Tensor] = {}
        self.codes: dict[int, Tensor] = {}  # [rows, T, n] in the whole model, by block

    def whole(self, logits: Logits = "all") -> Tensor:
        done = self._model.whole(self.tokens, logits)
        self.hidden, self.codes = done.activations, self.encoded(done.activations)
        return done.logits

    def cut(self, logits: Logits = "all") -> Tensor:
        done = self._model.cut(self, logits)
        self.cut_hidden = done.activations
        return done.logits

    def given_back(self, wanted: Mapping[int, Tensor], chosen: Mapping[int, Tensor]) -> Tensor:
        """The logits of the cut model, with the `chosen` features of each block set to their `wanted` values."""
        edits = {
            block.site.point: partial(self._give_back, block, wanted[block.layer], chosen[block.layer])
            for block in self._model.targets
            if block.layer in chosen
        }
        return self._model.cut_and_edited(self, edits)

    def loss(self, logits: Tensor, shortlist: Shortlist | None = None) -> np.ndarray:
        """Summed over each row."""
        if shortlist:
            each = shortlist.losses(logits)
        else:
            following = devices.send(self.following, logits.device).flatten()
            each = cross_entropy(logits.flatten(0, 1).float(), following, reduction="none").view(self.tokens.shape)
        self._model.model.require_finite(found := (each * self.counted).sum(1).cpu().numpy())
        return found

    def _give_back(self, block: Block, wanted: Tensor, chosen: Tensor, hidden: Tensor) -> Tensor:
        missing = wanted[..., chosen] - self._codes(block, hidden)[..., chosen]
        return matmul.product(missing.flatten(0, 1), block.decoder[chosen]).view_as(hidden)

    def encoded(self, hidden: Mapping[HookPoint, Tensor]) -> dict[int, Tensor]:
        return {block.layer: self._codes(block, hidden[block.site.point]) for block in self._model.targets}

    def _codes(self, block: Block, hidden: Tensor) -> Tensor:
        return block.dictionary.encode(block.centred(hidden)) * self.used[..., None]


def by_block(features: Iterable[tuple[int, int]], device: torch.device) -> dict[int, Tensor]:
    """Features, given as a block and an id, as `CutBatch.given_back` takes them."""
    found: dict[int, set[int]] = {}
    for layer, feature in features:
        found.setdefault(layer, set()).add(feature)
    return {layer: devices.send(torch.tensor(sorted(own)), device) for layer, own in found.items()}
