"""`circuit`: which features of earlier blocks compute each feature of a later one, and from how many tokens back."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tempsae.base import progress
from tempsae.circuits.settings import CircuitSettings
from tempsae.settings.registry import command


@dataclass
class CircuitResult:
    path: Path
    layers: list[int]
    targets: int  # features whose sources were weighed
    edge_count: int
    unexplained: float  # the share of a target that its edges from one block leave, at the median
    held_out_documents: int  # that none of the runs trained on
    peak_memory: int | None = field(default=None, compare=False)  # bytes, of this process on the host

    def summary(self) -> str:
        return (
            f"{self.edge_count:,} edges between blocks {', '.join(map(str, self.layers))}, into {self.targets:,} "
            f"targets; they leave {self.unexplained:.0%} of the median target unexplained; "
            f"{self.held_out_documents:,} documents are held out from all the runs"
        )


@command(
    "circuit",
    CircuitSettings,
    "runs/block-1 runs/block-3",
    "runs/block-1 runs/block-2 runs/block-3 --target 3/1532 --firings 128 --out runs/circuit",
    "runs/block-1 runs/block-3 --data more.jsonl",
)
def circuit(settings: CircuitSettings) -> CircuitResult:
    """Find which features of earlier blocks compute each later one, at each range of lags."""
    import numpy as np

    from tempsae.artifacts import capacity, folders
    from tempsae.circuits.making import CircuitJob
    from tempsae.features.inheriting import inherit_labels
    from tempsae.runs.folder import Run
    from tempsae.runs.graph import Graph

    job = CircuitJob(settings)
    with ExitStack() as held:
        if settings.overwrite or not folders.finished(job.folder, folders.RUN):
            job.check()
        if job.ranks.leads:
            held.enter_context(folders.claimed(job.folder, folders.RUN, job.identity, settings.overwrite))
        job.ranks.wait()
        if folders.finished(job.folder, folders.RUN):
            progress.note(f"{job.folder} is already finished.")
        else:
            job.complete()
    made = Run(job.folder)
    if job.ranks.leads:
        inherit_labels(Graph(made), [Graph(Run(path)) for path in settings.runs])  # type: ignore[union-attr]
    return CircuitResult(
        made.path,
        layers=[layer for layer in made.blocks if layer is not None],
        targets=len(made.circuit.targets),
        edge_count=len(made.circuit.tables.edges),
        unexplained=float(np.median(made.circuit.tables.targets["unexplained"])),
        held_out_documents=made.manifest.quality.documents,
        peak_memory=capacity.peak_memory(),
    )
