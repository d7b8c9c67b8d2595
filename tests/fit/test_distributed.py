"""Two gloo processes under torchrun, on this machine."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

import tempsae
from tempsae.runs.folder import Run, read_log
from tests import tiny

pytestmark = pytest.mark.cluster

TRAINING = {"latents": 32, "topk": 4, "tau": 3, "tokens": "15k", "batch_size": 512, "device": "cpu"}


def torchrun(*arguments, program=("-m", "tempsae_cli")):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", *map(str, (*program, *arguments))]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names from /proc")
def test_no_gloo_worker_is_left_to_abort_the_exit(tmp_path):
    (script := tmp_path / "script.py").write_text("""if True:
        import atexit, os, pathlib, torch
        from tempsae.base.ranks import Ranks

        def say_if_any_work():
            names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
            os.write(1, b"some " if any("gloo_runloop" in name for name in names) else b"none ")

        atexit.register(say_if_any_work)
        ranks = Ranks.join(torch.device("cpu"))
        ranks.wait()
        say_if_any_work()
    """)
    assert sorted(finish(torchrun(program=[script])).split()) == ["none", "none", "some", "some"]


def test_seven_documents_over_two_ranks_are_each_stored_once(tmp_path, tiny_model):
    documents = tiny.documents(7)
    (text := tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in documents))
    job = torchrun(
        "extract",
        "--model",
        tiny_model,
        "--data",
        text,
        "--context",
        256,
        "--out",
        tmp_path / "store",
        "--device",
        "cpu",
    )
    assert finish(job) == f"{tmp_path / 'store'}\n"
    assert [tiny.tokenizer().decode(one.tokens) for one in tempsae.open_store(tmp_path / "store")] == documents


def test_two_ranks_match_one_process(tmp_path, array_store):
    finish(torchrun("train", array_store, "--out", tmp_path / "two", *tiny.flags(TRAINING)))
    one, two = (
        tempsae.load(tempsae.train(array_store, out=tmp_path / "one", **TRAINING).path),
        tempsae.load(tmp_path / "two"),
    )
    torch.testing.assert_close(one.dictionary.weights, two.dictionary.weights, atol=1e-4, rtol=0)
    assert one.B(1).any()
    torch.testing.assert_close((one.M, one.B(1), one.B(3)), (two.M, two.B(1), two.B(3)), atol=1e-3, rtol=0)
    losses = [[entry["loss"] for entry in read_log(tmp_path / name)] for name in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_the_job_fails_when_a_rank_dies_and_then_resumes(tmp_path, array_store):
    settings = TRAINING | {"tokens": "60k", "checkpoint_every": 5}
    arguments = ("train", array_store, "--out", tmp_path, "--json", *tiny.flags(settings))
    job = torchrun(*arguments)
    while not (tmp_path / "checkpoint.safetensors").exists() and job.poll() is None:
        time.sleep(0.005)
    psutil.Process(job.pid).children()[-1].kill()
    job.communicate(timeout=240)
    assert job.returncode != 0
    result = json.loads(finish(torchrun(*arguments)))
    assert 0 < result["resumed_from_step"] < result["steps"]


def test_a_rank_that_fails_runs_no_exit_handler_that_could_wait_for_the_others():
    script = "import atexit, sys; from tempsae_cli.main import main; atexit.register(sys.exit, 'handled'); exit(main())"
    job = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    for variables in ({}, job):
        command = [sys.executable, "-c", script, "train", "--tau", "many"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 2 and "--tau" in done.stderr
        assert ("handled" in done.stderr) == (not variables)


def test_two_ranks_find_the_circuit_that_one_does(planted_runs, tested_circuit, tmp_path):
    finish(torchrun("circuit", *planted_runs, "--all", "--context-tokens", 512, "--out", tmp_path / "two"))
    one, two = (Run(path).circuit.tables.edges.tolist() for path in (tested_circuit, tmp_path / "two"))
    np.testing.assert_allclose(two, one, rtol=1e-4)
