"""The model that runs is the one that was meant."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tempsae
from tempsae import InputError
from tempsae.artifacts import capacity
from tempsae.base.devices import CPU
from tempsae.lm import hub
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint
from tempsae.runs.folder import Run
from tests import tiny
from tests.lm import families
from tests.lm.families import TOKENS, hooked, opened

MLP = "gpt_neox.layers.1.mlp.dense_h_to_4h.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def rewrite(folder, change):
    weights = {key: weight.clone() for key, weight in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {f"_orig_mod.{key}": w[key] for key in w}, "would be random.*_orig_mod.*torch.compile"),
        (lambda w: {f"module.{key}": w[key] for key in w}, r"would be random.*unused.*module\."),
        (lambda w: {key: w[key] for key in w if key != MLP}, f"1 missing.*{MLP}"),
        (lambda w: w | {MLP: w[MLP][:8].clone()}, f"1 of the wrong shape.*{MLP}"),
        (lambda w: w | {MLP.replace("weight", "lora_A.weight"): torch.ones(2, 32)}, "1 unused.*lora_A"),
        (lambda w: w | {MLP.replace(".1.", ".3."): w[MLP].clone()}, r"1 unused.*layers\.3"),
    ],
)
def test_weights_that_do_not_match_are_refused_before_anything_is_stored(folder, text_file, change, message):
    rewrite(folder, change)
    with pytest.raises(InputError, match=message):
        tempsae.extract(model=folder, layer=1, data=text_file, out=folder.parent / "store")
    assert not (folder.parent / "store/store.json").exists()


def test_old_constants_and_another_head_are_harmless_until_logits_are_wanted(folder, tiny_model):
    extra = {"gpt_neox.layers.0.attention.masked_bias": torch.ones(1), "score.weight": torch.ones(1, 32)}
    rewrite(folder, lambda w: {key: w[key] for key in w if key.startswith("gpt_neox")} | extra)
    assert torch.equal(opened(folder).read(TOKENS), opened(tiny_model).read(TOKENS))
    with pytest.raises(InputError, match="1 missing"):
        opened(folder).run(TOKENS, logits="last")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / "adapter_config.json").write_text("{}"), "holds an adapter"),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "holds an adapter"),
        (lambda f: shutil.copy(f / "model.safetensors", f / "model-00001-of-00001.safetensors"), "two sets of weights"),
        (lambda f: configure(f, auto_map={"AutoModelForCausalLM": "mine.Steered"}), "own code.*--trust-remote-code"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version https://git-lfs"), "damaged"),
    ],
)
def test_nothing_in_a_folder_that_changes_the_model_is_passed_over(folder, change, message):
    change(folder)
    with pytest.raises(InputError, match=message):
        opened(folder).loaded()


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_two_sets_of_weights_on_the_hub_are_refused(hub_cache, index):
    snapshot = tiny.save_model(families.cached(hub_cache, "example/tiny", "main", "a" * 40), "gpt_neox")
    (snapshot / index).write_text("{}")
    with pytest.raises(InputError, match=r"two sets of weights.*hf download"):
        opened("example/tiny")


@pytest.mark.parametrize("family", ["gemma2", "gpt_neox", "qwen2"])
def test_a_checkpoint_without_its_tokenizer_is_refused(tmp_path, family):
    families.network(family).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        opened(tmp_path)


OWN_CODE = """import transformers
class LlamaForCausalLM(transformers.LlamaForCausalLM):
    def post_init(self):
        super().post_init()
        self.model.embed_tokens.register_forward_hook(lambda module, inputs, output: 2 * output)
