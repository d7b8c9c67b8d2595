"""Reading and editing through nnsight, against plain torch hooks."""

from contextlib import nullcontext

import pytest
import torch

from tempsae import InputError
from tempsae.base import devices
from tempsae.lm.site import HookPoint
from tempsae.settings.model import ModelOptions
from tests import tiny
from tests.lm import families

TOKENS = torch.arange(10, 34).reshape(3, 8)


@pytest.fixture(scope="module")
def model(tiny_model):
    return families.opened(tiny_model)


def test_edits_and_reads_at_several_points_match_plain_hooks(model):
    network, seen = tiny.network("gpt_neox"), {}
    blocks = network.gpt_neox.layers
    blocks[0].register_forward_pre_hook(lambda _, inputs: (inputs[0] + inputs[0].flip(-1), *inputs[1:]))
    blocks[1].mlp.register_forward_hook(lambda _, __, output: 3 * output)
    blocks[1].mlp.register_forward_hook(lambda _, __, output: seen.update({HookPoint(1, "mlp"): output}))
    blocks[2].register_forward_hook(lambda _, __, output: seen.update({HookPoint(2): output}))
    expected = network(TOKENS).logits
    edits = {HookPoint(1, "mlp"): lambda x: 2 * x, HookPoint(0, "input"): lambda x: x.flip(-1)}
    found = model.run(TOKENS, read=[HookPoint(2), HookPoint(1, "mlp")], edits=edits, logits="all")
    torch.testing.assert_close((found.activations, found.logits), (seen, expected))
    assert not torch.allclose(model.run(TOKENS, logits="all").logits, expected, atol=1e-3)


def test_a_cache_continues_an_edited_pass(model):
    first = torch.arange(8)[:, None] < 5
    whole = model.run(TOKENS, read=[HookPoint(1)], edits={HookPoint(0): lambda x: x.flip(-1) * first}, logits="last")
    cache = model.run(TOKENS[:, :5], edits={HookPoint(0): lambda x: x.flip(-1)}, cache=True).cache
    model.run(TOKENS[:, 5:6], read=[HookPoint(0)], cache=cache)
    rest = model.run(TOKENS[:, 6:], read=[HookPoint(1)], logits="last", cache=cache)
    torch.testing.assert_close(rest.logits, whole.logits)
    torch.testing.assert_close(rest.activations[HookPoint(1)], whole.activations[HookPoint(1)][:, 6:])


def test_an_edit_in_the_middle_of_a_block_changes_the_stream_and_not_only_the_mlp(tmp_path):
    model, push = families.opened(tiny.save_model(tmp_path, "llama")), torch.randn(32)
    middle, attention = (
        model.run(TOKENS, edits={HookPoint(1, hook): lambda _: push, HookPoint(1): lambda x: x}, logits="all").logits
        for hook in ("middle", "attention")
    )
    torch.testing.assert_close(middle, attention)


def test_on_mps_only_the_language_model_leaves_the_cpu(model, monkeypatch):
    with pytest.raises(InputError, match="needs a Mac") if not torch.backends.mps.is_available() else nullcontext():
        devices.choose("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    sent = []
    monkeypatch.setattr(torch.nn.Module, "to", lambda network, device: sent.append(device.type) or network)
    on_mps = type(model).for_run(model.site, ModelOptions(device="mps"))
    on_mps.loaded()
    assert sent == ["mps"] and on_mps.device == devices.choose("mps") == devices.CPU
