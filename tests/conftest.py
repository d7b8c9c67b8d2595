"""Tiny models, text and runs, all made on the spot so that the suite needs no network."""

import atexit
import gc
import json
import os
import shutil

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each subprocess would compile the package again
if "PYTEST_XDIST_WORKER" in os.environ:  # one thread for each worker, here and in its subprocesses
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
import torch

import tempsae
from tempsae.base import devices
from tests import planted_circuit, tiny

atexit.register(gc.freeze)  # as the command line does, for a quick exit


@pytest.fixture(scope="session", autouse=True)
def cpu_unless_named():
    """Only a CPU repeats a run to the bit, so a GPU is used just where a test names it, and never by a subprocess."""
    choose = devices.choose
    if torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.device_count()  # from here on, this process remembers its GPUs
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_initialized():
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(devices, "choose", lambda name: choose(name or "cpu"))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_wait_for_the_disk():
    """No test cuts the power."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def quick_collections():
    """Each command ends by collecting garbage. This spares that a walk over all that the libraries hold."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    """An empty Hub cache, with the Hub out of reach."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random three-block GPT-NeoX."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), "gpt_neox")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.documents(200)))
    return path


@pytest.fixture(scope="session")
def text_store(tmp_path_factory, tiny_model, text_file):
    out = tmp_path_factory.mktemp("store")
    return tempsae.extract(model=tiny_model, layer=1, data=text_file, context=32, out=out).path


@pytest.fixture(scope="session")
def trained_text_run(tmp_path_factory, text_store):
    """Shared, so read only."""
    return tempsae.train(text_store, out=tmp_path_factory.mktemp("run"), **tiny.TRAINING).path


@pytest.fixture
def text_run(trained_text_run, tmp_path):
    """A copy of a run on the tiny model, with no derived results yet."""
    return shutil.copytree(trained_text_run, tmp_path / "run")


@pytest.fixture(scope="session")
def array_store(tmp_path_factory):
    """300 sequences of a small sparse world."""
    from tempsae.synthetic.sparse import SparseWorld

    generator = np.random.default_rng(0)
    world = SparseWorld.draw(16, generator)
    return tiny.store_of(world.codes(300, generator) @ world.directions, tmp_path_factory.mktemp("array"))


@pytest.fixture(scope="session")
def planted_runs(tmp_path_factory):
    """Read only: a run at each of the three blocks of a model with one planted mechanism."""
    return planted_circuit.runs(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="session")
def tested_circuit(planted_runs, tmp_path_factory):
    """Read only: their circuit, with every edge selected, labelled and tested."""
    path = tempsae.circuit(planted_runs, all=True, context_tokens=512, out=tmp_path_factory.mktemp("circuit")).path
    tempsae.aggregate(path, min_lag=0)
    tempsae.probe(path, threshold=0.5)
    tempsae.intervene(path)
    return path


@pytest.fixture(scope="session")
def saturated_run(tmp_path_factory):
    """Read only: a run on a model whose one head is saturated."""
    return planted_circuit.saturated_run(tmp_path_factory.mktemp("saturated"))
