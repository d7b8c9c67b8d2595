"""`extract` beside a plain hook, and `probe` beside `extract`."""

import statistics
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import tempsae
from benchmarks.findings import Row
from benchmarks.measuring import apart, rate
from tempsae.base import devices
from tempsae.lm import fast_layers
from tempsae.store.reader import Store

ROUNDS = 3  # of each in turn, since a shared machine's speed drifts


def measure(store: Path, data: list[str], tokens: int, scratch: Path, device: torch.device) -> Iterator[Row]:
    site = Store(store).site
    assert site is not None
    run = tempsae.train(store, tokens=100_000, refit_tokens=30_000, tau=5, out=scratch / "run", device=str(device)).path
    extracting = {"model": site.model, "layer": site.layer, "data": data, "tokens": tokens, "out": scratch / "timed"}
    probing = {"run": run, "data": data or [str(Path(torch.nn.__file__).parent / "modules/*.py")]}
    rates = []
    for _ in range(ROUNDS):
        hooked = apart(_plain_hook, site.model, site.layer, device).value
        extracted, extract_peak = apart(call, "extract", extracting | {"device": str(device), "overwrite": True})
        probed, probe_peak = apart(
            call, "probe", probing | {"device": str(device), "prompts": len(Store(extracted.path))}
        )
        rates.append((hooked, extracted.tokens_per_second, probed.tokens_per_second))
    hook_rate, extract_rate, probe_rate = map(statistics.fmean, zip(*rates, strict=True))
    yield Row("extract", extract_rate, "a plain hook, full batches", hook_rate, 0.9, extract_peak)
    yield Row("probe, running the model", probe_rate, "extract", extract_rate, 0.85, probe_peak)


def call(command: str, options: dict[str, Any]) -> Any:
    return getattr(tempsae, command)(**options)


def _plain_hook(name: str, layer: int, device: torch.device) -> float:
    """At the better of two batch sizes, and with the same dense product as `extract`."""
    from transformers import AutoModel

    network = AutoModel.from_pretrained(name, dtype=torch.float32).to(devices.choose(str(device))).eval()
    fast_layers.use_in(network)

    def stop(*_: Any) -> None:
        raise StopIteration

    next(module for module in network.modules() if isinstance(module, torch.nn.ModuleList))[
        layer
    ].register_forward_hook(stop)

    def timed(rows: int) -> float:
        ids = torch.randint(1000, (rows, 128), device=device)

        def forward() -> None:
            with torch.no_grad(), suppress(StopIteration):
                network(ids, use_cache=False)

        return rate(forward, ids.numel(), seconds=6)

    return max(map(timed, (8, 16) if device.type == "cpu" else (64, 256)))
