"""The recipe `circuit`, and the weights of a block's default targets beside one pass for each firing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import tempsae
from benchmarks.findings import Row
from benchmarks.measuring import Meter, clock
from tempsae.circuits.contributions import contributions_plain
from tempsae.circuits.firings import Firings, draw, strengths
from tempsae.circuits.weighing import pieces, weigh
from tempsae.graph.circuit_tables import CircuitTables
from tempsae.lm.language_model import LanguageModel
from tempsae.runs.folder import Run
from tempsae.settings.common import SEED

_TWIN_TARGETS = 8


def measure(runs: Sequence[Path], folder: Path, device: torch.device) -> Iterator[Row]:
    """With no `runs`, those at the recipe's first and last blocks."""
    if not runs:
        with Meter(str(device)) as meter:
            (point,) = tempsae.run("circuit", device=str(device), out=folder / "circuit").points
        yield meter.row("tempsae run circuit", point.steps["extract"].tokens)
        runs = [folder / "circuit" / f"run-layer-{layer}" for layer in (1, 3)]

    early, late = map(Run, runs)
    source, target = early.block(None, device), late.block(None, device)
    model, codes = LanguageModel(target.site, device).loaded(), late.training_codes
    drawn = draw(codes, strengths(codes, codes.n), np.arange(codes.n), 32, SEED)
    with Meter(str(device)) as meter:
        made = Run(tempsae.circuit(runs, device=str(device), out=folder / "two-blocks").path)
    yield meter.row("tempsae circuit, at two blocks", int(made.circuit.tables.targets["firings"].sum()))
    targets = made.circuit.tables.targets["target"]
    drawn, few = drawn.only(targets), drawn.only(np.random.default_rng(0).choice(targets, _TWIN_TARGETS))

    with Meter(str(device)) as meter:
        fast = CircuitTables.joined([weigh(model, [source], target, piece) for piece in pieces(drawn, [source])]).edges
    started = clock()
    plain = weigh(model, [source], target, few, method=contributions_plain).edges
    plain_rate = _tokens(few) / (clock() - started)
    own = fast[np.isin(fast["target"], few.table["feature"])]
    ours, theirs = (np.bincount(one["target"], one["share"], codes.n) for one in (own, plain))
    np.testing.assert_allclose(ours, theirs, atol=0.02)  # an edge at the least share may fall on either side

    row = meter.row("circuit weights", _tokens(drawn))
    remark = f"{len(targets):,} targets in {_tokens(drawn) / row.rate:.0f} s"
    yield Row(row.what, row.rate, "a pass for each firing", plain_rate, 5, row.peak_bytes, remark, row.device_bytes)


def _tokens(firings: Firings) -> int:
    """In their contexts."""
    return int((firings.table["position"] + 1).sum())
