"""What an experiment found, and the files that `synth --out` keeps of it beside the run."""

import io
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tempsae.artifacts import files

SCORES = "synth.json"
_CORNER = 64  # the most features drawn; beyond that, single entries are too small to see
_LABELLED = 6  # the most features whose entries are written out
_MOST_LAGS = 3


@dataclass(frozen=True)
class Figures:
    """As in `synth`'s result."""

    mcc: float
    mcc_without_m: float | None  # of the solution with M = 0
    b_f1: float
    m_f1: float
    b_error: float
    m_error: float
    samples: int
    seconds: float


@dataclass(frozen=True)
class Recovery:
    figures: Figures
    truth: dict[str, Tensor]  # A [d, n], B [lags, n, n] and M [n, n]
    estimate: dict[str, Tensor]  # the same, in the truth's order and units
    doubts: list[str]

    def save(self, folder: Path, solver: str) -> None:
        """The scores are written last, and so stand for all of it."""
        truth, estimate = ({key: x.cpu() for key, x in arrays.items()} for arrays in (self.truth, self.estimate))
        figures = self.figures
        for name, arrays in (("truth", truth), ("estimate", estimate)):
            files.write_arrays(folder / f"{name}.safetensors", {key: x.numpy() for key, x in arrays.items()})
        without_m = f" ({figures.mcc_without_m:.3f} with M = 0)" if figures.mcc_without_m else ""
        title = (
            f"{solver}, {figures.samples:,} samples: MCC {figures.mcc:.4f}{without_m}, "
            f"F1 of M {figures.m_f1:.3f}, F1 of B {figures.b_f1:.3f}"
        )
        files.write_bytes(folder / "synth.png", _picture(title, truth["B"], truth["M"], estimate["B"], estimate["M"]))
        files.write_json(folder / SCORES, vars(figures) | {"doubts": self.doubts})


def _picture(title: str, true_b: Tensor, true_m: Tensor, b: Tensor, m: Tensor) -> bytes:
    """A PNG with a row for M and for each B_l. The estimates are in the truth's order and units."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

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
            for i, j in matrix.nonzero().tolist() if len(matrix) <= _LABELLED else []:
                colour = "white" if abs(matrix[i, j]) > 0.6 * limit else "black"
                panel.text(j, i, f"{matrix[i, j]:.3f}", ha="center", va="center", color=colour)
        figure.colorbar(image, ax=panels, shrink=0.85)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
