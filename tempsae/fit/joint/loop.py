"""Running stage 1 so that it can be followed and resumed: the log, the checkpoints, and Weights & Biases."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np
import torch

from tempsae.artifacts import files
from tempsae.base import devices, progress
from tempsae.base.background import Behind
from tempsae.base.errors import TempsaeError
from tempsae.base.ranks import Ranks
from tempsae.fit.joint.plan import Plan
from tempsae.fit.joint.trainer import Trainer
from tempsae.kernels import topk
from tempsae.model.objective import LossTerms
from tempsae.runs.folder import CHECKPOINT, LOG, read_log
from tempsae.store.reader import Store

_QUEUED = 16  # entries of the log, and checkpoints, by which the disk may lag behind the steps


def run_stage1(
    trainer: Trainer, store: Store, folder: Path, ranks: Ranks, checkpoint_every: int, project: str | None
) -> tuple[int, float | None]:
    """Returns the step that it resumed from, and its tokens a second unless no step was left.

    Losses and weights come off the device, and are checked and written, in the background: no step waits for them.
    """
    plan, checkpoint = trainer.plan, files.inside(folder, CHECKPOINT)
    if checkpoint.exists():
        _restore(trainer, checkpoint)
        progress.note(f"Resuming from the checkpoint at step {trainer.step:,} of {plan.steps:,}.")
    resumed, log_every, saving = trainer.step, min(50, max(1, plan.steps // 200)), None
    with _recorder(folder, trainer, project if ranks.leads else None, ranks.leads) as record, Behind(_QUEUED) as behind:
        journal = _Journal(plan, record, checkpoint if ranks.leads else None, resumed)
        started = time.perf_counter()
        for terms in trainer.run():
            step, last = trainer.step, trainer.step == plan.steps
            if step % log_every == 0 or last:
                figures = {"terms": ranks.sum(torch.stack(terms)), "dead_share": trainer.dead.float().mean()}
                behind.submit(journal.log, step, devices.fetch_later(figures))
                progress.step("Training", step * plan.batch_size, plan.steps * plan.batch_size, journal.latest)
            if last:
                store.check()
            if last or (step % checkpoint_every == 0 and store.checked):
                if saving:  # one copy of the weights at a time
                    futures.wait([saving])
                saving = behind.submit(
                    journal.save, step, trainer.model.shortlist, devices.fetch_later(trainer.state())
                )
        behind.wait()
        seconds = time.perf_counter() - started
    return resumed, (plan.steps - resumed) * plan.batch_size / seconds or None


@dataclass
class _Journal:
    plan: Plan
    record: Callable[[dict[str, Any]], None]
    checkpoint: Path | None  # None on a rank that does not write
    saved: int  # the last checkpoint's step
    latest: str = ""  # the last loss, to show

    def log(self, step: int, arrived: Callable[[], dict[str, np.ndarray]]) -> None:
        figures, plan = arrived(), self.plan
        terms = LossTerms(*torch.from_numpy(figures["terms"]))
        loss = float(terms.total(*plan.weights))
        self._require_finite(math.isfinite(loss), step)
        entry = {"step": step, "tokens": step * plan.batch_size, "loss": loss}
        entry |= {name: float(term) for name, term in terms._asdict().items()}
        self.record(entry | {"dead_share": float(figures["dead_share"]), "lr": plan.lr * plan.rate(step - 1)})
        self.latest = f"loss {loss:.4f}"

    def save(self, step: int, shortlist: str, arrived: Callable[[], dict[str, np.ndarray]]) -> None:
        arrays = arrived() | {"step": np.array(step), "shortlist": np.array(topk.SHORTLISTS.index(shortlist))}
        self._require_finite(all(np.isfinite(array).all() for array in arrays.values()), step)
        if self.checkpoint:
            files.write_sealed(self.checkpoint, arrays)
        self.saved = step

    def _require_finite(self, finite: bool, step: int) -> None:
        if not finite:
            kept = f"The checkpoint of step {self.saved:,} is kept" if self.saved else "No checkpoint was written"
            raise TempsaeError(
                f"The loss or the weights are not finite at step {step:,}. {kept}. "
                "Train again with a lower --lr, and --overwrite."
            )


def _restore(trainer: Trainer, path: Path) -> None:
    arrays = files.read_sealed(path)
    trainer.restore(int(arrays["step"]), arrays)
    model = trainer.model
    kept = topk.SHORTLISTS[arrays["shortlist"].item()] if "shortlist" in arrays else None
    if kept in topk.shortlists(model.W_enc, model.k):  # another machine may lack it
        model.shortlist = kept


def _wandb_id(folder: Path, trainer: Trainer) -> str:
    """New for each training, and kept for resuming. A checkpoint without one was logged by its folder and plan."""
    if not (path := files.inside(folder, "wandb.json")).exists():
        files.write_json(
            path,
            files.fingerprint([folder.resolve(), files.without_defaults(trainer.plan)])
            if trainer.step
            else token_hex(8),
        )
    return files.read_record(path, str)


@contextmanager
def _recorder(
    folder: Path, trainer: Trainer, project: str | None, writes: bool
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that logs one entry. Entries from after the checkpoint are dropped, to be made again."""
    path, remote = files.inside(folder, LOG), None
    if writes:
        kept = [entry for entry in read_log(folder) if entry["step"] <= trainer.step]
        files.write_bytes(path, "".join(files.to_json(entry) + "\n" for entry in kept).encode())
    if project:
        import wandb

        quiet = wandb.Settings(silent=True, console="off")
        remote = wandb.init(
            project=project,
            dir=folder,
            name=folder.name,
            id=_wandb_id(folder, trainer),
            resume="allow",
            reinit="create_new",  # or it would be the caller's own run
            config=asdict(trainer.plan),
            settings=quiet,
        )

    def record(entry: dict[str, Any]) -> None:
        if writes:
            try:
                with open(path, "a") as log:
                    log.write(files.to_json(entry) + "\n")
            except OSError as error:
                raise files.write_failure(path, error) from error
        if remote:
            remote.log(entry, step=entry["step"])

    exit_code = 1
    try:
        yield record
        exit_code = 0
    finally:
        if remote:
            remote.finish(exit_code)
