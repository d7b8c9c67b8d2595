"""Running stage 1 so that it can be followed and resumed: the log, the checkpoints, and Weights & Biases."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np
import torch
import xxhash

from tempsae import progress
from tempsae.artifacts import files
from tempsae.errors import TempsaeError
from tempsae.fit.joint.trainer import Trainer
from tempsae.model.objective import Terms
from tempsae.ranks import Ranks
from tempsae.runs.folder import CHECKPOINT, LOG, read_log


def run_stage1(
    trainer: Trainer, folder: Path, ranks: Ranks, checkpoint_every: int, project: str | None
) -> tuple[int, float | None]:
    """Returns the step that it resumed from, and its tokens a second unless no step was left."""
    plan, checkpoint = trainer.plan, files.inside(folder, CHECKPOINT)
    if checkpoint.exists():
        _restore(trainer, checkpoint)
        progress.note(f"Resuming from the checkpoint at step {trainer.step:,} of {plan.steps:,}.")
    resumed = saved = trainer.step
    log_every = min(50, max(1, plan.steps // 200))
    with _recorder(folder, trainer, project if ranks.leads else None, ranks.leads) as record:
        started = time.perf_counter()
        for terms in trainer.run():
            step, last = trainer.step, trainer.step == plan.steps
            if step % log_every == 0 or last:
                terms = Terms(*ranks.sum(torch.stack(terms)).cpu())
                loss = terms.total(*plan.weights)
                _require_finite(bool(loss.isfinite()), step, saved)
                entry = {"step": step, "tokens": step * plan.batch_size, "loss": float(loss)}
                entry |= {name: float(term) for name, term in terms._asdict().items()}
                record(entry | {"dead_share": float(trainer.dead.float().mean()), "lr": plan.lr * plan.rate(step - 1)})
                progress.step("Training", step * plan.batch_size, plan.steps * plan.batch_size, f"loss {loss:.4f}")
            if step % checkpoint_every == 0 or last:
                _require_finite(all(tensor.isfinite().all() for tensor in trainer.state().values()), step, saved)
                if ranks.leads:
                    _save(trainer, checkpoint)
                saved = step
        seconds = time.perf_counter() - started
    return resumed, (plan.steps - resumed) * plan.batch_size / seconds or None


def _require_finite(finite: bool, step: int, saved: int) -> None:
    if not finite:
        kept = f"The checkpoint of step {saved:,} is kept" if saved else "No checkpoint was written"
        raise TempsaeError(
            f"The loss or the weights are not finite at step {step:,}. {kept}. "
            "Train again with a lower --lr, and --overwrite."
        )


def _digest(arrays: dict[str, np.ndarray]) -> np.ndarray:
    digest = xxhash.xxh3_128()
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _save(trainer: Trainer, path: Path) -> None:
    arrays = {name: tensor.cpu().numpy() for name, tensor in trainer.state().items()}
    arrays["step"] = np.array(trainer.step)
    files.write_arrays(path, arrays | {"checksum": _digest(arrays)})


def _restore(trainer: Trainer, path: Path) -> None:
    arrays = files.read_arrays(path)
    if not np.array_equal(arrays.pop("checksum", ()), _digest(arrays)):
        raise files.damaged(path, "its content differs from its checksum")
    trainer.restore(int(arrays["step"]), arrays)


def _wandb_id(folder: Path, trainer: Trainer) -> str:
    """New for each training, and kept for resuming. A checkpoint without one was logged by its folder and plan."""
    if not (path := files.inside(folder, "wandb.json")).exists():
        files.write_json(
            path, files.fingerprint([folder.resolve(), asdict(trainer.plan)]) if trainer.step else token_hex(8)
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

    try:
        yield record
    finally:
        if remote:
            remote.finish()
