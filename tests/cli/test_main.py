"""Flags, streams and exit codes, with stand-ins for the commands' work."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tempsae_cli import flags
from tempsae_cli.main import invoke

from tempsae import InputError, TempsaeError, __version__, results
from tempsae.base import progress
from tempsae.settings.base import options
from tempsae.settings.registry import COMMANDS

TRAINED = results.TrainResult(Path("runs/é 1"), 1000, 5.0, 10, 0, 0.8, 0.0)
TOKEN = "hf_" + "aB3" * 11


@pytest.fixture
def stand_in(monkeypatch):
    """Replace a command's work, and return the list of the settings that it is called with."""

    def install(name, work=lambda: TRAINED):
        called = []

        def function(**values):
            called.append(COMMANDS[name].settings(**values))
            return work()

        monkeypatch.setitem(COMMANDS, name, replace(COMMANDS[name], function=function))
        return called

    return install


def pipe_in(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))


def program(work, **streams):
    """`tempsae train store` in a process of its own, doing `work`."""
    script = f"""
import atexit, ctypes, dataclasses, os, signal, sys, time
from tempsae.base import progress
from tempsae import results
from tempsae.settings.registry import COMMANDS
from tempsae_cli.main import main
def train(**_):
    {work}
    return results.TrainResult("run", 1, 1.0, 1, 0, 0.5, 0.0)
COMMANDS["train"] = dataclasses.replace(COMMANDS["train"], function=train)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-c", script, "train", "store"], text=True, timeout=60, **streams)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_every_flag_and_examples_that_parse(name, capfd):
    assert invoke([name, "--help"]) == 0
    shown = capfd.readouterr().out
    assert all(option.flag in shown for option in options(COMMANDS[name].settings) if not option.positional)
    for example in (f"tempsae {name} {line}" for line in COMMANDS[name].examples):
        request = flags.parse(shlex.split(example)[1:])
        assert example in shown and request.command == name
        COMMANDS[name].settings(**request.values)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tempsae_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage: tempsae" in done.stdout
    assert not re.search(r"\| +(torch|numpy|transformers|yaml|pydantic_core)$", done.stderr, re.MULTILINE)


def test_ctrl_c_during_start_up_shows_no_traceback():
    script = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, given: event == "import" and given[0] == "tempsae" and signal.raise_signal(2))
runpy.run_module("tempsae_cli", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-2, "")


def test_version(capfd):
    assert invoke(["--version"]) == 0
    assert capfd.readouterr().out == f"tempsae {__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("agg", "aggregate"),
        ("train --no-r", "--no-refit"),
        ("run qui", "quickstart"),
        ("train --solver i", "ica"),
    ],
)
def test_completion(typed, offered, monkeypatch, capfd):
    monkeypatch.setenv("_TEMPSAE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"tempsae {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    with pytest.raises(SystemExit):
        invoke([])
    assert capfd.readouterr().out.split() == [offered]


def test_flags_give_the_settings_that_python_would(stand_in, capfd):
    called = stand_in("train")
    assert invoke(shlex.split("train --model m --tokens 500k --no-refit --data a --data b --lr 1e-4")) == 0
    assert called == [COMMANDS["train"].settings(model="m", tokens=500_000, refit=False, data=["a", "b"], lr=1e-4)]
    assert capfd.readouterr().out == "runs/é 1\n"


def test_json_is_one_object(stand_in, capfd):
    stand_in("train")
    assert invoke(["train", "store", "--json"]) == 0
    assert json.loads(capfd.readouterr().out) == vars(TRAINED) | {"path": "runs/é 1"}


@pytest.mark.parametrize("piped", ["my store\n", "\nmy store\r\n", '{"path": "my store", "tokens": 1}\n'])
def test_a_dash_reads_the_previous_stage(piped, stand_in, monkeypatch):
    called = stand_in("train")
    pipe_in(monkeypatch, piped)
    assert invoke(["train", "-"]) == 0
    assert called[0].store == "my store"


def test_report_reads_several_piped_runs(stand_in, monkeypatch):
    called = stand_in("report", lambda: results.Written(Path("report.html")))
    pipe_in(monkeypatch, "b\nc\n")
    assert invoke(["report", "a", "-"]) == 0
    assert called[0].runs == ("a", "b", "c")


@pytest.mark.parametrize(
    ("typed", "piped", "message"),
    [
        ("train -", "", "the previous stage failed"),
        ("train -", '{"path": null}', "neither a path nor"),
        ("train - --topk x", "", "--topk must be a whole number"),
        ("probe - --data -", "run", "only once"),
        ("train store --topkk 3", "", "--topk"),
        ("export run", "", "--out"),
        (f"info a {TOKEN}", "", "hf_***"),
    ],
)
def test_bad_usage(typed, piped, message, monkeypatch, capfd):
    pipe_in(monkeypatch, piped)
    assert invoke(typed.split()) == 2
    out, err = capfd.readouterr()
    assert not out and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (InputError("No [b]such\x1b[2J file."), 2, "Error: No [b]such\\x1b[2J file.\n"),
        (TempsaeError("The disk is full."), 1, "The disk is full. Add --debug"),
        (EOFError("first\nsecond"), 1, "EOFError: first. Add --debug"),
        (BrokenPipeError("from a download"), 1, "from a download"),
        (MemoryError(), 1, "Lower --batch-size"),
        (RuntimeError("CUDA out of memory. Tried to"), 1, "--device cpu"),
    ],
)
def test_failures(error, code, message, stand_in, capfd):
    def fail():
        raise error

    stand_in("train", fail)
    assert invoke(["train", "store"]) == code
    out, err = capfd.readouterr()
    assert not out and message in err and err.count("\n") == 1


@pytest.mark.parametrize("typed", ["--debug train store", "train store --debug"])
def test_debug_shows_a_traceback_and_no_token(typed, stand_in, monkeypatch, capfd):
    monkeypatch.setenv("HF_TOKEN", "unusual-secret")

    def fail():
        progress.warn(f"Using {TOKEN}")
        raise OSError(f"401 for {os.environ['HF_TOKEN']}") from ValueError(TOKEN)

    stand_in("train", fail)
    assert invoke(typed.split()) == 1
    err = capfd.readouterr().err
    assert "Traceback" in err and "401 for hf_***" in err
    assert TOKEN not in err and "unusual-secret" not in err


def test_a_missed_mcc_prints_its_scores_and_fails(stand_in, capfd):
    stand_in("synth", lambda: results.SynthResult(None, 0.9, None, 1.0, 1.0, 0.0, 0.0, 10, 1.0, 0.99, False))
    assert invoke(["synth"]) == 1
    out, err = capfd.readouterr()
    assert not out and "0.9000" in err and "--min-mcc" in err
    assert invoke(["synth", "--json"]) == 1
    assert json.loads(capfd.readouterr().out)["mcc"] == 0.9


def test_later_ranks_print_only_errors(stand_in, monkeypatch, capfd):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    stand_in("train", lambda: progress.warn("careful") or TRAINED)
    assert invoke(["train", "store", "--json"]) == 0
    assert capfd.readouterr() == ("", "")
    assert invoke(["train"]) == 2
    assert "Nothing to train on" in capfd.readouterr().err


def test_nothing_that_a_library_prints_reaches_standard_output():
    done = program("print('a'); os.system('echo b'); ctypes.CDLL(None).puts(b'c'); atexit.register(print, 'd')")
    assert (done.returncode, done.stdout) == (0, "run\n")
    assert set("abcd") <= set(done.stderr.split("\n"))


@pytest.mark.parametrize(
    ("number", "handling"),
    [
        (signal.SIGINT, "finally: print('unwound')"),
        (signal.SIGTERM, "finally: print('unwound')"),
        (signal.SIGTERM, "except BaseException: print('unwound'); raise ImportError"),
        (signal.SIGTERM, "except BaseException: print('unwound')"),
    ],
)
def test_a_signal_unwinds_even_through_a_library_that_hides_it(number, handling):
    done = program(f"try: os.kill(os.getpid(), {int(number)}); time.sleep(30)\n    {handling}")
    assert (done.returncode, done.stdout) == (128 + number, "")
    assert re.fullmatch(rf"unwound\nStopped by {number.name}.* the same command resumes.\n", done.stderr)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_pipe_ends_quietly(stream):
    reader, writer = os.pipe()
    os.close(reader)
    done = program("progress.note('working')", **{stream: writer})
    os.close(writer)
    assert done.returncode == 141
    assert not done.stdout and not re.search("Error|Exception", done.stderr or "")
