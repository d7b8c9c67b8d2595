"""Which heads carry an edit to later tokens, and what it does to the prediction."""

import numpy as np
import pytest
import torch

from tempsae.causal.mechanism import predictions
from tempsae.editing import heads
from tempsae.editing.changes import Shift
from tempsae.editing.engine import Engine
from tempsae.editing.heads import Case
from tempsae.lm.site import HookPoint
from tests import tiny
from tests.lm import families

SEQUENCE, SOURCES, TARGET = np.arange(40, 52, dtype=np.int32), [3, 5], 9
PUSHES, SLOPES = 0.2 * torch.randn(2, 2, 32, generator=torch.Generator().manual_seed(0))


def cases(size=1.0):
    """Two edges in one sequence, so that they share a trunk."""
    shifts = [
        Shift(HookPoint(0), np.array([source]), size * push[None]) for source, push in zip(SOURCES, PUSHES, strict=True)
    ]
    return [Case(edge, SEQUENCE, [shift], np.array([TARGET])) for edge, shift in enumerate(shifts)]


def edit(trials, origins, size=1.0):
    def change(x):
        pushed = torch.zeros_like(x)
        pushed.flatten(0, 1)[origins + np.take(SOURCES, trials)] = size * PUSHES[trials]
        return pushed

    return {HookPoint(0): change}


def heads_of(folder, network):
    model = families.opened(tiny.save_network(folder, network), 2)
    return heads.Heads(Engine(model, 512), HookPoint(0), HookPoint(2)).carrying(cases(), SLOPES)


@torch.no_grad()
def test_a_head_that_shares_its_keys_and_values_is_swapped_alone(tmp_path):
    """The twin gives each head its own copy of them, and swaps that copy by a plain hook."""
    shape = {"num_attention_heads": 4, "head_dim": 8, "initializer_range": 0.2}
    grouped = families.network("llama", num_key_value_heads=2, **shape)
    twin = families.network("llama", num_key_value_heads=4, **shape)
    twin.load_state_dict(
        {
            name: weight.view(2, 8, 32).repeat_interleave(2, 0).flatten(0, 1) if name[-13] in "kv" else weight
            for name, weight in grouped.state_dict().items()
        }
    )
    tokens = torch.from_numpy(SEQUENCE).long()[None]
    for edge, (top, *_) in enumerate(heads_of(tmp_path, grouped)):
        projection = f"model.layers.{top.layer}.self_attn.{top.via[0]}_proj"
        part = (0, SOURCES[edge], slice(8 * top.head, 8 * top.head + 8))
        is_source = (torch.arange(len(SEQUENCE)) == SOURCES[edge])[:, None]

        def level(edge=edge):
            return families.hooked(twin, "model.layers.2", tokens)[0, TARGET] @ SLOPES[edge]

        def swap(module, inputs, output, part=part):
            output[part] = edited_states[part]  # noqa: B023

        clean, stream = level(), families.hooked(twin, f"model.layers.{top.layer}", tokens)
        push = is_source * PUSHES[edge]
        with twin.model.layers[0].register_forward_hook(lambda module, inputs, output, push=push: output + push):
            edited, edited_states = level(), families.hooked(twin, projection, tokens)
        block = twin.model.layers[top.layer]  # whose output at the source's own token stays as it was
        with (
            twin.get_submodule(projection).register_forward_hook(swap),
            block.register_forward_hook(lambda *call, at=is_source, kept=stream: kept.where(at, call[2])),
        ):
            assert top.swapped_share == pytest.approx(float((clean - level()) / (clean - edited)), rel=1e-3)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "gemma2", "bloom", "gpt_bigcode", "opt", "deepseek_v3", "gptj"])
def test_the_heads_of_one_layer_add_up_to_a_small_edit(tmp_path, monkeypatch, family):
    monkeypatch.setattr(heads, "LEAST_SHARE", -np.inf)
    monkeypatch.setattr(heads, "MOST_HEADS", 100)
    spread = {"init_std" if family == "opt" else "initializer_range": 0.2}
    model = families.opened(tiny.save_network(tmp_path, families.network(family, **spread)), 1)
    point = HookPoint(1)

    # Each target is read along what the edit does to it. A random direction can leave almost no effect to share out.
    tokens, origins = torch.from_numpy(SEQUENCE).long().repeat(2, 1), np.array([0, len(SEQUENCE)])
    clean = model.tracer().run(tokens, [point]).activations[point]
    edited = model.tracer().run(tokens, [point], edit([0, 1], origins, 0.01)).activations[point]
    slopes = (clean - edited)[:, TARGET]

    for found in heads.Heads(Engine(model, 512), HookPoint(0), point).carrying(cases(0.01), slopes):
        assert sum(head.share for head in found) == pytest.approx(1, abs=0.03)
        assert found[0].swapped_share == pytest.approx(found[0].share, rel=0.03)
        assert {head.via for head in found if head.share} == {"key", "value"}


@pytest.mark.parametrize("family", ["mamba", "rwkv", "qwen3_5_text", "diffllama"])
def test_where_attention_cannot_be_split_there_are_no_heads_and_a_reason(tmp_path, family):
    with pytest.warns(UserWarning, match=f"No heads are given for blocks 1, 2 of this {family} model"):
        assert heads_of(tmp_path, families.network(family)) == [[], []]


@pytest.mark.parametrize("family", ["deepseek_v3", "minicpm3", "llama"])
def test_keys_carry_nothing_where_there_are_no_queries(tmp_path, family):
    """Latent attention caches one vector for both its keys and its values."""
    network = families.network(family, initializer_range=0.2, **{"head_dim": 8} if family == "minicpm3" else {})
    for name, weight in network.named_parameters():
        weight.data *= not name.endswith(("q_proj.weight", "q_b_proj.weight"))
    assert {head.via for found in heads_of(tmp_path, network) for head in found} == {"value"}


def test_a_head_that_reads_an_earlier_blocks_keys_and_values_is_really_swapped(tmp_path):
    shape = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    network = families.network("gemma4_text", **shape)
    for block in network.model.layers[:3]:
        block.self_attn.o_proj.weight.data.zero_()
    model = families.opened(tiny.save_network(tmp_path, network), 3)
    for top, *_ in heads.Heads(Engine(model, 512), HookPoint(0), HookPoint(3)).carrying(cases(0.01), SLOPES):
        assert top.layer == 3 and top.swapped_share == pytest.approx(top.share, rel=0.05)


@pytest.mark.parametrize("family", ["gemma2", "mamba"])
def test_the_prediction_is_that_of_plain_passes(tmp_path, family):
    model = families.opened(tiny.save_network(tmp_path, families.network(family, initializer_range=0.5)))
    tokens = torch.from_numpy(SEQUENCE).long()[None]
    *found, untried = predictions(Engine(model, 512), [*([(case, np.array([8, TARGET]))] for case in cases()), []])
    assert untried == (None, [])
    for edge, (kl, raised) in enumerate(found):
        passes = [model.run(tokens, edits=edits, logits="all") for edits in (None, edit([edge], np.zeros(1, int)))]
        clean, edited = (one.logits[0, 8:10].softmax(-1) for one in passes)
        assert kl == pytest.approx(float((clean * (clean / edited).log()).sum(1).mean()), rel=0.01)
        assert raised and raised == (clean - edited).mean(0).argsort(descending=True)[: len(raised)].tolist()
