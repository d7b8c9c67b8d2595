"""The GPU's path against the CPU's. With no CUDA device these tests skip, and the first runs them on a stand-in."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from copy import deepcopy
from operator import attrgetter

import numpy as np
import pytest
import torch
from scipy import sparse

import tempsae
from tempsae.base import devices
from tempsae.base.ranks import ALONE
from tempsae.features.rules import TokenLine, find_rules
from tempsae.fit.joint import active_set, recycling
from tempsae.fit.joint.loader import Loader
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.sample import Sample
from tempsae.fit.joint.trainer import Trainer
from tempsae.fit.refit import lag_table
from tempsae.fit.refit.moments import Moments
from tempsae.fit.refit.solver import refit
from tempsae.kernels import lag_sums
from tempsae.kernels.lag_profiles import lag_profiles, lag_profiles_plain
from tempsae.model.usage import Usage
from tempsae.runs.folder import Run
from tempsae.settings.training import TrainSettings
from tempsae.store.split import split
from tests import planted_circuit, tiny
from tests.commands.test_attribute import pairs
from tests.fit.test_refit import TAU, N, short_sequences, weights_of, with_common_features
from tests.fit.test_square import planted

STAND_IN = "TEMPSAE_STAND_IN" in os.environ
SMALL = {"latents": 32, "topk": 4, "tau": 8, "tokens": "40k"}


@pytest.mark.cluster
def test_these_pass_on_a_stand_in_device():
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-n", "0", "-m", "not cluster", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | {"TEMPSAE_STAND_IN": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


@pytest.fixture(scope="module")
def gpu():
    """The device that the name `cuda` stands for."""
    if not STAND_IN:
        if not torch.cuda.is_available():
            pytest.skip("PyTorch sees no CUDA device")
        yield torch.device("cuda", 0)
        return
    from tests import stand_in

    device = stand_in.install()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "choose", lambda name: device if name == "cuda" else devices.CPU)
        yield device


@pytest.fixture
def tensor_cores(gpu, monkeypatch):
    """As a recent GPU has them, and with a limit that lets the check choose bfloat16 in these tiny models."""
    monkeypatch.setattr("tempsae.lm.precision.TOLERANCE", 0.03)
    if STAND_IN:
        monkeypatch.setattr(devices, "fast_precisions", lambda device: ("bfloat16", "tf32") * (device == gpu))
    if "bfloat16" not in devices.fast_precisions(gpu):
        pytest.skip("this GPU has no bfloat16")


@pytest.fixture
def counts(gpu):
    if not STAND_IN:
        pytest.skip("only the stand-in counts what it does")
    from tests.stand_in import counts

    counts.clear()
    return counts


@pytest.fixture
def mps(gpu, counts, monkeypatch):
    """The stand-in as Apple's GPU: it has only the language model, and no float64."""
    monkeypatch.setattr(devices, "for_language_model", lambda name: gpu if name == "mps" else devices.CPU)
    monkeypatch.setattr(devices, "for_results", lambda _: devices.CPU)
    yield
    assert counts["operations"] and not counts["float64"]


@pytest.fixture(scope="module")
def circuit_by_cpu(gpu, planted_runs, tmp_path_factory):
    """Read only, and untested."""
    return tempsae.circuit(planted_runs[::2], target="2/8", firings=16, out=tmp_path_factory.mktemp("circuit")).path


@contextmanager
def never_waiting():
    if STAND_IN:
        from tests.stand_in import counts

        counts.clear()
        yield
        assert counts["operations"] and not counts["waits"]
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_both(command, folder, *arguments, **options):
    return [command(*arguments, out=folder / name, device=name, **options) for name in ("cpu", "cuda")]


@pytest.mark.parametrize("changes", [{}, {"alpha": 0, "settled": True}, {"topk": 0}])
def test_no_step_waits_and_nor_does_the_work_between_them(gpu, array_store, monkeypatch, changes):
    monkeypatch.setattr("tempsae.fit.joint.trainer._SETTLING_STEPS", 0)
    trainer = trainer_on(gpu, array_store, **changes)
    steps = trainer.run()
    next(steps)
    trainer.step = 30
    with never_waiting():
        terms = [next(steps) for _ in range(4)]  # past a refresh and a recycling, at step 32
    assert terms[-1].reconstruction.isfinite()
    assert {tensor.dtype for tensor in trainer.state().values() if tensor.is_floating_point()} == {torch.float32}


def trainer_on(device, path, settled=False, **changes):
    store = tempsae.open_store(path)
    plan = Plan.decided(TrainSettings("store", **SMALL | changes), 32, store.width, store.tokens)
    plan = plan.settled() if settled else plan
    return Trainer(plan, store.width, Loader(store, split(store).training, plan, device, ALONE), device, ALONE)


