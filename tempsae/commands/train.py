"""`train`: open the data, claim the run's folder, and fit it."""

from dataclasses import dataclass, field
from pathlib import Path

from tempsae.settings.registry import command
from tempsae.settings.training import TrainSettings


@dataclass
class TrainResult:
    path: Path
    tokens: int
    tokens_per_second: float | None  # of stage 1
    steps: int
    resumed_from_step: int
    explained_variance: float | None  # held-out and masked. None for a transcoder
    dead_share: float
    peak_memory: int | None = field(default=None, compare=False)  # bytes, of this process on the host

    def summary(self) -> str:
        rate = f" at {self.tokens_per_second:,.0f} tokens/s" if self.tokens_per_second else ""
        steps = f" in {self.steps:,} steps" if self.steps else ""
        explained = "" if self.explained_variance is None else f"explained variance {self.explained_variance:.3f}, "
        return f"{self.tokens:,} tokens{steps}{rate}; {explained}{self.dead_share:.1%} dead"


@command(
    "train",
    TrainSettings,
    "stores/gpt2 --latents 3072 --topk 25 --tau 20 --out runs/gpt2",
    "stores/gpt2 --sae my-sae --keep 2000",
    "--model pythia-160m-deduped --data pile --tokens 50M",
)
def train(settings: TrainSettings) -> TrainResult:
    """Learn features and their relations B and M."""
    from tempsae.artifacts import capacity
    from tempsae.fit import checks
    from tempsae.fit.job import TrainingJob
    from tempsae.fit.training import fit_run
    from tempsae.runs.folder import Run

    job = TrainingJob.open(settings)
    with checks.claimed(job) as is_finished:
        resumed = Run(job.folder).manifest.steps if is_finished else fit_run(job)
    made = Run(job.folder).manifest
    return TrainResult(
        path=job.folder,
        tokens=made.tokens or 0,
        tokens_per_second=made.tokens_per_second,
        steps=made.steps,
        resumed_from_step=resumed,
        explained_variance=made.quality.explained_variance,
        dead_share=made.quality.dead_share,
        peak_memory=capacity.peak_memory(),
    )
