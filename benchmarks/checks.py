"""Each stage on a small input, on the device and on the CPU.

Every check starts from what the CPU made, so a fault in one stage does not spread to the next. The tolerances leave
room for the GPU's bfloat16 in stage 1, and for its order of addition elsewhere.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import tempsae
from benchmarks import planted
from benchmarks.findings import Difference
from benchmarks.jobs import Setting
from tempsae.runs.folder import Run

_TOKENS, _NEW_TOKENS, _WORDS = 16_384, 1024, 48
_SHAPE: dict[str, Any] = {"latents": 64, "topk": 2, "tau": 6, "batch_size": 256}
_STAGE_1: dict[str, Any] = _SHAPE | {"tokens": 40_000}
_RANKING: dict[str, Any] = {"rank": "general", "top": 8, "min_count": 20}
_relative = Difference.relative


def reference(setting: Setting) -> str:
    """The CPU's stores and run."""
    folder = setting.folder
    for seed, (name, tokens) in enumerate((("small", _TOKENS), ("new", _NEW_TOKENS))):
        planted.save_text(folder / f"{name}.jsonl", tokens, _WORDS, seed)
        planted.store(setting, name, tokens, "cpu", name)
    run = tempsae.train(folder / "small", **_STAGE_1, device="cpu", out=folder / "reference").path
    return tempsae.aggregate(run, **_RANKING, device="cpu").summary() + f" from {_TOKENS:,} tokens, on the CPU"


def extract(setting: Setting) -> list[Difference]:
    folder = setting.folder
    exact, fast = (
        planted.store(setting, "new", _NEW_TOKENS, setting.device, name, exact=name == "exact")
        for name in ("exact", "fast")
    )
    in_float32, by_default, cpu = (
        [(one.activations * one.mask[:, None]).numpy() for one in tempsae.open_store(path)]
        for path in (exact, fast, folder / "new")
    )
    site = tempsae.open_store(fast).site
    return [
        _relative("activations with --exact", in_float32, cpu, 0.002),
        _relative(f"by default, in {(site and site.precision) or 'float32'}", by_default, cpu, 0.01),
    ]


def stage_1(setting: Setting) -> list[Difference]:
    folder = setting.folder
    device, cpu = (
        tempsae.train(folder / "small", **_STAGE_1, device=name, out=folder / out).explained_variance
        for name, out in ((setting.device, "trained"), ("cpu", "reference"))  # the latter is already finished
    )
    return [_relative("explained variance", device, cpu, 0.03)]


def refit(setting: Setting) -> list[Difference]:
    """By what the relations predict, since the lasso may share a weight among copies of a feature in any way."""
    device, cpu = (tempsae.load(run) for run in _refitted(setting))
    z = cpu.encode(next(iter(tempsae.open_store(setting.folder / "new"))).activations).numpy()
    by_b = [[z @ model.B(lag).numpy().T for lag in range(1, model.tau + 1)] for model in (device, cpu)]
    by_m = [z @ model.M.numpy().T for model in (device, cpu)]
    return [_relative("B z", by_b[0], by_b[1], 0.02), _relative("M z", by_m[0], by_m[1], 0.02)]


def aggregate(setting: Setting) -> list[Difference]:
    for run, name in zip(_refitted(setting), (setting.device, "cpu"), strict=True):
        tempsae.aggregate(run, **_RANKING, device=name)
    device, cpu = (_word_pairs(tempsae.probe(run, threshold=0, device="cpu")) for run in _refitted(setting))
    return [Difference("share of top edges lost", _share([pair not in device for pair in cpu]), 0.25)]


def probe(setting: Setting) -> list[Difference]:
    device, cpu = _on_both(tempsae.probe, setting, store=setting.folder / "new", threshold=0)
    largest = [[feature.max_activation for feature in one.features] for one in (device, cpu)]
    unplanted = [pair not in planted.pairs(_WORDS) for pair in _word_pairs(device)]
    return [
        _relative("largest activations", largest[0], largest[1], 0.005),
        Difference("share of the first 3 edges not planted", _share(unplanted[:3]), 0),
        Difference("share of top edges not planted", _share(unplanted), 3 / 8),  # a CPU gives 2 / 8, and chance 0.995
    ]