@torch.no_grad()
def test_recycling_and_the_active_set_match(gpu, array_store, monkeypatch):
    monkeypatch.setattr(devices, "working_bytes", lambda _: 0)
    monkeypatch.setattr("tempsae.fit.joint.sample._CACHED_BYTES", 6000)  # several blocks
    trainer = trainer_on(devices.CPU, array_store)
    with torch.enable_grad():
        list(trainer.run())
    model, store = trainer.model, tempsae.open_store(array_store)
    busiest = Sample.encoded(model, [batch := store.read(np.arange(60))]).order().argmax()
    model.W_enc[0], model.W_dec[0], model.b_enc[0] = 0.9 * model.W_enc[busiest], model.W_dec[busiest], 0
    here, dead = Sample.encoded(model, [batch]), torch.arange(32) >= 30
    there = Sample(32, here.batch.to(gpu), here.indices.to(gpu), here.z.to(gpu))
    moved = deepcopy(model).to(gpu)
    counts = (torch.cat([counts.cpu() for _, counts in sample.lag_counts(9)]) for sample in (here, there))
    assert torch.equal(*counts) and torch.equal(active_set.choose_active_set(moved, there)[0].cpu(), here.order())
    assert np.array_equal(here.order(), Usage.counted([here.codes], 32).order())
    cpu, cuda = (
        recycling.recycle(one, sample, dead.to(sample.z.device), torch.Generator().manual_seed(0)).cpu()
        for one, sample in ((model, here), (moved, there))
    )
    assert cpu[0] and cpu[30:].all() and not cpu.all() and torch.equal(cpu, cuda)


def test_a_batch_arrives_without_a_wait(gpu, text_store):
    store, ids = tempsae.open_store(text_store), np.arange(20)
    with never_waiting():
        sent = store.read(ids, gpu)
    assert sent.activations.device == gpu
    torch.testing.assert_close(vars(sent.to(devices.CPU)), vars(store.read(ids)), atol=0, rtol=0)


@pytest.mark.parametrize("dense_above", [0, 1])
@pytest.mark.parametrize("route", ["whole", "in blocks", "direct"])
def test_the_refit_matches(gpu, monkeypatch, route, dense_above):
    with_common_features(monkeypatch)
    monkeypatch.setattr(lag_sums, "_GPU_DENSE", dense_above)
    monkeypatch.setattr(Moments, "prefers_direct", lambda *_: route == "direct")
    if route != "whole":
        monkeypatch.setattr(lag_table, "table_bytes", lambda *_: 0)
        monkeypatch.setattr(lag_table, "BLOCK_BYTES", 8000)
    cpu, cuda = (refit(Moments([short_sequences()], N, TAU, device), 0.02) for device in (devices.CPU, gpu))
    np.testing.assert_allclose(weights_of(cuda), weights_of(cpu), atol=1e-3)


@pytest.mark.parametrize("changes", [{}, {"topk": 0, "latents": 8, "tau": 2, "refit": False}])
def test_training_reaches_the_same_quality(gpu, tmp_path, array_store, changes):
    cpu, cuda = on_both(tempsae.train, tmp_path, array_store, **SMALL | changes)
    assert cuda.explained_variance == pytest.approx(cpu.explained_variance, abs=0.02)


def test_a_stream_is_interrupted_and_resumes(gpu, tmp_path, tiny_model, text_file, monkeypatch):
    options = SMALL | {"model": tiny_model, "data": text_file, "context": 32, "tokens": 4000, "checkpoint_every": 5}
    take_step = Trainer.take_step

    def stop_at_seven(self, batch):
        if self.step == 7:
            raise KeyboardInterrupt
        return take_step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "take_step", stop_at_seven)
        tempsae.train(out=tmp_path / "cuda", device="cuda", **options)
    cpu, cuda = on_both(tempsae.train, tmp_path, **options)
    assert cuda.resumed_from_step == 5
    assert cuda.explained_variance == pytest.approx(cpu.explained_variance, abs=0.02)


def test_a_pretrained_sae_gets_the_same_relations(gpu, tmp_path, text_store, text_run):
    sae = tempsae.export(text_run, out=tmp_path / "sae").path
    cpu, cuda = (tempsae.load(run.path) for run in on_both(tempsae.train, tmp_path, text_store, sae=sae, tau=3))
    assert cpu.B(1).any()
    torch.testing.assert_close((cuda.M, cuda.B(1), cuda.B(3)), (cpu.M, cpu.B(1), cpu.B(3)), atol=0.02, rtol=0)


