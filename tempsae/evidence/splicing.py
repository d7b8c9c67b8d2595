"""Cross-entropy recovered: (zeroed - spliced) / (zeroed - clean), editing only the used tokens."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tempsae.base import progress
from tempsae.base.chunks import chunked
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.model.dictionary import Dictionary
from tempsae.runs.folder import Run
from tempsae.sequences.codes import CodeFiles


def figures(run: Run, model: LanguageModel, tokens: int) -> dict[str, float | None]:
    recovered = ce_recovered(model, run.dictionary.to(model.device), run.held_out_codes, tokens)
    model.unload()  # the refits that follow need the room
    return {"ce_recovered": recovered}


def _sample(held_out: CodeFiles, tokens: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids and masks of evenly spaced held-out sequences that hold about this many tokens."""
    sequences = [pair for codes in held_out for pair in zip(*codes.by_sequence("tokens", "mask"), strict=True)]
    stride = -(-sum(len(ids) for ids, _ in sequences) // tokens)
    return sequences[::stride]


def sample_size(held_out: CodeFiles, tokens: int) -> dict[str, int]:
    """The tokens whose loss is counted: the used ones that have a next token."""
    return {"ce_tokens": sum(int(mask[:-1].sum()) for _, mask in _sample(held_out, tokens))}


def ce_recovered(model: LanguageModel, dictionary: Dictionary, held_out: CodeFiles, tokens: int) -> float | None:
    chosen = sorted(_sample(held_out, tokens), key=lambda pair: len(pair[0]))
    losses, done = np.zeros(3), 0
    classes = groupby(chosen, lambda pair: model.length_class(len(pair[0])))
    for group in (some for _, alike in classes for some in chunked(alike, lambda pair: len(pair[0]), 512)):
        ids, mask = (padded(column).to(model.device) for column in zip(*group, strict=True))
        length = torch.tensor([len(one) for one, _ in group], device=model.device)
        counted = mask.bool() & (torch.arange(ids.shape[1], device=model.device) < length[:, None] - 1)
        losses += _losses(model, dictionary, ids, mask, counted)
        progress.step("Splicing the dictionary in", done := done + len(group), len(chosen))
    clean, spliced, zeroed = losses
    return float((zeroed - spliced) / (zeroed - clean)) if zeroed > clean else None


def _losses(model: LanguageModel, dictionary: Dictionary, ids: Tensor, mask: Tensor, counted: Tensor) -> list[float]:
    used, losses = mask[..., None], []
    for change in (
        torch.zeros_like,
        lambda x: (dictionary.decode(dictionary.encode(x)) - x) * used,
        lambda x: -x * used,
    ):
        logits = model.run(ids, edits={model.site.point: change}, logits="all").logits
        each = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), ids.roll(-1, 1).flatten(), reduction="none"
        )
        losses.append(float(each[counted.flatten()].double().sum()))
    return losses
