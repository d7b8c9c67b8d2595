"""Every arm of a packed pass against a plain hook on its whole text."""

import numpy as np
import pytest
import torch

from tempsae.editing.branches import Branches, Fork
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint, Wanted, resolve
from tests import tiny

CONTEXT, ARMS = 24, 2
FAMILIES = [
    ("gpt_neox", {}, True),
    ("gpt2", {}, True),
    ("llama", {"num_key_value_heads": 1}, True),
    ("gemma2", {"sliding_window": 4}, False),
    ("bloom", {}, False),
    ("mamba", {}, False),
]


@pytest.mark.parametrize("edited_at", [HookPoint(0, "input"), HookPoint(0)])
@pytest.mark.parametrize(("family", "changes", "packs"), FAMILIES)
def test_each_arm_is_a_pass_over_its_whole_text(tmp_path, family, changes, packs, edited_at):
    folder = tiny.save_network(tmp_path, tiny.network(family, initializer_range=0.2, **changes))
    site, _ = resolve(Wanted(str(folder), 1), CONTEXT, "float32", False)
    model, generator = LanguageModel(site, torch.device("cpu")), np.random.default_rng(0)
    sequences = [generator.integers(1, 200, size) for size in (CONTEXT, 9, 17)]
    forks = [Fork(sequences[0], start, min(CONTEXT, start + 9)) for start in range(0, CONTEXT, 3)]
    forks += [Fork(sequences[1], 8, 9), Fork(sequences[2], 2, 7)]
    pushes = torch.from_numpy(generator.normal(size=(len(forks), 1 + ARMS, site.width))).float()
    pushes[:, 0] = 0

    def pushing(places, vectors):
        def change(x):
            added = torch.zeros_like(x).flatten(0, 1)
            return added.index_add(0, torch.as_tensor(places), vectors).view(x.shape)

        return {edited_at: change}

    branches, seen = Branches(model, 200), []
    assert branches.can_pack == packs
    for pack in branches.packs(forks, ARMS):
        edited = pack.origins + [[forks[one].start] for one in pack.forks]
        edits = pushing(edited.ravel(), pushes[pack.forks].flatten(0, 1))
        found = branches.run(pack, [site.point], edits).activations[site.point].flatten(0, 1)
        assert (branches.head_start(pack, [edited_at], 1) is not None) == (packs and edited_at.hook == "output")
        seen += pack.forks
        for one, origins in zip(pack.forks, pack.origins, strict=True):
            sequence, start, stop = forks[one]
            whole = torch.from_numpy(sequence).repeat(1 + ARMS, 1)
            edits = pushing(len(sequence) * np.arange(1 + ARMS) + start, pushes[one])
            plain = model.run(whole, read=[site.point], edits=edits).activations[site.point]
            packed = found[origins[:, None] + np.arange(start, stop)]
            torch.testing.assert_close(packed, plain[:, start:stop], atol=2e-4, rtol=1e-4)
    assert sorted(seen) == list(range(len(forks)))
