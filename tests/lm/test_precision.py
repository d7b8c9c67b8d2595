"""The check of precision, on a CPU that is told to offer bfloat16, and the freeing of a model."""

import gc
import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import tempsae
from tempsae import InputError
from tempsae.artifacts import capacity
from tempsae.base import devices
from tempsae.editing.engine import Engine
from tempsae.evidence import splicing
from tempsae.lm.language_model import LanguageModel
from tempsae.runs.folder import Run
from tempsae.settings.model import ModelOptions
from tests import tiny
from tests.lm.families import TOKENS, hooked


@pytest.fixture
def offered(monkeypatch):
    monkeypatch.setattr(devices, "fast_precisions", lambda _: ("bfloat16",))


def saved(folder, spoilt):
    """Large keys and queries that share an offset, as Pythia's are, leave bfloat16 no digits for their differences."""
    network = tiny.network("gpt_neox")
    network.get_input_embeddings().weight.data *= 1 if spoilt else 3
    for block in network.gpt_neox.layers if spoilt else ():
        block.attention.query_key_value.bias.data += 30
    return tiny.save_network(folder, network)


@pytest.mark.parametrize(("spoilt", "used"), [(False, "bfloat16"), (True, None)])
def test_a_fast_precision_is_used_and_recorded_only_where_it_is_accurate(offered, tmp_path, text_file, spoilt, used):
    def extract(name, **options):
        request = {"model": saved(tmp_path / "model", spoilt), "layer": 1, "data": text_file, "tokens": 2000}
        store = tempsae.open_store(tempsae.extract(**request, **options, out=tmp_path / name).path)
        return store.site.precision, store.read(np.arange(len(store))).activations

    (recorded, found), (none, exact) = extract("default"), extract("exact", exact=True)
    assert (recorded, none) == (used, None)
    assert torch.equal(found, exact) == spoilt and (found - exact).norm() < 0.005 * exact.norm()


def test_a_causal_test_records_its_precision_and_agrees_with_float32(offered, text_run, tmp_path, monkeypatch):
    monkeypatch.setattr("tempsae.lm.precision.TOLERANCE", 0.02)  # this model's blocks outweigh its embedding
    a, b = np.argsort(-tempsae.load(text_run).relations.count)[:2]
    options, copy = {"mode": "patch", "edge": f"{a}:{b}:1-2", "samples": 12}, shutil.copytree(text_run, tmp_path / "b")
    fast, exact = tempsae.intervene(text_run, **options), tempsae.intervene(copy, exact=True, **options)
    assert (fast.precisions, exact.precisions) == (["bfloat16"], ["float32"])
    assert exact.edges[0].effect != fast.edges[0].effect == pytest.approx(exact.edges[0].effect, abs=1e-3)


