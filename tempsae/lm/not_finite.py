"""Saying which token made the model give an inf or a NaN, and what to do about it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tempsae.base.errors import TempsaeError
from tempsae.lm.language_model import LanguageModel, NotFinite
from tempsae.lm.sequences import Tokens


@contextmanager
def located(model: LanguageModel, sequences: Iterable[Tokens]) -> Iterator[None]:
    """If reading these sequences fails, look for the first that is not finite, and name its place."""

    def fails(ids: np.ndarray) -> bool:
        return not model.read(torch.from_numpy(ids).long()[None]).isfinite().all()

    try:
        yield
    except NotFinite as error:
        found = next((sequence for sequence in sequences if fails(sequence.ids)), None)
        if found is None:
            raise
        # Attention spreads a NaN to earlier positions too, so the cause is the end of the shortest start that fails.
        index = bisect_left(range(len(found.ids) - 1), True, key=lambda last: fails(found.ids[: last + 1]))
        position = found.start + index - model.site.opening_length
        place = "the opening" if index < model.site.opening_length else f"position {position}"
        text = model.tokenizer.decode(found.ids[max(0, index - 7) : index + 1])
        raise TempsaeError(
            f"{model.site.model} produced an inf or a NaN in {model.site.dtype} at document {found.document}"
            f"{f' ({found.where})' if found.where else ''}, {place}, at the end of {text!r}. Documents and positions "
            f"count from 0. Nothing of it was stored. {_remedy(model)}"
        ) from error


def _remedy(model: LanguageModel) -> str:
    if model.site.dtype == "float16":
        return "float16 overflows easily: use --dtype float32."
    for name, weight in model.network.named_parameters():
        if not weight.is_meta and not weight.isfinite().all():
            return f"The model's own weight {name} is not finite: use another checkpoint, or remove that document."
    wider = "" if model.site.dtype == "float32" else "use --dtype float32, "
    return f"Its weights are finite, so {wider}read an earlier --layer, or remove that document."
