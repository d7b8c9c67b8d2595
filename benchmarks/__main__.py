"""Time each stage beside its peer and its floor, and print the ratios. Run nothing else meanwhile."""

import argparse
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.table import Table

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import torch

import tempsae
from benchmarks import feeding, lags, reading, scaling, training
from benchmarks.measuring import verdict
from tempsae import devices

PARTS = ("training", "reading", "feeding", "lags", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just these parts")
    parser.add_argument("--device", help="cpu or cuda; by default CUDA where there is one")
    parser.add_argument("--data", action="append", default=[], help="text, as for extract; by default the built-in")
    parser.add_argument("--store", type=Path, help="a store of pythia-160m-deduped block 8, to save extracting one")
    parser.add_argument(
        "--scale", type=float, help="multiplies every length; by default 1, or 20 for the stages on a GPU"
    )
    options = parser.parse_args()
    device, parts, console = devices.choose(options.device), options.only or PARTS, Console()
    if "training" in parts and not find_spec("sparsify"):
        parser.error("sparsify is missing. Install the peers with: pip install -e '.[benchmark]'")
    scale = options.scale or (1 if device.type == "cpu" else 20)
    with tempfile.TemporaryDirectory() as name:
        scratch, store = Path(name), options.store
        if store is None and {"training", "reading", "feeding"} & set(parts):
            source = {"model": "pythia-160m-deduped", "data": options.data, "device": str(device)}
            store = tempsae.extract(**source, tokens=int(100_000 * scale), out=scratch / "store").path
        measures = {
            "training": lambda: training.measure(store, int(2_000_000 * scale), device),
            "reading": lambda: reading.measure(store, options.data, int(16_000 * scale), scratch, device),
            "feeding": lambda: feeding.measure(store, options.data, int(50e6 * min(scale, 1)), scratch, device),
            "lags": lambda: lags.measure(device),
            "scaling": lambda: scaling.measure(options.data, int(70_000 * (options.scale or 1)), scratch, device),
        }
        table = Table("Stage", "tokens/s", "Against", "tokens/s", "Ratio", "Aim", "Peak GB", "Remarks", box=None)
        for part in parts:
            console.print(f"Measuring {part} on {device}, with {torch.get_num_threads()} threads.")
            for row in measures[part]():
                ratio = row.rate / row.their_rate
                aim = "" if row.aim is None else verdict(row.aim, ratio >= row.aim)
                peak = f"{row.peak_bytes / 1e9:.2f}" if row.peak_bytes else ""
                table.add_row(
                    row.what,
                    f"{row.rate:,.0f}",
                    row.against,
                    f"{row.their_rate:,.0f}",
                    f"{ratio:.2f}",
                    aim,
                    peak,
                    row.remark,
                )
    console.print(table)


if __name__ == "__main__":
    main()
