"""`extract` beside a plain hook, and `probe` beside `extract`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import tempsae
from benchmarks.measuring import Row, apart, rate
from tempsae.activations.store import Store


def measure(store: Path, data: list[str], tokens: int, scratch: Path, device: torch.device) -> Iterator[Row]:
    site = Store(store).site
    assert site is not None
    common = {"data": data, "device": str(device)}
    options = common | {"model": site.model, "layer": site.layer, "tokens": tokens, "out": scratch / "timed"}
    extracted, peak = apart(call, "extract", options)
    hooked = apart(_plain_hook, site.model, site.layer, device).value
    yield Row("extract", extracted.tokens_per_second, "a plain hook, full batches", hooked, 0.9, peak)
    run = tempsae.train(store, tokens=100_000, refit_tokens=30_000, tau=5, out=scratch / "run", device=str(device)).path
    options = common | {"run": run, "data": data or [str(Path(torch.nn.__file__).parent / "modules/*.py")]}
    probed, peak = apart(call, "probe", options | {"prompts": len(Store(extracted.path))})
    yield Row("probe on fresh text", probed.tokens_per_second, "extract", extracted.tokens_per_second, 0.85, peak)


def call(command: str, options: dict[str, Any]) -> Any:
    return getattr(tempsae, command)(**options)


def _plain_hook(name: str, layer: int, device: torch.device) -> float:
    """At the better of two batch sizes."""
    from transformers import AutoModel

    network = AutoModel.from_pretrained(name, dtype=torch.float32).to(device).eval()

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
