"""Kills, full disks, damage and rival writers: nothing is lost, and nothing is misread."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch

import tempsae
from tempsae import InputError, TempsaeError
from tempsae.artifacts import files, folders
from tempsae.fit.joint.trainer import Trainer
from tempsae.runs.folder import read_log
from tempsae.store import from_text, reader
from tempsae.store.shard import Shard
from tests import tiny

TRAINING = {"latents": 32, "topk": 4, "tau": 3, "tokens": "60k", "batch_size": 256, "checkpoint_every": 10}
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def contents(folder):
    """Every tensor file and log, byte for byte."""
    paths = [*folder.rglob("*.safetensors"), *folder.rglob("log.jsonl")]
    assert paths
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, array_store):
    return contents(tempsae.train(array_store, out=tmp_path_factory.mktemp("unbroken"), **TRAINING).path)


def fail_writes(monkeypatch, after):
    """Let this many files reach the disk, and then report it full."""
    real, left = os.fsync, iter(range(after))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(files.os, "fsync", fsync)


def kill_when(arguments, ready, how):
    """Returns the exit status and standard error."""
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores Ctrl-C
    command = [*tiny.COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        while not ready() and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(how)
        errors = process.communicate()[1]
    return process.returncode, errors


@pytest.mark.parametrize("how", SIGNALS)
def test_a_killed_training_resumes_to_the_same_weights(tmp_path, array_store, unbroken, how):
    arguments = ["train", array_store, "--out", tmp_path, *tiny.flags(TRAINING)]
    status, errors = kill_when(arguments, lambda: len(read_log(tmp_path)) > 25, how)
    assert status == (-how if how == signal.SIGKILL else 128 + how) and "Traceback" not in errors
    reached = read_log(tmp_path)[-1]["step"]
    with pytest.raises(InputError, match="unfinished"):
        tempsae.load(tmp_path)
    assert reached - 10 <= tempsae.train(array_store, out=tmp_path, **TRAINING).resumed_from_step <= reached
    assert contents(tmp_path) == unbroken


@pytest.mark.parametrize("writes", [1, 5, 26, 27, 28, 30])
def test_a_full_disk_keeps_what_was_written_and_training_resumes(tmp_path, array_store, unbroken, monkeypatch, writes):
    with (
        monkeypatch.context() as patch,
        pytest.raises(TempsaeError, match=r"disk is full.*last good checkpoint"),
    ):
        fail_writes(patch, writes)
        tempsae.train(array_store, out=tmp_path, **TRAINING)
    assert not list(tmp_path.rglob("*partial"))
    assert tempsae.train(array_store, out=tmp_path, **TRAINING).resumed_from_step == min(235, max(0, 10 * (writes - 2)))
    assert contents(tmp_path) == unbroken


@pytest.mark.parametrize("writes", [1, 3, 4, 7])
def test_an_interrupted_store_is_not_taken_for_whole_and_resumes(tmp_path, tiny_model, text_file, monkeypatch, writes):
    monkeypatch.setattr(from_text, "SHARD_TOKENS", 500)
    common = {"model": tiny_model, "data": text_file, "context": 32, "tokens": 3000}
    with monkeypatch.context() as patch, pytest.raises(TempsaeError, match="disk is full"):
        fail_writes(patch, writes)
        tempsae.extract(**common, out=tmp_path / "broken")
    with pytest.raises(InputError, match="unfinished"):
        tempsae.train(tmp_path / "broken")
    assert not tempsae.info(tmp_path / "broken").finished
    resumed, whole = (tempsae.extract(**common, out=tmp_path / name) for name in ("broken", "whole"))
    assert contents(resumed.path) == contents(whole.path) and resumed.documents == whole.documents


@pytest.mark.slow
@pytest.mark.parametrize("command", ["extract", "train", "run"])
def test_twenty_kills_at_random_points(tmp_path, tiny_model, array_store, command):
    (text := tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in tiny.documents(1200)))
    source = {"model": str(tiny_model), "data": str(text), "context": 32}
    recipe = {"extract": source, "train": TRAINING, "aggregate": None, "probe": None, "report": None}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    arguments = {
        "extract": ["extract", *tiny.flags(source)],
        "train": ["train", array_store, *tiny.flags(TRAINING)],
        "run": ["run", tmp_path / "recipe.yaml"],
    }[command]
    from tempsae_cli.main import invoke

    def finish(out):
        assert invoke([*map(str, arguments), "--out", str(out)]) == 0
        return contents(out)

    finish(tmp_path / "warm")
    started = time.monotonic()
    expected = finish(tmp_path / "whole")
    seconds, chance, killed = time.monotonic() - started, random.Random(0), 0
    for number in range(200):
        out, deadline = tmp_path / str(number), []

        def ready(out=out, deadline=deadline):
            if not deadline and any(out.rglob("*.json")):
                deadline.append(time.monotonic() + chance.uniform(0, seconds))
            return deadline and time.monotonic() > deadline[0]

        status, errors = kill_when([*arguments, "--out", out], ready, SIGNALS[killed % 3])
        assert "Traceback" not in errors and finish(out) == expected
        if (killed := killed + (status != 0)) == 20:
            return
    pytest.fail("The command kept finishing before it could be killed.")


def test_a_non_finite_loss_never_reaches_a_checkpoint(tmp_path, array_store, monkeypatch):
    take_step = Trainer.take_step

    def diverge(self, batch):
        if self.step == 29:
            self.model.W_dec.data[0] = torch.nan
        return take_step(self, batch)

    monkeypatch.setattr(Trainer, "take_step", diverge)
    with pytest.raises(TempsaeError, match=r"not finite at step 30.*step 20 is kept"):
        tempsae.train(array_store, out=tmp_path, **TRAINING)
    saved = files.read_arrays(tmp_path / "checkpoint.safetensors")
    assert saved["step"] == 20 and all(np.isfinite(array).all() for array in saved.values())
    flip(tmp_path / "checkpoint.safetensors")
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        tempsae.train(array_store, out=tmp_path, **TRAINING)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 999), os.unlink])
def test_damage_is_detected_and_named(tmp_path, text_store, text_run, damage):
    store = shutil.copytree(text_store, tmp_path / "store")
    damage(store / "shard-00000-00000.safetensors")
    with pytest.raises(InputError, match=r"shard-00000-00000\.safetensors is damaged"):
        tempsae.train(store, out=tmp_path / "new")
    damage(text_run / "codes/held-out-00000.safetensors")
    for read in (tempsae.aggregate, lambda run: tempsae.info(run, verify=True)):
        with pytest.raises(InputError, match=r"held-out-00000\.safetensors is damaged"):
            read(text_run)


def test_a_store_replaced_under_its_reader_is_noticed(tmp_path, tiny_model, text_file):
    common = {"model": tiny_model, "data": text_file, "tokens": 300, "out": tmp_path}
    store = tempsae.open_store(tempsae.extract(**common).path)
    assert len(store)
    tempsae.extract(**common, layer=0, overwrite=True)
    with pytest.raises(TempsaeError, match="changed while it was being read"):
        list(store)


def test_a_second_writer_is_turned_away(tmp_path, array_store, text_run, tiny_model, text_file):
    before = contents(text_run)
    with folders.locked(text_run), pytest.raises(TempsaeError, match="Another process is writing"):
        tempsae.train(array_store, out=text_run, overwrite=True, **TRAINING)
    assert contents(text_run) == before
    common = {"model": tiny_model, "data": text_file, "tokens": 300, "out": tmp_path / "store"}
    tempsae.extract(**common, shard="1/2")
    with folders.locked(tmp_path / "store", "part-1"):
        for rival in ({"shard": "1/2"}, {"overwrite": True}):
            with pytest.raises(TempsaeError, match="Another process is writing"):
                tempsae.extract(**common, **rival)
        assert tempsae.extract(**common, shard="0/2").finished


def test_overwrite_deletes_only_what_tempsae_wrote(tmp_path, array_store, text_run):
    for command in (tempsae.probe, tempsae.evaluate, tempsae.report):
        command(text_run)
    written = [path.relative_to(text_run).as_posix() for path in text_run.rglob("[!.]*.*")]
    assert [name for name in written if not folders.RUN.owns(name)] == ["run.json"]
    mine = [text_run / name for name in ("notes.txt", "codes/mine.safetensors", "my-edges.json")]
    for path in mine:
        path.write_text("mine")
    tempsae.train(array_store, out=text_run, overwrite=True, **TRAINING)
    assert all(path.read_text() == "mine" for path in mine) and not (text_run / "evidence/passages.json").exists()
    for name in ("run.json", "log.jsonl"):
        (folder := tmp_path / name).mkdir()
        (folder / name).write_text("{}")
        with pytest.raises(InputError, match="another --out"):
            tempsae.train(array_store, out=folder, overwrite=True, **TRAINING)
        assert (folder / name).read_text() == "{}"


def test_a_failed_stage_fails_the_next_one_clearly(tmp_path):
    first = tiny.command("extract", "--from-array", tmp_path / "missing.npy")
    second = tiny.command("train", "-", input=first.stdout)
    assert (first.returncode, first.stdout, second.returncode) == (2, "", 2)
    assert "failed" in second.stderr and "Traceback" not in first.stderr + second.stderr


@pytest.mark.parametrize("damaged", [False, True])
def test_a_large_store_is_checked_while_it_trains(tmp_path, array_store, unbroken, monkeypatch, damaged):
    store, reached = shutil.copytree(array_store, tmp_path / "store"), threading.Event()
    check, take_step = Shard.check, Trainer.take_step

    def step(self, batch):
        if self.step == 45:
            assert not (tmp_path / "run/checkpoint.safetensors").exists()
            reached.set()
        return take_step(self, batch)

    monkeypatch.setattr(reader, "_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(Shard, "check", lambda self: check(self) if reached.wait(60) else pytest.fail("No step ran."))
    monkeypatch.setattr(Trainer, "take_step", step)
    if not damaged:
        assert contents(tempsae.train(store, out=tmp_path / "run", **TRAINING).path) == unbroken
        return
    flip(store / "shard-00000-00000.safetensors")
    with pytest.raises(InputError, match=r"shard-00000-00000\.safetensors is damaged"):
        tempsae.train(store, out=tmp_path / "run", **TRAINING)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.parametrize("damage", [flip, lambda path: path.write_bytes(path.read_bytes()[:99])], ids=["flip", "cut"])
def test_damaged_codes_of_an_unfinished_run_are_made_again(tmp_path, array_store, unbroken, monkeypatch, damage):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tempsae.fit.training.finish_run", lambda *_, **__: 1 / 0)
        tempsae.train(array_store, out=tmp_path, **TRAINING)
    damage(tmp_path / "codes/training-00000.safetensors")
    assert contents(tempsae.train(array_store, out=tmp_path, **TRAINING).path) == unbroken


def test_a_damaged_control_is_made_again(text_run):
    tempsae.aggregate(text_run, rank="standardised", top=2)
    tempsae.evaluate(text_run, splice_tokens=0)
    whole = (path := next(text_run.glob("work/refit-shuffled-*"))).read_bytes()
    flip(path)
    tempsae.evaluate(text_run, splice_tokens=0)
    assert path.read_bytes() == whole