def evaluate(setting: Setting) -> list[Difference]:
    device, cpu = _on_both(tempsae.evaluate, setting, splice_tokens=0)
    scores = [(one.r2, one.r2_own_past, one.r2_baselines_and_relations) for one in (device, cpu)]
    return [_relative("held-out R^2", scores[0], scores[1], 0.02)]


def splice(setting: Setting) -> list[Difference]:
    device, cpu = _on_both(tempsae.evaluate, setting, splice_tokens=512)
    return [_relative("cross-entropy recovered", device.ce_recovered, cpu.ce_recovered, 0.02)]


def intervene(setting: Setting) -> list[Difference]:
    """Patching, since the other modes sample text, where rounding may change a token and all that follows it."""
    both = _on_both(tempsae.intervene, setting, mode="patch", top=2, samples=8)
    effects = [[edge.effect for edge in one.edges if edge.lag] for one in both]
    return [_relative("effects of patching", effects[0], effects[1], 0.02)]


def circuit(setting: Setting) -> list[Difference]:
    """From the first block to two of the reference run's features."""
    folder, late = setting.folder, Run(setting.folder / "reference")
    options: dict[str, Any] = {"context": planted.CONTEXT, "layer": 0, "device": "cpu", "out": folder / "first"}
    store = tempsae.extract(model=folder / "model", data=folder / "small.jsonl", **options).path
    runs = [tempsae.train(store, **_STAGE_1, refit=False, device="cpu", out=folder / "early").path, late.path]
    targets = [f"{late.require_site('circuit').layer}/{one}" for one in np.argsort(-late.count)[:2]]
    found = []
    for side, name in enumerate((setting.device, "cpu")):
        path = tempsae.circuit(runs, target=targets, firings=16, device=name, out=folder / f"circuit-{side}").path
        tempsae.aggregate(path, min_lag=0, rank="standardised", top=2, min_count=0)
        found.append([edge for edge in tempsae.intervene(path, samples=8, device=name).edges if not edge.lag])
    weights, effects = ([[getattr(edge, name) for edge in edges] for edges in found] for name in ("weight", "effect"))
    return [_relative("weights", weights[0], weights[1], 0.02), _relative("effects", effects[0], effects[1], 0.02)]


def synth(setting: Setting) -> list[Difference]:
    """The square solver, on the paper's fixed system, where it should find every edge."""
    device, cpu = (tempsae.synth(dim=3, samples=1_000_000, device=name) for name in (setting.device, "cpu"))
    return [_relative("MCC", device.mcc, cpu.mcc, 0.005), Difference("1 - F1 of M", 1 - device.m_f1, 0)]


def report(setting: Setting) -> str:
    return f"{tempsae.report(setting.folder / 'reference').path.stat().st_size:,} bytes, written on the host"


@cache
def _refitted(setting: Setting) -> list[Path]:
    """Stage 1 takes one step that changes nothing, so that both refits get the same dictionary."""
    options: dict[str, Any] = _SHAPE | {"tokens": 256, "lr": 1e-12, "overwrite": True}
    return [
        tempsae.train(setting.folder / "small", **options, device=name, out=setting.folder / f"refit-{side}").path
        for side, name in enumerate((setting.device, "cpu"))
    ]


def _on_both(analysis: Callable[..., Any], setting: Setting, **options: Any) -> list[Any]:
    return [analysis(setting.folder / "reference", device=name, **options) for name in (setting.device, "cpu")]


def _word_pairs(probed: Any) -> list[tuple[str, str]]:
    """The delayed edges, with each feature named by its top word."""
    word = {feature.id: feature.top_tokens[0][0].strip() for feature in probed.features if feature.top_tokens}
    return [(word.get(edge.source, ""), word.get(edge.target, "")) for edge in probed.edges if edge.lag]


def _share(flags: list[bool]) -> float:
    return float(np.mean(flags)) if flags else np.nan
