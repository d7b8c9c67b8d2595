"""A network with its faster layers, against the network as transformers made it."""

import copy

import pytest
import torch

from tempsae.lm import fast_layers
from tests.lm import families


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "gpt_neox", "llama"])
def test_the_outputs_and_the_weights_stay_the_same(family):
    plain = families.network(family)
    fast_layers.use_in(fast := copy.deepcopy(plain))
    assert not {"Linear", "Conv1D", "NewGELUActivation"} & {type(module).__name__ for module in fast.modules()}
    torch.testing.assert_close(fast(families.TOKENS).logits, plain(families.TOKENS).logits)
    for own, other in zip(fast.parameters(), plain.parameters(), strict=True):
        assert torch.equal(own, other)
