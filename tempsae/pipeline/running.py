"""Carrying out a recipe's steps, at every point of its grid or at one.

Under torchrun every rank extracts, trains and finds the circuit, and the first does the rest alone.
"""

import itertools
import os
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tempsae.artifacts import folders
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.base.launch import place
from tempsae.pipeline import sweep
from tempsae.pipeline.finished import remember, without_store
from tempsae.pipeline.recipe import read_recipe
from tempsae.settings.recipe import RunSettings
from tempsae.settings.registry import COMMANDS
from tempsae.store.manifest import read_manifest, read_parts


def run_recipe(settings: RunSettings) -> tuple[Path, list[tuple[dict[str, Any], dict[str, Any]]]]:
    """The folder to print, and for each point its grid values and its steps' results."""
    plan = sweep.plan(read_recipe(os.fspath(settings.recipe), settings.set), settings)
    chosen = _chosen(plan, settings.index)
    first_rank = place()[0] == 0
    stores: dict[Any, Any] = {}
    results: dict[int, dict[str, Any]] = {}
    for names, (index, job) in itertools.product(_stages(plan, chosen), chosen.items()):
        if index not in results:
            if job.values:
                progress.note(f"Point {index} ({len(results) + 1} of {len(chosen)}): {sweep.describe(job.values)}")
            results[index] = without_store(job)
        done = results[index]
        for name in names:
            step = job.steps[name]
            if name in done:
                continue
            if name == "extract":
                if step.out not in stores:
                    _check_saes(step, [other.steps for other in chosen.values()])
                    if not settings.out:
                        _link_to_earlier_store(step, f"{plan.out.name.rpartition('-')[0]}-*")
                    stores[step.out] = _extract(step, plan.out, len(chosen) == len(plan.jobs), first_rank)
                done[name] = stores[step.out]
            elif name in ("train", "circuit") or first_rank:
                for earlier in job.earlier if name == "train" else ():
                    _step(name, earlier)
                done[name] = _step(name, step)
                if name == "train" and first_rank and not job.earlier:
                    remember(job, done)

    jobs = list(chosen.values())
    points = [(job.values, results[index]) for index, job in chosen.items()]
    if len(jobs) > 1 and "report" in jobs[0].steps and first_rank:
        overlay = replace(jobs[0].steps["report"], runs=[job.path for job in jobs], out=plan.out / "report.html")
        _step("report", overlay)
    return jobs[0].path if len(jobs) == 1 else plan.out, points


def _stages(plan: sweep.Sweep, chosen: dict[int, sweep.GridPoint]) -> list[list[str]]:
    """The steps before `compare`, and then the rest. Every point finishes the first stage before any goes on."""
    names = list(plan.jobs[0].steps)
    if "compare" not in names:
        return [names]
    stages = [names[: names.index("compare")], names[names.index("compare") :]]
    elsewhere = {job.path for index, job in enumerate(plan.jobs) if index not in chosen}
    needed = {Path(path) for job in chosen.values() for path in job.steps["compare"].others}
    if all(folders.finished(path, folders.RUN) for path in needed & elsewhere):
        return stages
    progress.note("This point stops before `compare`. Once the others have finished, run the recipe without --index.")
    return stages[:1]


def _chosen(plan: sweep.Sweep, index: int | None) -> dict[int, sweep.GridPoint]:
    if index is None:
        return dict(enumerate(plan.jobs))
    if index >= len(plan.jobs):
        last = len(plan.jobs) - 1
        raise InputError(f"--index {index} is not a point of this recipe. Choose one from 0 to {last}.")
    return {index: plan.jobs[index]}


def _check_saes(extract: Any, jobs: list[dict[str, Any]]) -> None:
    """An SAE that only `train` names, or that a later step cannot use, must be refused before the extraction."""
    own = [steps for steps in jobs if "train" in steps and steps["extract"].out == extract.out]
    tested = {steps["train"].sae for steps in own if "intervene" in steps}
    only_trained_on = {steps["train"].sae for steps in own} - {extract.sae}
    names = (only_trained_on | tested) - {None}
    if names and not extract.from_array:
        from tempsae.saes.pretrained import describe, language_model

        site = language_model(extract, extract.sae and describe(extract.sae), extract.hook).site
        allowed = {kind for steps in own for kind in (*steps["extract"].allowed, *steps["train"].allowed)}
        for name in sorted(names):
            sae = describe(name)
            sae.check(site, site.width, extract.trust_remote_code, allowed=allowed)
            dictionary = sae.dictionary
            if name in tested:
                dictionary.require_autoencoder("`intervene`")


def _link_to_earlier_store(extract: Any, siblings: str) -> None:
    """Other training settings give a recipe another default folder, but need no second copy of its store."""
    store = Path(extract.out)
    if store.is_symlink() and (extract.overwrite or not store.exists()):
        store.unlink(missing_ok=True)
    if store.exists() or extract.overwrite or "-" in extract.data:
        return
    for manifest in sorted(store.parents[1].glob(f"{siblings}/store*/store.json")):
        other = manifest.parent
        with suppress(InputError, FileExistsError):  # `extract` refuses a store of other settings or other text
            if not other.is_symlink() and not read_parts(other, read_manifest(other))[1]:
                _extract(replace(extract, out=other), other.parent, alone=True, first_rank=place()[0] == 0)
                store.parent.mkdir(exist_ok=True)
                store.symlink_to(os.path.relpath(other, store.parent))
        if store.exists():
            return


def _extract(settings: Any, out: Path, alone: bool, first_rank: bool) -> Any:
    """The jobs of an array take turns here, so the first one writes the store and the rest find it done."""
    if settings.overwrite and not alone:
        progress.note(f"With --index, --overwrite leaves {settings.out} alone: other points may be reading it.")
        settings = replace(settings, overwrite=False)
    turn = folders.locked(out, Path(str(settings.out)).name, wait=True) if first_rank else nullcontext()
    with turn:
        return _step("extract", settings)


def _step(name: str, settings: Any) -> Any:
    return COMMANDS[name].function(**vars(settings))
