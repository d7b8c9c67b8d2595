"""`circuit`: which features of earlier blocks compute each feature of a later one, and from how many tokens back."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tempsae.circuits.settings import CircuitSettings
from tempsae.graph.context_figures import ContextFigures
from tempsae.settings.registry import command


@dataclass
class CircuitResult:
    path: Path
    layers: list[int]
    targets: int  # features whose sources were weighed
    edge_count: int
    unexplained: float  # the share of a target that its edges from one block leave, at the median
    held_out_documents: int  # that none of the runs trained on
    context_gain: float | None  # in nats a token, on held-out text
    context_explained: float | None  # the share of it that the targets give back
    context: ContextFigures  # those two with their intervals and their curve, or why there are none
    peak_memory: int | None = field(default=None, compare=False)  # bytes, of this process on the host

    def summary(self) -> str:
        return (
            f"{self.edge_count:,} edges between blocks {', '.join(map(str, self.layers))}, into {self.targets:,} "
            f"targets; they leave {self.unexplained:.0%} of the median target unexplained; "
            f"{self.held_out_documents:,} documents are held out from all the runs; {self.context.summary()}"
        )


@command(
    "circuit",
    CircuitSettings,
    "runs/block-1 runs/block-3",
    "runs/block-1 runs/block-3 --target 3/1532 --out runs/circuit",
    "runs/block-1 runs/block-3 --data more.jsonl",
)
def circuit(settings: CircuitSettings) -> CircuitResult:
    """Find which features of earlier blocks compute the later ones that matter, and how much they explain."""
    import numpy as np

    from tempsae.artifacts import capacity, folders
    from tempsae.circuits.making import CircuitJob
    from tempsae.features.inheriting import inherit_labels
    from tempsae.runs.folder import Run
    from tempsae.runs.graph import Graph

    job = CircuitJob(settings)
    with ExitStack() as held:
        job.check()
        if job.ranks.leads:
            held.enter_context(folders.claimed(job.folder, folders.RUN, job.identity, settings.overwrite))
        job.ranks.wait()
        job.complete()
    made = Run(job.folder)
    if job.ranks.leads:
        inherit_labels(Graph(made), list(map(Graph, job.runs)))
    context = made.manifest.context or ContextFigures()
    return CircuitResult(
        made.path,
        layers=[layer for layer in made.blocks if layer is not None],
        targets=len(made.circuit.targets),
        edge_count=len(made.circuit.tables.edges),
        unexplained=float(np.median(made.circuit.tables.targets["unexplained"])),
        held_out_documents=made.manifest.quality.documents,
        context_gain=context.gain,
        context_explained=context.explained,
        context=context,
        peak_memory=capacity.peak_memory(),
    )
