"""What format 1 stored and offered still holds. Its fixtures were made by the released code."""

import inspect
import json
import shutil
from dataclasses import MISSING, field, make_dataclass, replace
from pathlib import Path
from typing import Annotated, get_args

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tempsae_cli import flags

import tempsae
from tempsae.lm import site
from tempsae.pipeline.recipe import read_recipe
from tempsae.pipeline.sweep import plan
from tempsae.settings.base import About, options
from tempsae.settings.recipe import RunSettings
from tempsae.settings.registry import COMMANDS
from tempsae.store import from_text

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
INTERFACE = json.loads((FORMAT_1 / "interface.json").read_text())
CHANGED = {("aggregate", "rank"), ("ProbeResult", "further")}  # each has its step in CHANGELOG.md
TEXT = {"model": "example/tiny", "data": "text.jsonl", "context": 32}


def with_another(record):
    added = ("novelty", Annotated[int, About("An option of a later version.")], field(default=7, kw_only=True))
    return make_dataclass(record.__name__, [added], bases=(record,), frozen=record.__dataclass_params__.frozen)


@pytest.fixture(params=["as it is", "with an option added"])
def old(request, tmp_path, monkeypatch):
    """Works in a copy of the fixtures, whose Hub cache holds `example/tiny`."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "old"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if request.param != "as it is":
        monkeypatch.setattr(site, "Site", with_another(site.Site))
        for name, command in COMMANDS.items():
            monkeypatch.setitem(COMMANDS, name, replace(command, settings=with_another(command.settings)))


def call(name, **values):
    return COMMANDS[name].body(COMMANDS[name].settings(**values))


def test_the_same_commands_choose_the_same_folders(old):
    names = json.loads(Path("default-folders.json").read_text())
    np.save("x.npy", np.arange(120, dtype=np.float32).reshape(4, 10, 3))
    for name, values, folder in names["commands"]:
        assert call(name, **values).path == Path(folder)
    for recipe, folder in names["recipes"].items():
        assert plan(read_recipe(recipe), RunSettings(recipe)).out == Path(folder)


def test_unfinished_work_resumes(old, monkeypatch):
    training = {"latents": 16, "topk": 2, "tau": 3, "tokens": 10000, "batch_size": 256}
    assert call("train", store="store", out="unfinished-run", **training).resumed_from_step == 20
    found = tempsae.load("unfinished-run").dictionary.weights
    torch.testing.assert_close(found, load_file("resumed-dictionary.safetensors"), atol=1e-3, rtol=0)
    monkeypatch.setattr(from_text, "SHARD_TOKENS", 500)
    first = Path("unfinished-store/shard-00000-00000.safetensors").stat().st_ino
    resumed, whole = (tempsae.open_store(call("extract", **TEXT, out=out).path) for out in ("unfinished-store", "new"))
    assert resumed.identity == whole.identity
    assert Path("unfinished-store/shard-00000-00000.safetensors").stat().st_ino == first


def test_an_added_option_counts_once_it_is_set():
    settings = with_another(COMMANDS["train"].settings)
    assert settings("store", novelty=8).essential() == settings("store").essential() | {"novelty": 8}


@pytest.mark.parametrize(("name", "released"), INTERFACE["commands"].items(), ids=INTERFACE["commands"])
def test_every_released_flag_and_parameter_stands(name, released):
    signature = inspect.signature(getattr(tempsae, released["function"]))
    assert issubclass(signature.return_annotation, getattr(tempsae.results, released["result"]))
    found = {option.name: option for option in options(COMMANDS[name].settings)}
    line = [name]
    for key, was in released["options"].items():
        now, default = found[key], signature.parameters[key].default
        assert now.flag == was["flag"] and set(was.get("choices", ())) <= set(get_args(now.kind))
        assert ("default" in was) == (now.default is not MISSING)
        assert "default" not in was or (name, key) in CHANGED or json.dumps(default) == json.dumps(was["default"])
        line += ["1"] if now.positional else [now.flag] if now.kind is bool else [now.flag, "1"]
    assert set(released["options"]) <= set(flags.parse([*line, "--json", "--debug"]).values)


def test_every_released_name_and_json_key_stands():
    assert set(INTERFACE["names"]) <= set(tempsae.__all__)
    for name, keys in INTERFACE["results"].items():
        kept = {key for key in keys.split() if (name, key) not in CHANGED}
        assert kept <= inspect.signature(getattr(tempsae.results, name)).parameters.keys()


def test_reading_a_run_writes_nothing_to_it(text_run, tmp_path):
    def state():
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in text_run.rglob("*")}

    before = state()
    tempsae.info(text_run)
    tempsae.report(text_run, out=tmp_path / "report.html")
    assert tempsae.export(text_run, out=tmp_path, format="csv").path.read_text().count("\ndelayed") > 20
    assert state() == before
