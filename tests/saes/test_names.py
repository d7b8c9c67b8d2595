"""Each name of a hook leads to the activations that its own library gives under that name."""

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import resolve
from tempsae.saes import names
from tempsae.saes.description import Description
from tests import tiny
from tests.lm import families
from tests.lm.families import TOKENS

pytestmark = pytest.mark.filterwarnings("ignore")


def read(folder, name, centred=False):
    layer, hook = names.parse_hook("sae", name)
    sae = Description("sae", 32, None, str(folder), layer=layer, hook=hook, centred=centred)
    vars(sae)["dictionary"] = None
    site, _ = resolve(sae.wanted(None, None, None), 32, "float32", False)
    sae.check(site, 32, False)
    return LanguageModel(site, torch.device("cpu")).read(TOKENS)


def test_transformer_lens_names(tmp_path):
    """Gemma 2 normalises after each sublayer too, so that its nine hooks all differ."""
    folder = tiny.save_network(tmp_path, families.network("gemma2"))
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
    bridge.set_use_hook_mlp_in(True)
    cache = bridge.run_with_cache(TOKENS)[1]
    for spellings in names.LENS_HOOKS.values():
        ours = read(folder, f"blocks.1.{spellings[0]}")
        for name in spellings:
            torch.testing.assert_close(ours, cache[f"blocks.1.{name}"].flatten(2), msg=name)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_hugging_face_names_even_where_families_use_them_differently(tmp_path, family):
    folder = tiny.save_network(tmp_path, network := families.network(family))
    for module, side in [("mlp", ""), ("self_attn.o_proj", "input"), ("post_attention_layernorm", "output")]:
        module = f"model.layers.1.{module}"
        expected = families.hooked(network, module, side=side)
        torch.testing.assert_close(read(folder, f"{module}.{side}".rstrip(".")), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_activations_are_centred_only_where_transformer_lens_centres_them(tmp_path, family):
    folder = tiny.save_network(tmp_path, families.network(family))
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
    bridge.process_weights(fold_ln=False, center_writing_weights=True, center_unembed=False, fold_value_biases=False)
    cache = bridge.run_with_cache(TOKENS)[1]
    for name in ("blocks.1.hook_resid_post", "blocks.1.attn.hook_z"):
        torch.testing.assert_close(read(folder, name, centred=True), cache[name].flatten(2))
