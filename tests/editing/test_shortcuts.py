"""A pass that skips repeated and unread work, against one that does it all."""

import numpy as np
import pytest
import torch

from tempsae.editing.branches import Branches, Fork
from tempsae.lm.site import HookPoint
from tests import tiny
from tests.lm import families


@pytest.mark.parametrize(
    ("family", "share"),
    [("gpt_neox", 0.6), ("llama", 0.8), ("gpt2", 0.8), ("gemma2", 0.8), ("bloom", 1), ("mixtral", 1)],
)
def test_the_wanted_tokens_come_out_the_same_for_less_work(tmp_path, family, share):
    from torch.utils.flop_counter import FlopCounterMode

    model = families.opened(tiny.save_network(tmp_path, families.network(family)), layer=2)
    branches, sequence = Branches(model, 999), np.random.default_rng(0).integers(1, 6, 30)
    (pack,) = branches.packs([Fork(sequence, 20, 24), Fork(sequence, 25, 30)], 2)
    wanted, nudge = pack.origins + np.array([[23], [27]]), torch.zeros(*pack.tokens.shape, 32)
    nudge.view(-1, 32)[pack.origins[:, 1] + [20, 25]] = torch.randn(2, 32)
    edits, site, found, work = {HookPoint(0, "input"): lambda _: nudge}, model.site.point, [], []
    branches.can_cut_short(2)
    for places in (None, wanted):
        with FlopCounterMode(display=False) as counter:
            found.append(
                branches.run(pack, [site], edits, wanted=places).activations[site].flatten(0, 1)[wanted.ravel()]
            )
        work.append(counter.get_total_flops())
    torch.testing.assert_close(*found)
    assert work[1] <= share * work[0]