@pytest.fixture
def request_for(tmp_path, text_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda spoilt: {"model": saved(tmp_path / "model", spoilt), "layer": 1, "data": text_file, "tokens": 2000}


def site_of(result):
    return tempsae.open_store(result.path).site


def forbid_checks(monkeypatch):
    monkeypatch.setattr(LanguageModel, "deviations", lambda *_: pytest.fail("it was checked again"))


TRAINING = {"latents": 8, "topk": 2, "tau": 2}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("command", "options"), [(tempsae.extract, {}), (tempsae.train, TRAINING)])
def test_a_named_dtype_that_fails_is_refused_before_anything_is_written(request_for, tmp_path, command, options, dtype):
    with pytest.raises(InputError, match=f"In {dtype}, block 1 .* too far from float32: 1 token in 20 .*--allow dtype"):
        command(**request_for(spoilt=True), **options, dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_recorded_error_is_that_of_plain_hooks_and_is_a_doubt_of_the_run(request_for):
    request = request_for(spoilt=True) | {"tokens": 500}
    with pytest.warns(UserWarning, match="ran in bfloat16, by --allow dtype"):
        store = tempsae.open_store(tempsae.extract(**request, dtype="bfloat16", allow="dtype").path)
    networks = [AutoModelForCausalLM.from_pretrained(request["model"], dtype=one) for one in ("float32", "bfloat16")]
    exact, rounded = (
        torch.cat([hooked(network, "gpt_neox.layers.1", one.tokens.long()[None])[0] for one in store]).float()
        for network in networks
    )
    distance = (exact - exact.median(0).values).norm(dim=1)
    errors = (rounded - exact).norm(dim=1) / distance.clamp(min=distance.median())
    assert (store.site.dtype, store.site.dtype_check) == ("bfloat16", "allowed")
    assert store.site.dtype_error == pytest.approx(float(errors.quantile(0.95)), rel=0.1)

    run = Run(tempsae.train(store.path, **TRAINING, tokens=1000).path)
    assert f"was {store.site.dtype_error:.2%} or more from float32" in run.manifest.doubts[0]
    assert Engine(LanguageModel.for_run(run.site, ModelOptions())).precision == "bfloat16"


@pytest.mark.parametrize(("spoilt", "dtype", "check"), [(False, "bfloat16", "passed"), (True, "float32", None)])
def test_auto_takes_only_what_passes_and_keeps_to_it(offered, request_for, monkeypatch, spoilt, dtype, check):
    monkeypatch.setattr("tempsae.lm.precision.TOLERANCE", 0.02)  # bfloat16's own rounding of the stream is about 0.5%
    request = request_for(spoilt) | {"dtype": "auto"}
    store, run = tempsae.extract(**request), tempsae.train(**request, **TRAINING)
    for site in (site_of(store), Run(run.path).site):
        assert (site.dtype, site.dtype_check) == (dtype, check)
    assert not Run(run.path).manifest.doubts
    forbid_checks(monkeypatch)
    assert (tempsae.extract(**request).path, tempsae.train(**request, **TRAINING).path) == (store.path, run.path)


@pytest.mark.filterwarnings("ignore:The model ran in")
def test_auto_does_not_take_up_a_store_that_was_only_allowed(offered, request_for):
    request = request_for(spoilt=True)
    tempsae.extract(**request, dtype="bfloat16", allow="dtype")
    assert site_of(tempsae.extract(**request, dtype="auto")).dtype == "float32"


def test_a_dtype_that_passes_at_one_block_is_used_at_no_later_one(request_for):
    request = request_for(spoilt=False) | {"dtype": "float16"}
    network = tiny.network("gpt_neox")
    network.gpt_neox.layers[2].attention.query_key_value.bias.data += 30
    network.save_pretrained(request["model"])
    with pytest.raises(InputError, match="In float16, block 2 "):
        tempsae.extract(**request | {"layer": [0, 2]})
    site = site_of(tempsae.extract(**request))
    assert site.dtype_check == "passed" and 0 < site.dtype_error < 0.005
    later = LanguageModel.for_run(site, ModelOptions())
    torch.testing.assert_close(later.run(TOKENS, logits="all").logits, network(TOKENS).logits)


@pytest.mark.parametrize("dtype", ["bfloat16", "auto"])
def test_a_dtype_that_cannot_be_checked_is_refused_unless_allowed(offered, request_for, monkeypatch, dtype):
    request = request_for(spoilt=False) | {"layer": 2, "dtype": dtype}
    monkeypatch.setattr(capacity, "memory", lambda: 2 * tiny.network("gpt_neox").num_parameters())
    with pytest.raises(InputError, match=r"cannot be checked, .* in float32: This needs about .*--allow dtype"):
        tempsae.extract(**request)
    with pytest.warns(UserWarning, match="not shown to agree with float32"):
        site = site_of(tempsae.extract(**request, allow="dtype"))
    assert (site.dtype, site.dtype_check, site.dtype_error) == ("bfloat16", "allowed", None)


@pytest.mark.filterwarnings("ignore:The model ran in bfloat16, by")
@pytest.mark.parametrize("dtype", ["bfloat16", "auto"])
def test_a_store_that_was_begun_with_no_check_resumes_and_is_doubted(offered, request_for, monkeypatch, dtype):
    request = request_for(spoilt=True)
    folder = tempsae.extract(**request, dtype="bfloat16", allow="dtype", shard="0/2").path
    manifest = json.loads((folder / "store.json").read_text())
    del manifest["site"]["dtype_check"], manifest["site"]["dtype_error"]
    (folder / "store.json").write_text(json.dumps(manifest))
    forbid_checks(monkeypatch)
    with pytest.warns(UserWarning, match="ran in bfloat16, in an earlier release"):
        resumed = tempsae.extract(**request, dtype=dtype, shard="1/2")
    assert resumed.path == folder and resumed.finished
    assert "in an earlier release" in Run(tempsae.train(folder, **TRAINING, tokens=1000).path).manifest.doubts[0]


def test_the_model_is_freed_after_splicing(trained_text_run, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    run = Run(trained_text_run)
    model = LanguageModel(run.site, devices.CPU)
    weight = weakref.ref(model.tracer(whole=True).network.get_input_embeddings().weight)
    splicing.figures(run, model, 100)
    assert weight() is None
