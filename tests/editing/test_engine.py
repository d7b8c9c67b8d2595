"""Every change and every reading, beside plain hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tempsae.editing.changes import Lower, SetFeature, SetHead, Shift
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import Activation, AllActivations, Attention, Hidden, Logit, NextToken
from tempsae.lm.language_model import NotFinite
from tempsae.lm.site import HookPoint
from tests import tiny
from tests.circuits.test_weighing import block
from tests.lm import families
from tests.lm.test_families import BLOCKS

SEQUENCE, READ = np.arange(40, 52), np.array([2, 7, 11])


def first(output):
    return output[0] if isinstance(output, tuple) else output


def editing(change):
    def hook(module, inputs, output):
        edited = change(first(output).clone())
        return (edited, *output[1:]) if isinstance(output, tuple) else edited

    return hook


# Those that can share a row and those that cannot, with fused attention and with their own.
@pytest.mark.parametrize("family", ["gpt_neox", "gptj", "bloom", "deepseek_v3"])
@torch.no_grad()
def test_each_reading_of_an_edit_is_that_of_plain_hooks(tmp_path, family):
    network = families.network(family, initializer_range=0.2)
    model = families.opened(tiny.save_network(tmp_path, network))
    network.set_attn_implementation("eager")
    early, late, blocks = block(model, 0), block(model, 2), network.get_submodule(BLOCKS[family])
    push, head = torch.randn(1, 32), torch.randn(1, model.tracer(True).layout.width(1, "z") // 2)

    def set_feature(x):
        x[0, 4:6] += (2 - early.dictionary.encode(x[0, 4:6])[:, 3, None]) * early.decoder[3]
        return x

    def set_head(module, inputs):
        z = inputs[0].clone()
        z[0, 6, head.shape[1] :] = head
        return (z,)

    def plain():
        tokens = torch.from_numpy(SEQUENCE)[None]
        done, x = network(tokens, output_attentions=True), families.hooked(network, f"{BLOCKS[family]}.2", tokens)[0]
        z, logits = late.dictionary.encode(x[READ]), done.logits[0, READ]
        attention = torch.nn.functional.pad(done.attentions[3][0, :, READ].transpose(0, 1), (0, 32 - len(SEQUENCE)))
        return [z[:, 1], z, x[READ], attention, logits.log_softmax(-1), logits[range(3), [5, 6, 7]]]

    clean, projection = plain(), network.get_submodule(model.tracer().layout.locate(1, "z").module)
    with (
        blocks[0].register_forward_hook(editing(set_feature)),
        projection.register_forward_pre_hook(set_head),
        blocks[1].register_forward_hook(editing(lambda x: x.index_add(1, torch.tensor([7]), push[None]))),
    ):
        edited = plain()

    edit = [SetFeature(early, 3, np.array([4, 5]), 2.0), SetHead(1, 1, np.array([6]), head)]
    edit.append(Shift(HookPoint(1), np.array([7]), push))
    readings = [Activation(late, 1, READ), AllActivations(late, READ), Hidden(HookPoint(2), READ), Attention(3, READ)]
    readings += [NextToken(READ), Logit(np.array([5, 6, 7]), READ)]
    arms = [Arm(SEQUENCE[::-1].copy(), edit[:1], readings), Arm(SEQUENCE, edit, readings), Arm(SEQUENCE, [], readings)]
    _, found, unedited = Engine(model).run(arms)
    ((logits,),) = Engine(model).run([Arm(SEQUENCE, edit, readings[-1:])])
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close([one.clean for one in found], clean, **close)
    torch.testing.assert_close([one.edited for one in unedited], clean, **close)
    torch.testing.assert_close([one.edited for one in (*found, logits)], [*edited, edited[-1]], **close)


def test_an_edit_that_overflows_is_refused(tiny_model):
    model = families.opened(tiny_model, layer=2)
    edit = [Shift(HookPoint(0), np.array([2]), torch.full((1, 32), torch.inf))]
    with pytest.raises(NotFinite):
        Engine(model).run([Arm(SEQUENCE, edit, [Activation(block(model, 2), 0, READ)])])


@pytest.mark.parametrize("batch_size", [1, 512])
def test_a_control_is_as_long_as_the_edit_that_it_follows_at_every_point(tiny_model, batch_size):
    """After its first change the edit has little left to remove, where the control's own stream has all of it."""
    axes, at, points = torch.eye(32), np.array([4]), [HookPoint(1, "input"), HookPoint(2, "input")]
    edit = [Lower(point, at, axes[:1], -axes[0]) for point in points]
    control = [replace(change, control=(change, axes[1])) for change in edit]
    readings = [Hidden(point, at) for point in (HookPoint(0), points[0], HookPoint(1), points[1])]
    engine = Engine(families.opened(tiny_model, layer=2), batch_size)
    arms = engine.run([Arm(SEQUENCE, own, readings) for own in (edit, control)], together=2)
    added = [torch.cat([own[1].edited - own[0].edited, own[3].edited - own[2].edited]) for own in arms]
    torch.testing.assert_close(added[1][:, 1], added[0][:, 0])
    assert added[0][0, 0] < -0.5 < added[0][1, 0] <= 0


@pytest.mark.parametrize("position", [-1, len(SEQUENCE)])
def test_a_position_outside_the_sequence_is_refused(position):
    with pytest.raises(ValueError, match="positions from 0 to 11"):
        _ = Arm(SEQUENCE, [], [Hidden(HookPoint(0), np.array([position]))]).fork
