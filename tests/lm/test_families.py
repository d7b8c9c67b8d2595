"""Every family gives a plain hook's activations, or is refused by name."""

import pytest
import torch

from tempsae import InputError
from tempsae.lm.site import HookPoint
from tests import tiny
from tests.lm import families
from tests.lm.families import TOKENS, hooked, opened

BLOCKS = dict.fromkeys(["gpt2", "gpt_neo", "gptj", "gpt_bigcode", "codegen", "bloom", "falcon"], "transformer.h")
BLOCKS |= {"gpt_neox": "gpt_neox.layers", "opt": "model.decoder.layers", "mpt": "transformer.blocks"}
BLOCKS |= {"mamba": "backbone.layers", "rwkv": "rwkv.blocks"}
BLOCKS |= dict.fromkeys(["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text"], "model.layers")
BLOCKS |= dict.fromkeys(["gemma", "gemma2", "gemma3_text", "phi", "phi3", "olmo2", "granite", "cohere"], "model.layers")
BLOCKS |= dict.fromkeys(["deepseek_v3", "gpt_oss", "starcoder2"], "model.layers")


@pytest.mark.parametrize("family", BLOCKS)
def test_a_family_is_read_as_a_plain_hook_reads_it(tmp_path, family):
    network = families.network(family)
    model = opened(tiny.save_network(tmp_path, network))
    torch.testing.assert_close(model.read(TOKENS), hooked(network, f"{BLOCKS[family]}.1"))


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_model_with_no_cache_cannot_be_steered(tmp_path, family):
    with pytest.raises(InputError, match=rf"\({family}\) cannot be steered"):
        opened(tiny.save_network(tmp_path, families.network(family))).run(TOKENS, cache=True)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {}, r"\(bert\) is not causal"),
        ("roc_bert", {"shape_vocab_size": 9, "pronunciation_vocab_size": 9}, "is not causal"),  # it leaks very little
        ("gemma3_text", {"use_bidirectional_attention": True}, "is not causal"),
        ("xlnet", {}, r"\(xlnet\) gives \[12, 3, 32\]"),
        ("gemma3n_text", {"laurel_rank": 4}, r"\(gemma3n_text\) gives \[4, 3, 12, 32\], which has an extra axis"),
    ],
)
def test_a_family_that_would_mislead_is_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(InputError, match=message):
        opened(tiny.save_network(tmp_path, families.network(family, **changes))).loaded()


@pytest.mark.parametrize("family", ["t5", "vit"])
def test_what_is_no_decoder_is_refused_from_its_configuration(tmp_path, family):
    families.config(family).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{family} model, which is not a causal"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [("gemma3", "gemma3_text", {}), ("mistral3", "mistral", {"model_type": "pixtral"}), ("llava", "llama", {})],
)
def test_a_wrapper_is_read_in_its_text_model_and_its_tower_is_not_loaded(tmp_path, family, text, vision):
    network = families.wrapper(family, text, **vision)
    model = opened(tiny.save_network(tmp_path, network))
    torch.testing.assert_close(model.read(TOKENS), hooked(network, "model.language_model.layers.1"))
    model.require_cache()
    torch.testing.assert_close(model.run(TOKENS, logits="all").logits, network(TOKENS).logits)
    assert not [name for name, _ in model.network.named_parameters() if "vision_tower" in name]


@pytest.mark.parametrize(("family", "hook"), [("granite", "mlp"), ("bloom", "attention"), ("gpt_neox", "middle")])
def test_a_sublayer_that_is_not_what_its_name_suggests_is_refused(tmp_path, family, hook):
    changes = {"residual_multiplier": 0.2} if family == "granite" else {}
    with pytest.raises(InputError, match=rf"cannot locate the .* \({family}\)"):
        opened(tiny.save_network(tmp_path, families.network(family, **changes)), hook=hook).loaded()


def test_gemma_2_keeps_its_soft_capping(tmp_path):
    network = families.network("gemma2", attn_logit_softcapping=0.01, initializer_range=0.5)
    network.set_attn_implementation("eager")
    found = opened(tiny.save_network(tmp_path, network)).read(TOKENS)
    torch.testing.assert_close(found, hooked(network, "model.layers.1"))
    for block in network.model.layers:
        block.self_attn.attn_logit_softcapping = None
    assert not torch.allclose(found, hooked(network, "model.layers.1"), atol=0.1)


def test_a_routed_model_in_bfloat16_passes_the_checks(tmp_path):
    network = families.network("mixtral")
    model = opened(tiny.save_network(tmp_path, network), hook="mlp", dtype="bfloat16")
    model.require_cache()
    found = model.run(TOKENS, read=[HookPoint(1)]).activations[HookPoint(1)]
    assert (found - hooked(network, "model.layers.1")).norm() < 0.05 * found.norm()
