"""Each head's query, key and value, beside plain hooks on the layers that make them."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from tempsae.base import devices
from tempsae.editing.changes import Shift
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import LogOdds
from tempsae.editing.routes import Route, Routes
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint, Wanted, resolve
from tests import tiny

TOKENS, WORD = np.arange(30, 37), 40


def plain_pass(network, given):
    """The word's log odds, and every module's output. `given` changes outputs, and `z` is the projection's input."""
    seen = {}
    with ExitStack() as hooks, torch.no_grad():
        for name, module in network.named_modules():
            if name.endswith(("o_proj", "out_proj")):
                name = name.rsplit(".", 1)[0] + ".z"
                change = given.get(name, torch.clone)
                hook = module.register_forward_pre_hook(lambda _, x, n=name, f=change: seen.setdefault(n, f(x[0])))
            else:
                change = given.get(name, lambda x: x)
                hook = module.register_forward_hook(lambda _, __, x, n=name, f=change: seen.setdefault(n, f(x)))
            hooks.enter_context(hook)
        logits = network(torch.from_numpy(TOKENS[None])).logits[0, -1]
    return float(logits.double().softmax(0)[WORD].logit()), seen


# Llama's heads share keys, and GPT-J spells its attention out.
@pytest.mark.parametrize(
    ("family", "attention"), [("llama", "model.layers.{}.self_attn"), ("gptj", "transformer.h.{}.attn")]
)
def test_a_head_loses_what_it_does_under_plain_hooks(tmp_path, family, attention):
    network = tiny.scrambled(tiny.network(family, initializer_range=0.3))
    site, _ = resolve(Wanted(str(tiny.save_network(tmp_path, network)), 0), 32, "float32", False)
    engine, reading = Engine(LanguageModel(site, devices.CPU)), LogOdds((WORD, 41), np.array([len(TOKENS) - 1]))
    shifts = torch.zeros(2, len(TOKENS), site.width)
    shifts[0, 2], shifts[1, -1] = 3 * torch.randn(2, site.width, generator=torch.Generator().manual_seed(0))
    edits = [[Shift(HookPoint(0), np.array([at]), own[at, None])] for at, own in zip((2, 6), shifts, strict=True)]
    lost = [
        (one.clean - one.edited)[0].numpy() for (one,) in engine.run([Arm(TOKENS, one, [reading]) for one in edits])
    ]
    routes = [Route(edit, reading, own) for edit, own in zip(edits, lost, strict=True)]
    found = Routes(engine, TOKENS, range(1, 3)).carrying(routes)

    odds, heads = plain_pass(network, {})[0], network.config.num_attention_heads
    first_block = attention.format(0).rsplit(".", 1)[0]

    def lost_by(layer, head, seen):
        def swap(z):
            z = z.clone().unflatten(2, (heads, -1))
            z[0, -1, head] = seen[f"{attention.format(layer)}.z"][0, -1].view(heads, -1)[head]
            return z.flatten(2)

        return odds - plain_pass(network, {f"{attention.format(layer)}.z": swap})[0]

    for shift, whole, (carried, _) in zip(shifts, lost, found, strict=True):
        added = {first_block: lambda x, shift=shift: (x[0] + shift, *x[1:]) if isinstance(x, tuple) else x + shift}
        edited_odds, edited = plain_pass(network, added)
        assert whole[0] == pytest.approx(odds - edited_odds, abs=1e-3)
        every = {(layer, head): lost_by(layer, head, edited) for layer in (1, 2) for head in range(heads)}
        assert carried[0][:2] == max(every, key=lambda head: every[head] / whole[0])
        for one in carried:
            expected = [every[one[:2]]]
            for name in (f"{attention.format(one.layer)}.{part}_proj" for part in "qkv"):
                expected.append(lost_by(*one[:2], plain_pass(network, {name: lambda _, x=edited[name]: x})[1]))
            assert one[2:] == pytest.approx(expected, abs=1e-3)
