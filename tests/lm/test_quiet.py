from importlib import import_module

from transformers import AutoModel
from transformers.utils import logging

from tempsae.lm import hub


def test_loading_draws_no_bar_and_leaves_the_callers_own_on(tiny_model, monkeypatch, capsys):
    bars = import_module("huggingface_hub.utils.tqdm")
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    monkeypatch.setattr(bars, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(bars, "progress_bar_states", {})
    monkeypatch.setattr(logging, "_tqdm_active", True)
    hub.load(AutoModel, str(tiny_model), None, False)
    assert "Loading weights" not in capsys.readouterr().err and not bars.are_progress_bars_disabled()
    AutoModel.from_pretrained(tiny_model)
    assert "Loading weights" in capsys.readouterr().err
