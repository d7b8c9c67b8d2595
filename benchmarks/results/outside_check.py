"""A run's dictionary by the formulas of dictionary_learning, which mask no token.

    explained variance = 1 - sum of var(x - x_hat) / sum of var(x)
    loss recovered     = (loss with x_hat - loss with 0) / (loss with x - loss with 0)

Our dictionaries never see first tokens and norm outliers. So each figure is also given with those left as they are,
which is what a dictionary that had learnt them would do.
"""

from collections import defaultdict

import numpy as np
import torch

from tempsae.base import devices
from tempsae.circuits.cut import spread_sample
from tempsae.lm.language_model import LanguageModel
from tempsae.runs.folder import Run
from tempsae.settings.common import SEED

TOKENS = 8192


def figures(run: Run) -> dict[str, str]:
    model, dictionary = LanguageModel(run.require_site("eval"), devices.CPU), run.dictionary
    point, text = model.site.point, spread_sample(run.held_out_codes, TOKENS, SEED)
    losses, values = defaultdict[str, float](float), defaultdict(list)
    for ids, mask in zip(*text.by_sequence("tokens", "mask"), strict=True):
        tokens = torch.from_numpy(ids).long()[None]
        x = model.read(tokens)
        rebuilt = dictionary.decode(dictionary.encode(x))
        versions = {
            "true": x,
            "zero": 0 * x,
            "rebuilt": rebuilt,
            "kept": rebuilt.where(torch.from_numpy(mask)[:, None], x),
        }
        for name, version in versions.items():
            logits = model.run(tokens, edits={point: version.sub}, logits="all").logits
            losses[name] += float(torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="sum"))
            values[name].append(version[0].numpy())

    true = np.concatenate(values["true"])
    of_used = true[text.mask].var(0).sum() * text.mask.mean() / true.var(0).sum()
    found = {"Share of the variance that masked tokens hold": f"{1 - of_used:.0%}"}
    for name, how in (("rebuilt", "with every token rebuilt"), ("kept", "with masked tokens left as they are")):
        variance = 1 - (true - np.concatenate(values[name])).var(0).sum() / true.var(0).sum()
        recovered = (losses[name] - losses["zero"]) / (losses["true"] - losses["zero"])
        found[f"Explained variance; loss recovered, {how}"] = f"{variance:.3f}; {recovered:.1%}"
    return found
