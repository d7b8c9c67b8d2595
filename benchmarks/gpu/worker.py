"""Running jobs in another process, so that a crash, a hang or a broken CUDA context costs only one of them."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from multiprocessing.connection import Connection

import tempsae
from benchmarks.gpu import substitutes
from benchmarks.gpu.records import Job, Outcome, Setting, Skip, Speed

JOB_SHARE = 0.25  # of the whole budget, the most that one job may take


def outcomes(jobs: Iterable[Job], setting: Setting, seconds: float) -> Iterator[Outcome]:
    """One for each job, all within `seconds`. A worker is kept, with its imports and kernels, until a job breaks."""
    deadline, worker = time.monotonic() + seconds, None
    done: dict[str, Outcome] = {}
    try:
        for job in jobs:
            limit = min(JOB_SHARE * seconds, deadline - time.monotonic())
            if job.needs and not find_spec(job.needs):
                outcome = Outcome(job.name, "skipped", f"{job.needs} is not installed")
            elif job.after and done[job.after].status != "passed":
                outcome = Outcome(job.name, "skipped", f"it needs {job.after!r}, which did not pass")
            elif limit <= 0:
                outcome = Outcome(job.name, "failed", "no time was left. Raise --minutes, or lower --scale")
            else:
                worker = worker or _Worker(setting)
                outcome = worker.run(job, limit)
                if outcome.status == "failed" and not outcome.differences:
                    worker.close()
                    worker = None
            done[job.name] = outcome
            yield outcome
    finally:
        if worker:
            worker.close()


def missing_package(error: BaseException | None) -> str | None:
    """The package whose absence caused this, if that is what did."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = (getattr(error, "name", None) or "").partition(".")[0]
    return package if package and not find_spec(package) else None


class _Worker:
    def __init__(self, setting: Setting) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, setting))
        self._process.start()
        theirs.close()

    def run(self, job: Job, limit: float) -> Outcome:
        try:
            self._pipe.send(job)
            if self._pipe.poll(limit):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
            return Outcome(job.name, "failed", f"its process died, with exit code {self._process.exitcode}")
        return Outcome(job.name, "failed", f"stopped after {limit:.0f} s. Raise --minutes, or lower --scale")

    def close(self) -> None:
        self._process.kill()
        self._process.join(5)
        self._pipe.close()


def _serve(pipe: Connection, setting: Setting) -> None:
    os.dup2(2, 1)  # standard output is for the findings
    os.environ["HF_HUB_OFFLINE"] = "1"
    # A container may see far more cores than it may use.
    os.environ.setdefault("OMP_NUM_THREADS", str(min(16, len(os.sched_getaffinity(0)))))
    substitutes.install()
    tempsae.tune(quiet=True)
    while True:
        outcome = _attempt(pipe.recv(), setting)
        sys.stdout.flush()  # this process ends by a kill
        pipe.send(outcome)


def _attempt(job: Job, setting: Setting) -> Outcome:
    try:
        with tempsae.listen(lambda event: None):
            found = job.work(setting)
    except Skip as reason:
        return Outcome(job.name, "skipped", str(reason))
    except Exception as error:
        if package := missing_package(error):
            return Outcome(job.name, "skipped", f"{package} is not installed")
        traceback.print_exc()
        return Outcome(job.name, "failed", f"{type(error).__name__}: {error}")
    if isinstance(found, str):
        return Outcome(job.name, "passed", found)
    if isinstance(found, Speed):
        return Outcome(job.name, "passed", speed=found)
    return Outcome(job.name, "passed" if all(one.within for one in found) else "failed", differences=found)