def test_the_square_solver_matches(gpu, tmp_path):
    store = tiny.store_of(planted().observed().numpy(), tmp_path)
    cpu, cuda = (tempsae.load(run.path) for run in on_both(tempsae.train, tmp_path, store, solver="ica", tau=2))
    assert cpu.M.any()
    for one, other in ((cuda.M, cpu.M), (cuda.B(1), cpu.B(1))):  # rounding may renumber the features
        torch.testing.assert_close(*(m.abs().flatten().sort().values for m in (one, other)), atol=0.01, rtol=0)


def test_extraction_matches(gpu, tmp_path, tiny_model, text_file):
    stores = on_both(tempsae.extract, tmp_path, model=tiny_model, data=text_file, tokens=2000, exact=True)
    for one, other in zip(*(tempsae.open_store(store.path) for store in stores), strict=True):
        torch.testing.assert_close(one.activations, other.activations, atol=1e-4, rtol=2e-3)
        assert torch.equal(one.mask, other.mask)


@pytest.mark.filterwarnings("ignore:.*made from this text")
def test_the_analyses_match(gpu, text_run, tiny_model, text_file):
    cpu, cuda = (tempsae.evaluate(text_run, device=name) for name in ("cpu", "cuda"))
    figures = attrgetter("r2", "r2_with_m", "r2_previous_token", "r2_added", "ce_recovered")
    assert figures(cuda) == pytest.approx(figures(cpu), abs=0.01)
    other = tempsae.extract(model=tiny_model, layer=1, data=text_file, tokens=2000, out=text_run.parent / "s").path
    for source in ({"data": text_file}, {"store": other}):
        cpu, cuda = (tempsae.probe(text_run, top=5, prompts=50, device=name, **source) for name in ("cpu", "cuda"))
        largest = [[feature.max_activation for feature in one.features] for one in (cuda, cpu)]
        assert max(largest[1]) > 0 and largest[0] == pytest.approx(largest[1], rel=0.01)


def figures_of(edge):
    return [edge.lag_low, edge.lag_high, edge.weight, edge.effect, edge.heads[0].share, edge.prediction_kl]


@pytest.fixture(scope="module")
def figures_by_cpu(circuit_by_cpu, tmp_path_factory):
    copy = shutil.copytree(circuit_by_cpu, tmp_path_factory.mktemp("tested") / "circuit")
    return figures_of(*tempsae.intervene(copy, samples=16).edges)


def test_a_circuit_and_its_heads_match(gpu, planted_runs, figures_by_cpu, tmp_path):
    exactly = {"device": "cuda", "exact": True}
    path = tempsae.circuit(planted_runs[::2], target="2/8", firings=16, **exactly, out=tmp_path).path
    (edge,) = tempsae.intervene(path, samples=16, **exactly).edges
    assert figures_of(edge) == pytest.approx(figures_by_cpu, rel=0.02)


@pytest.mark.parametrize("exact", [True, False])
def test_a_circuit_makes_no_product_in_16_bits(tensor_cores, counts, planted_runs, tmp_path, exact):
    tempsae.circuit(planted_runs[::2], target="2/8", firings=8, device="cuda", exact=exact, out=tmp_path)
    assert counts["operations"] and not counts["lowered"]


def test_a_circuit_is_tested_in_the_bfloat16_that_the_check_picks(
    tensor_cores, circuit_by_cpu, figures_by_cpu, tmp_path
):
    result = tempsae.intervene(shutil.copytree(circuit_by_cpu, tmp_path / "circuit"), samples=16, device="cuda")
    assert result.precisions == ["bfloat16"]
    assert figures_of(*result.edges) == pytest.approx(figures_by_cpu, rel=0.02)


def test_attribute_matches_where_its_edges_are_tested_in_bfloat16(tensor_cores, circuit_by_cpu, tmp_path):
    (path := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs(16)))
    found, options = {}, {"pairs": path, "as_written": True, "top": 1}
    for name in ("cpu", "cuda"):
        circuit = shutil.copytree(circuit_by_cpu, tmp_path / name)
        found[name] = tempsae.attribute(circuit, **options, device=name, out=tmp_path / f"{name}-out")
    cpu, cuda = ([one.gap, one.features[0].swapped, one.heads[0].swapped, one.edges[0].share] for one in found.values())
    assert cuda == pytest.approx(cpu, rel=1e-4)  # its own passes were never checked in bfloat16, so they keep float32
    cpu, cuda = (one.edges[0].corpus for one in found.values())
    assert cuda.verdict == "pass" and cuda.effect == pytest.approx(cpu.effect, rel=0.02)
    assert tempsae.intervene(circuit, edge=cuda.key, device="cuda").precisions == ["bfloat16"]


