"""SAELens's whole registry, with the configuration files that lie on the Hub made up here."""

import json
import re
from collections import Counter
from functools import cache

import pytest
import torch
from sae_lens.load_model import resolve_model_alias
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.torch import save_file

from tempsae import InputError
from tempsae.lm import hub
from tempsae.saes import names, pretrained, saelens
from tests.lm import families

# For these loaders SAELens's own code decides the kind of SAE. For the rest a file on the Hub does.
DECIDED = {"gemma_2", "gemma_3", "qwen_scope", "goodfire", "deepseek_r1", "gemma_2_transcoder"}
DECIDED |= {"dictionary_learning_1", "llama_scope", "llama_scope_r1_distill", "mwhanna_transcoder"}


def made_up(entry, folder):
    """One file that serves as each of those loaders' configuration."""
    trainer = {"layer": 0, "dict_class": "AutoEncoder", "activation_dim": 4, "dict_size": 8, "lm_name": entry.model}
    config = {"trainer": trainer, "buffer": {"ctx_len": 128}, "d_sae": 8, "expansion_factor": 2}
    config |= {"jump_relu_threshold": 1, "dataset_average_activation_norm": {"in": 1}, "model_name": entry.model}
    config |= {
        "d_model": {"value": 4} if "mwhanna" in entry.release else 4,
        "hook_point_in": "blocks.0.hook_resid_post",
    }
    config |= {"d_feature": {"value": 8}, "batch_size": {"value": 128}}
    (path := folder / entry.release).write_text(json.dumps(config))
    return path


def test_most_of_the_registry_is_accepted_and_each_sae_gets_its_model(tmp_path, monkeypatch):
    def download(repo_id, filename, **_):
        if entry.conversion_func == "gemma_3":  # SAELens then infers it from the path
            raise loaders.EntryNotFoundError(filename)
        return file

    monkeypatch.setattr(loaders, "hf_hub_download", download)
    monkeypatch.setattr(saelens, "_shapes", lambda *_: {"w_enc": [4, 8], "w_dec": [8, 4]})
    monkeypatch.setattr(names, "model_name", cache(names.model_name))
    accepted, refused = 0, Counter()
    for entry in saelens._registry().values():
        meant = "google/gemma-2-9b-it" if entry.release == "gemma-scope-9b-it-res" else entry.model
        meant = hub.canonical(resolve_model_alias(meant) or meant)
        assert "/" in meant and saelens._model(meant.partition("/")[2], entry.model) == meant
        file = made_up(entry, tmp_path)
        for sae_id in entry.saes_map if entry.conversion_func in DECIDED else ():
            try:
                sae = saelens.from_release(f"{entry.release}:{sae_id}")
            except InputError as error:
                refused[re.search(r"hook_\w+", str(error))[0]] += 1
                continue
            assert sae.model == meant and sae.layer is not None, sae.name
            accepted += 1
    assert accepted >= 12_500 and set(refused) == {"hook_embed", "hook_normalized"}


@pytest.mark.parametrize(("kind", "hook"), [("res", "output"), ("att", "z"), ("transcoders", "mlp-input")])
def test_gemma_scope_2_loads_from_the_cache_offline(hub_cache, kind, hook):
    entry = saelens._registry()[f"gemma-scope-2-270m-pt-{kind}"]
    sae_id, path = next(iter(entry.saes_map.items()))
    (folder := families.cached(hub_cache, entry.repo_id, "main", "a" * 40) / path).mkdir(parents=True)
    with pytest.raises(InputError, match="not in the cache"):
        pretrained.describe(f"{entry.release}:{sae_id}")
    shapes = {"w_enc": (4, 8), "w_dec": (8, 4), "b_enc": (8,), "b_dec": (4,), "threshold": (8,)}
    weights = {key: torch.rand(shape) for key, shape in shapes.items()}
    save_file(
        weights | ({"affine_skip_connection": torch.eye(4)} if "affine" in path else {}), folder / "params.safetensors"
    )
    sae, x = pretrained.describe(f"{entry.release}:{sae_id}"), torch.randn(9, 4)
    assert (sae.model, sae.hook, sae.dictionary.transcodes) == ("google/gemma-3-270m", hook, kind == "transcoders")
    before = x @ weights["w_enc"] + weights["b_enc"]
    torch.testing.assert_close(sae.dictionary.encode(x), before * (before > weights["threshold"]))
