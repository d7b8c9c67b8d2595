"""What an experiment found, and the files that `synth --out` keeps of it beside the run."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tempsae.artifacts import files

SCORES = "synth.json"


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
        from tempsae.synthetic.picture import draw

        truth, estimate = ({key: x.cpu() for key, x in arrays.items()} for arrays in (self.truth, self.estimate))
        figures = self.figures
        for name, arrays in (("truth", truth), ("estimate", estimate)):
            files.write_arrays(folder / f"{name}.safetensors", {key: x.numpy() for key, x in arrays.items()})
        without_m = f" ({figures.mcc_without_m:.3f} with M = 0)" if figures.mcc_without_m else ""
        title = (
            f"{solver}, {figures.samples:,} samples: MCC {figures.mcc:.4f}{without_m}, "
            f"F1 of M {figures.m_f1:.3f}, F1 of B {figures.b_f1:.3f}"
        )
        files.write_bytes(folder / "synth.png", draw(title, truth["B"], truth["M"], estimate["B"], estimate["M"]))
        files.write_json(folder / SCORES, vars(figures) | {"doubts": self.doubts})
