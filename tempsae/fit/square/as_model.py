"""The square solver's answer as an ordinary model and run."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from tempsae.fit import encoding
from tempsae.fit.square.solver import SquareFit
from tempsae.model.dictionary import Dictionary
from tempsae.model.fitted import Model
from tempsae.model.relations import Entries, Relations
from tempsae.model.usage import Usage
from tempsae.runs.folder import codes_name, finish_run
from tempsae.sequences.batch import Batch
from tempsae.sequences.codes import CodeFiles


def dictionary_of(fit: SquareFit) -> Dictionary:
    """With unit decoder rows, so that a code is a length in the data's own units."""
    lengths = fit.mixing.norm(dim=0)
    weights = {
        "W_enc": fit.unmixing * lengths[:, None],
        "b_enc": torch.zeros_like(lengths),
        "b_in": fit.mean,
        "W_dec": (fit.mixing / lengths).T,
        "b_dec": fit.mean,
    }
    return Dictionary("linear", 0, {name: weight.contiguous() for name, weight in weights.items()})


def relations_of(fit: SquareFit, usage: Usage) -> Relations:
    lengths = fit.mixing.norm(dim=0)
    matrices = torch.cat([fit.instantaneous[None], fit.lagged]) * lengths[:, None] / lengths
    return Relations.centred(
        Entries.of_dense(matrices.numpy()), len(fit.lagged), usage, np.argsort(fit.order.long().numpy())
    )


def save_square_run(folder: Path, fit: SquareFit, held_out: Batch, settings: dict[str, Any]) -> None:
    """Finish a run that has no store, and so keeps no training codes."""
    dictionary = dictionary_of(fit)
    codes = CodeFiles([folder / codes_name("held-out", 0)], dictionary.features)
    encoding.write_chunk(codes.paths[0], dictionary, [held_out], scored=True)
    model = Model(dictionary, relations_of(fit, Usage.counted(codes, codes.n)))
    facts = {"relations": "square", "doubts": fit.doubts, "quality": encoding.quality(codes, dictionary)}
    finish_run(folder, model, codes.paths, settings=settings, **facts)