"""


def test_a_class_of_its_own_runs_or_is_passed_over_only_when_asked(text_file, tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "model", "llama")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    configure(folder, auto_map={"AutoModelForCausalLM": "mine.LlamaForCausalLM"})
    usual = opened(folder).read(TOKENS)  # the name alone, with no code
    (folder / "mine.py").write_text(OWN_CODE)
    request = {"model": folder, "layer": 1, "data": text_file, "tokens": 99}
    with pytest.raises(InputError, match=r"brings its own.*--trust-remote-code.*--allow class"):
        tempsae.extract(**request, out=tmp_path / "a")
    passed_over = tempsae.open_store(tempsae.extract(**request, allow="class", out=tmp_path / "a").path).site
    assert torch.equal(LanguageModel(passed_over, CPU, trust_remote_code=True).read(TOKENS), usual)
    with pytest.raises(InputError, match="made without --trust-remote-code"):
        tempsae.extract(**request, trust_remote_code=True, out=tmp_path / "a")
    own = tempsae.open_store(tempsae.extract(**request, trust_remote_code=True, out=tmp_path / "b").path).site
    assert not torch.allclose(LanguageModel(own, CPU, trust_remote_code=True).read(TOKENS), usual)
    with pytest.raises(InputError, match="Add --trust-remote-code"):
        LanguageModel(own, CPU)


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path, text_file):
    folder = tiny.save_network(tmp_path / "model", tiny.network("gpt_neox", vocab_size=260))
    with pytest.raises(InputError, match="only 260 embeddings"):
        tempsae.extract(model=folder, data=text_file, out=tmp_path / "store")


def test_an_early_block_of_a_deep_model_needs_a_small_part_of_its_memory(tmp_path, monkeypatch):
    network = families.network("llama", num_hidden_layers=32, tie_word_embeddings=False)
    model, whole = opened(tiny.save_network(tmp_path, network), layer=2), network.num_parameters()
    with monkeypatch.context() as patch:
        patch.setattr(capacity, "memory", lambda: 4 * whole // 5)
        torch.testing.assert_close(model.read(TOKENS), hooked(network, "model.layers.2"))
        assert model.network.num_parameters() < whole / 6
        with pytest.raises(InputError, match=r"of memory.*bfloat16.*checked against.*--allow dtype"):
            model.run(TOKENS, logits="last")
    late = model.run(TOKENS, read=[HookPoint(30)]).activations[HookPoint(30)]
    torch.testing.assert_close(late, hooked(network, "model.layers.30"))


def test_a_revision_is_read_and_recorded_and_the_default_changes_no_name(hub_cache, text_file, tmp_path, monkeypatch):
    networks = {
        "main": tiny.network("gpt_neox", 1),
        "step1000": tiny.network("gpt_neox", 2),
        "copy": tiny.network("gpt_neox", 1),
    }
    commits, stores = {"main": "a" * 40, "step1000": "b" * 40, "copy": "c" * 40}, {}
    for branch, network in networks.items():
        tiny.save_network(families.cached(hub_cache, "example/tiny", branch, commits[branch]), network)
    monkeypatch.chdir(tmp_path)
    common = {"model": "example/tiny", "layer": 1, "data": text_file, "tokens": 900}
    for revision in (None, "main", "step1000", "copy"):
        store = stores[revision] = tempsae.open_store(tempsae.extract(revision=revision, **common).path)
        first, branch = next(iter(store)), revision or "main"
        expected = hooked(networks[branch], "gpt_neox.layers.1", first.tokens[None])[0]
        torch.testing.assert_close(first.activations, expected, rtol=1e-3, atol=1e-5)
        assert store.site.revision == commits[branch]
    assert stores[None].path == stores["main"].path != stores["step1000"].path
    assert stores["copy"].site.weights == stores["main"].site.weights != stores["step1000"].site.weights
    run = tempsae.train(revision="step1000", latents=8, topk=2, tau=2, **common).path
    assert (Run(run).site.revision, Run(run).site.weights) == (commits["step1000"], stores["step1000"].site.weights)
    runs = [tempsae.train(stores[name].path, latents=8, topk=2, tau=2, tokens=900).path for name in ("main", "copy")]
    with pytest.warns(UserWarning, match="compares a model with itself"), pytest.raises(InputError, match="share only"):
        tempsae.compare(*runs)
    with pytest.raises(InputError, match="at revision step2000"):
        tempsae.extract(revision="step2000", **common)
    with pytest.raises(InputError, match="is a folder"):
        tempsae.extract(**common | {"model": tmp_path, "revision": "step1000"})


def test_a_moved_folder_is_named_with_model_and_must_be_the_same(folder, text_file, tmp_path):
    run = tempsae.train(model=folder, data=text_file, latents=16, topk=2, tau=2, tokens=3000, out=tmp_path / "run").path
    before, moved = tempsae.evaluate(run).ce_recovered, folder.rename(tmp_path / "elsewhere")
    shutil.rmtree(run / "work")  # or nothing would need the model
    with pytest.raises(InputError, match="If it has moved, give its folder as --model"):
        tempsae.evaluate(run)
    (new := tmp_path / "new.txt").write_text(tiny.documents(1, seed=1)[0])
    assert tempsae.evaluate(run, model=moved).ce_recovered == before
    assert tempsae.probe(run, model=moved, data=new, prompts=20).edges
    assert tempsae.intervene(run, model=moved, top=1, samples=4).edges
    configure(moved, use_parallel_residual=False)
    with pytest.raises(InputError, match="have changed since extraction"):
        tempsae.evaluate(run, model=moved, splice_tokens=100)


def test_a_store_is_not_taken_for_done_after_its_model_changes(folder, text_file, tmp_path):
    request = {"model": folder, "data": text_file, "tokens": 300, "out": tmp_path / "store"}
    tempsae.extract(**request)
    configure(folder, hidden_act="relu")
    with pytest.raises(InputError, match=r"config.json .* changed.*--overwrite"):
        tempsae.extract(**request)


def test_one_changed_tensor_of_a_large_file_is_noticed(folder):
    large = {"a": torch.zeros(1 << 17), "b": torch.zeros(8), "c": torch.zeros(1 << 22)}
    found = []
    for value in (0, 1):
        rewrite(folder, lambda _, value=value: large | {"b": large["b"] + value})
        found.append((hub.revision(str(folder)), hub.details(str(folder))))
    assert found[0][0] == found[1][0] and found[0][1] != found[1][1]
