"""The truth and the estimate, side by side."""

import io

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

_CORNER = 64  # the most features drawn; beyond that, single entries are too small to see
_LABELLED = 6  # the most features whose entries are written out
_MOST_LAGS = 3


def draw(title: str, true_b: Tensor, true_m: Tensor, b: Tensor, m: Tensor) -> bytes:
    """A PNG with a row for M and for each B_l. The estimates are in the truth's order and units."""
    rows = [("M", true_m, m)]
    rows += [(f"B at lag {lag + 1}", true_b[lag], b[lag]) for lag in range(min(len(b), _MOST_LAGS))]
    if len(m) > _CORNER:
        title += f"\nThe first {_CORNER} of {len(m)} features"
    figure = Figure(figsize=(11.5, 0.5 + 3.5 * len(rows)), layout="constrained")
    figure.suptitle(title)
    for panels, (name, truth, estimate) in zip(figure.subplots(len(rows), 3), rows, strict=True):
        truth, estimate = truth[:_CORNER, :_CORNER], estimate[:_CORNER, :_CORNER]
        limit = float(truth.abs().max()) or 1.0
        shown = {"truth": truth, "estimate": estimate, "estimate less truth": estimate - truth}
        for panel, (kind, matrix) in zip(panels, shown.items(), strict=True):
            image = panel.imshow(matrix.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
            panel.set(title=f"{name}: {kind}", xlabel="source", ylabel="target")
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_locator(MaxNLocator(6, integer=True))
            for i, j in torch.nonzero(matrix).tolist() if len(matrix) <= _LABELLED else []:
                colour = "white" if abs(matrix[i, j]) > 0.6 * limit else "black"
                panel.text(j, i, f"{matrix[i, j]:.3f}", ha="center", va="center", color=colour)
        figure.colorbar(image, ax=panels, shrink=0.85)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