@pytest.mark.filterwarnings("ignore:.*made from this text")
def test_what_was_never_checked_in_16_bits_keeps_to_float32(
    tensor_cores, counts, text_store, text_run, text_file, tmp_path
):
    sae = tempsae.export(text_run, out=tmp_path / "sae").path
    tempsae.train(text_store, sae=sae, tau=1, device="cuda", out=tmp_path / "encoded")
    tempsae.probe(text_run, top=2, prompts=10, data=text_file, device="cuda")
    assert counts["operations"] and not counts["lowered"]


def test_a_circuit_is_tested_and_traced_on_apples_gpu(mps, circuit_by_cpu, figures_by_cpu, tmp_path):
    circuit = shutil.copytree(circuit_by_cpu, tmp_path / "circuit")
    (edge,) = tempsae.intervene(circuit, samples=16, device="mps").edges
    assert figures_of(edge) == pytest.approx(figures_by_cpu, rel=1e-3)
    cpu, apple = (tempsae.trace(circuit, " cat river dog red blue", device=name) for name in ("cpu", "mps"))
    assert apple.edges[0].heads[0].head == planted_circuit.HEAD
    figures = [
        [one.edges[0].contribution, one.predictions[0].probability, *(firing.activation for firing in one.features)]
        for one in (apple, cpu)
    ]
    assert figures[0] == pytest.approx(figures[1], rel=1e-3)


@pytest.mark.parametrize("mode", ["ablate", "patch"])
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_run_is_tested_by_default_as_on_a_cpu(gpu, request, text_run, tmp_path, monkeypatch, device, mode):
    request.getfixturevalue("mps" if device == "mps" else "tensor_cores")
    a, b = np.argsort(-tempsae.load(text_run).relations.count)[:2]
    options = {"mode": mode, "edge": f"{a}:{b}:1-2", "samples": 8}
    found = tempsae.intervene(shutil.copytree(text_run, tmp_path / "copy"), device=device, **options)
    assert found.precisions == ["bfloat16" if device == "cuda" else "float32"]
    (cpu,) = tempsae.intervene(text_run, **options).edges
    assert found.edges[0].effect == pytest.approx(cpu.effect, abs=2e-3)


@pytest.mark.parametrize("mode", ["steer", "ablate", "patch"])
def test_the_causal_tests_match(gpu, text_run, mode):
    a, b, c = np.argsort(-tempsae.load(text_run).relations.count)[:3]
    options = {"mode": mode, "edge": [f"{a}:{b}:1-2", f"{b}:{c}:1"], "samples": 12, "exact": True}
    cpu, cuda = (tempsae.intervene(text_run, device=name, **options).edges for name in ("cpu", "cuda"))
    for one, other in zip(cpu, cuda, strict=True):
        assert other.effect == pytest.approx(one.effect, abs=1e-4)
    shown = [[edge.edited.after for edge in edges if edge.edited] for edges in (cpu, cuda)]
    assert shown[0], "no target fired, so nothing was compared"
    for one, other in zip(*shown, strict=True):
        assert other.text == one.text and other.source_activation == pytest.approx(one.source_activation, abs=1e-4)


def test_the_general_ranking_and_the_labels_match(gpu, text_run):
    options = {"rank": "general", "top": 10, "name": "general"}
    cpu, cuda = (tempsae.aggregate(text_run, device=name, **options).edges for name in ("cpu", "cuda"))
    assert any(edge.lag for edge in cpu) and [edge.key for edge in cuda] == [edge.key for edge in cpu]
    line = TokenLine(Run(text_run).training_codes)
    assert list(find_rules(line, gpu)) == list(find_rules(line, devices.CPU))


def test_lag_profiles_match(gpu, monkeypatch):
    monkeypatch.setattr("tempsae.kernels.lag_profiles._WINDOWS", 300)
    z = sparse.random_array((400, 12), density=0.15, dtype=np.float32, rng=0).toarray()
    pairs = (sparse.csc_array(np.pad(z, ((3, 3), (0, 0)))), *np.random.default_rng(0).integers(12, size=(2, 40)), 3)
    np.testing.assert_allclose(lag_profiles(*pairs, gpu), lag_profiles_plain(*pairs), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "slack"),
    [({"dim": 3, "samples": "300k"}, 1e-3), ({"dim": 4, "solver": "adam", "steps": 20}, 0.03)],
)
def test_synth_plants_the_same_world_and_scores_alike(gpu, tmp_path, options, slack):
    cpu, cuda = on_both(tempsae.synth, tmp_path, **options)
    assert len({(run.path / "truth.safetensors").read_bytes() for run in (cpu, cuda)}) == 1
    assert cuda.mcc == pytest.approx(cpu.mcc, abs=slack)
