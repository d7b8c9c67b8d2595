"""Editing a prompt's last token, and letting the model write on.

It samples at temperature 1, as the argmax of its logits plus Gumbel noise. A prompt's arms share that noise, so they
write the same text unless an edit matters.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempsae.editing.changes import Edit, additions
from tempsae.editing.engine import Engine
from tempsae.lm.tracing import Logits
from tempsae.model.block import Block

_WINDOWS = 1 << 22  # distinct draws of noise


class Prompt(NamedTuple):
    tokens: np.ndarray
    edits: Sequence[Edit]  # one for each arm, of the last token. Every prompt has as many
    draws: np.ndarray  # a number in [0, 1) for each token to write
    features: np.ndarray  # the one to read at the last token, and at each that is written


class Continuation(NamedTuple):
    tokens: np.ndarray  # [arms, draws]
    activations: np.ndarray  # [arms, 1 + draws]


class Writer:
    def __init__(self, engine: Engine, block: Block, seed: int) -> None:
        self._engine, self._model, self._block, self._seed = engine, engine.model, block, seed
        self._noise: Tensor | None = None

    def write(self, prompts: Sequence[Prompt]) -> Iterator[tuple[int, Continuation]]:
        """Each prompt's index and text. A batch has prompts of one length, in falling order of what they write."""
        order = sorted(range(len(prompts)), key=lambda one: (len(prompts[one].tokens), -len(prompts[one].draws)))
        for length, same in groupby(order, lambda one: len(prompts[one].tokens)):
            waiting = list(same)
            rows = max(1, self._engine.batch_size // max(16, (length - 1) // 2))  # longer prompts have larger caches
            for start in range(0, len(waiting), rows):
                chosen = waiting[start : start + rows]
                yield from zip(chosen, self._batch([prompts[one] for one in chosen]), strict=True)

    def _batch(self, prompts: list[Prompt]) -> Iterator[Continuation]:
        """Row `arms * i + a` is arm a of prompt i, so that the prompts that are still writing are the first rows."""
        model, send, point = self._model, self._engine.send, self._block.site.point
        ids, arms = np.stack([prompt.tokens for prompt in prompts]), len(prompts[0].edits)
        lengths = [len(prompt.draws) for prompt in prompts]
        distinct, which = np.unique(ids[:, :-1], axis=0, return_inverse=True)
        cache = model.run(send(distinct), cache=True).cache
        cache.reorder_cache(send(which.repeat(arms)))

        last = torch.from_numpy(ids[:, -1:].repeat(arms, axis=0)).long()
        origins = np.arange(len(last)) - (ids.shape[1] - 1)
        added = additions(model, last, [edit for prompt in prompts for edit in prompt.edits], origins, origins)
        token = send(last.numpy()).view(len(prompts), arms)
        written = token.new_zeros(len(prompts), arms, lengths[0])
        read = torch.zeros(len(prompts), arms, 1 + lengths[0], device=model.device)
        for step in range(1 + lengths[0]):
            logits: Logits = "last" if step < lengths[0] else "none"
            done = model.run(token.view(-1, 1), read=[point], edits=None if step else added, logits=logits, cache=cache)
            features = send([prompt.features[step] for prompt in prompts[: len(token)]])
            read[: len(token), :, step] = self._activations(done.activations[point], token, features)
            if going := sum(length > step for length in lengths):
                if going < len(token):
                    cache.reorder_cache(send(range(arms * going)))
                draws = np.array([prompt.draws[step] for prompt in prompts[:going]])
                token = self._sample(done.logits[: arms * going].unflatten(0, (going, arms)), draws)
                written[:going, :, step] = token
        model.require_finite(activations := read.cpu().numpy())
        for length, tokens, own in zip(lengths, written.cpu().numpy(), activations, strict=True):
            yield Continuation(tokens[:, :length], own[:, : 1 + length])

    def _activations(self, hidden: Tensor, token: Tensor, features: Tensor) -> Tensor:
        """[prompts, arms]: 0 at a masked token, and NaN where the model overflowed."""
        x, used = self._block.read(self._model, hidden.view(*token.shape, -1), token, torch.ones_like(token))
        z = self._block.dictionary.encode(x).gather(2, features[:, None, None].expand(*token.shape, 1))
        return (z[..., 0] * used).where(x.isfinite().all(-1), torch.nan)

    def _sample(self, logits: Tensor, draws: np.ndarray) -> Tensor:
        """[prompts, arms, vocabulary] -> [prompts, arms]. A draw picks a window of one long row of noise, which is
        made once and is the same on every device."""
        vocabulary = logits.shape[-1]
        if self._noise is None:
            row = np.random.default_rng(self._seed).gumbel(size=_WINDOWS + vocabulary).astype(np.float32)
            self._noise = torch.from_numpy(row).to(logits.device).unfold(0, vocabulary, 1)
        return (logits + self._noise[self._engine.send(draws * _WINDOWS)][:, None]).argmax(-1)
