"""From a recipe to the checked settings of every step at every point of its grid, and their folders.

OUT/store                  or OUT/store-layer-3 and so on, where the grid varies what is extracted
OUT/run                    or OUT/topk-25_seed-123 and so on, one for each point
OUT/run-layer-3            and so on: the runs at each block, where OUT/run is their circuit
"""

import itertools
import math
import os
import re
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path
from typing import Any

from tempsae.artifacts import files, folders
from tempsae.base.errors import InputError
from tempsae.pipeline.recipe import STEPS, Key, Recipe, settable
from tempsae.settings.base import options
from tempsae.settings.recipe import RunSettings
from tempsae.settings.registry import COMMANDS
from tempsae.text.paths import expand
from tempsae.text.sources import is_local

MAX_POINTS = 1_000

_MAKERS = ("extract", "train", "synth")  # the other steps only derive results, and replace their own
_LONGEST_NAME = 120


@dataclass(frozen=True)
class GridPoint:
    """One point of the grid."""

    values: dict[str, Any]  # the grid's keys and their values here
    steps: dict[str, Any]  # each step's settings, in the order to run them
    path: Path  # its run, or its store if it only extracts
    earlier: tuple[Any, ...] = ()  # for a circuit, the settings of `train` at each block before the last


@dataclass(frozen=True)
class Sweep:
    out: Path
    jobs: list[GridPoint]  # the grid's last key varies fastest


def plan(recipe: Recipe, settings: RunSettings) -> Sweep:
    """Writes nothing, and loads no model."""
    _check_steps(recipe)
    axes = [axis.value for axis in recipe.grid.values()]
    if (count := math.prod(map(len, axes))) > MAX_POINTS:
        raise InputError(
            f"{recipe.source}: the grid has {count:,} points, and the limit is {MAX_POINTS:,}. "
            "Split it into several recipes."
        )
    out = Path(settings.out) if settings.out else _default_out(recipe)
    points = [dict(zip(recipe.grid, values, strict=True)) for values in itertools.product(*axes)]
    runs = [out / (_folder_name(point) if point else "run") for point in points]
    jobs = [_job(recipe, point, run, runs, settings) for point, run in zip(points, runs, strict=True)]
    _check_text(recipe, jobs)
    return Sweep(out, jobs)


def _check_steps(recipe: Recipe) -> None:
    named = set(recipe.steps)
    if not named:
        raise InputError(f"{recipe.source} has no steps. Add `extract:` and `train:`, or `synth:`.")
    if "synth" in named and len(named) > 1:
        raise InputError(f"{recipe.source}: synth makes its own data. Put it in a recipe with no other step.")
    if "train" not in named and (derived := sorted(named - set(_MAKERS))):
        raise InputError(f"{recipe.source}: {derived[0]} needs a run. Add a `train:` step.")
    streamed = "model" in recipe.steps.get("train", {}) or ("train", "model") in recipe.grid
    if "train" in named and "extract" not in named and not streamed:
        raise InputError(f"{recipe.source}: nothing to train on. Add an `extract:` step, or train.model.")


def _default_out(recipe: Recipe) -> Path:
    """It ignores how results are derived, so another threshold or a further step does not retrain."""
    decisive = {
        f"{step}.{name}": entry.value
        for step in (*_MAKERS, "circuit")
        for name, entry in recipe.steps.get(step, {}).items()
        if not settable(step)[name].about.incidental and entry.value not in (None, settable(step)[name].default)
    }
    decisive.pop("train.settle", None)  # the paper's recipes keep the folders that they had without it
    grid = [[*key, axis.value] for key, axis in recipe.grid.items()]
    return folders.default_name("runs", recipe.name[:_LONGEST_NAME], {**decisive, "grid": grid})


def _job(recipe: Recipe, point: dict[Key, Any], run: Path, runs: list[Path], settings: RunSettings) -> GridPoint:
    """`runs` are the folders of all the points, and `run` is this one's."""
    extracted = {
        (step, name): value
        for (step, name), value in point.items()
        if step == "extract" and not settable(step)[name].about.incidental
    }
    store = run.parent / (f"store-{_folder_name(extracted)}" if extracted else "store")
    supplied: dict[str, dict[str, Any]] = {
        "extract": {"out": store},
        "train": {"out": run, "store": store if "extract" in recipe.steps else None},
        "circuit": {"out": run, "runs": []},
        "attribute": {"runs": [run], "out": run / "attribution", "overwrite": True},
        "report": {"runs": [run]},
        "export": {"run": run, "out": run / "export", "overwrite": True},
        "synth": {"out": run},
    }
    values = {".".join(key): value for key, value in point.items()}
    steps: dict[str, Any] = {}
    for step in (step for step in STEPS if step in recipe.steps):
        given = {name: entry.value for name, entry in recipe.steps[step].items()}
        given |= {name: value for (owner, name), value in point.items() if owner == step}
        if step == "train" and "extract" in steps:
            given.setdefault("sae", steps["extract"].sae)
        if step == "compare" and not given.get("others"):
            given["others"] = [other for other in runs if other != run]
        if "aggregate" in steps and "name" in settable(step):
            given.setdefault("name", steps["aggregate"].name)
        given |= _passed_on(step, settings) | supplied.get(step, {"run": run})
        if step == "attribute" and not given.get("pairs"):
            raise InputError(f"{recipe.source}: attribute needs a file of pairs. Set attribute.pairs.")
        try:
            steps[step] = COMMANDS[step].settings(**{k: v for k, v in given.items() if v is not None})
        except InputError as error:
            raise InputError(f"{_place(recipe, values)}: {_with_keys(str(error), step)}") from None
    if conflict := _conflict(steps):
        raise InputError(f"{_place(recipe, values)}: {conflict}")
    if "circuit" in steps:
        trains = [
            replace(steps["train"], store=store / f"layer-{layer}", out=run.with_name(f"{run.name}-layer-{layer}"))
            for layer in steps["extract"].layers
        ]
        steps |= {"train": trains[-1], "circuit": replace(steps["circuit"], runs=[train.out for train in trains])}
        return GridPoint(values, steps, run, tuple(trains[:-1]))
    return GridPoint(values, steps, store if list(steps) == ["extract"] else run)


def _passed_on(step: str, settings: RunSettings) -> dict[str, Any]:
    """The flags of `run` that this step has too."""
    names = {option.name for option in options(COMMANDS[step].settings)}
    shared = ("overwrite", "device", "trust_remote_code", "endpoint")
    return {name: getattr(settings, name) for name in shared if name in names and getattr(settings, name)}


def _conflict(steps: dict[str, Any]) -> str | None:
    """What a later step would refuse only after the long ones had run."""
    if "train" not in steps:
        return None
    if ("extract" in steps and len(steps["extract"].layers) > 1) != ("circuit" in steps):
        return "a circuit step and several blocks, as in `layer: [1, 3]` under extract, need each other."
    if "circuit" in steps and (conflict := _circuit_conflict(steps)):
        return conflict
    tau = steps["train"].tau
    reader = "extract" if "extract" in steps else "train"
    if not getattr(steps[reader], "from_array", None) and tau >= steps[reader].context:
        return f"train.tau {tau} is not below {reader}.context {steps[reader].context}. Lower train.tau."
    if "aggregate" in steps and "circuit" not in steps and steps["aggregate"].min_lag > tau:
        return f"aggregate.min_lag {steps['aggregate'].min_lag} is above train.tau {tau}. Lower it."
    dense = steps["train"].solver == "ica" or not steps["train"].topk
    if "aggregate" in steps and dense and steps["aggregate"].rank == "general":
        return "aggregate.rank general needs sparse codes. Set it to standardised."
    if "explain" in steps and dense:
        return "explain needs sparse codes. Leave that step out."
    if "export" in steps and steps["export"].format == "saelens" and dense:
        return "SAELens cannot hold dense codes. Set export.format to csv or graphml."
    if getattr(steps[reader], "from_array", None) and (
        textual := {"probe", "explain", "intervene", "attribute"} & set(steps)
    ):
        return f"{min(textual)} needs text, and extract.from_array has none. Leave that step out."
    if (
        "attribute" in steps
        and is_local(pairs := str(steps["attribute"].pairs))
        and not (os.path.exists(pairs) or glob(pairs))
    ):
        return f"attribute.pairs is {pairs}, which does not exist. Correct it."
    for step in ("report", "export"):
        if step in steps and steps[step].labels and not os.path.exists(steps[step].labels):
            return f"{step}.labels is {steps[step].labels}, which is not a file. Correct it, or leave it out."
    return None


def _circuit_conflict(steps: dict[str, Any]) -> str | None:
    if steps["train"].sae:
        return "train.sae reads one block. Train a run for each SAE, and join them with `tempsae circuit`."
    if steps["train"].solver == "ica" or not steps["train"].topk:
        return "a circuit needs sparse codes. Set train.topk."
    if "eval" in steps:
        return "eval does not read a circuit. Leave that step out."
    if "export" in steps and steps["export"].format == "saelens":
        return "SAELens cannot hold a circuit. Set export.format to csv or graphml."
    return None


def _check_text(recipe: Recipe, jobs: list[GridPoint]) -> None:
    """Local text must exist now. A source on the Hub is left to its step, which may be done already."""
    named = {
        (step, source)
        for job in jobs
        for step, settings in job.steps.items()
        for source in getattr(settings, "data", ())
    }
    for step, source in sorted(named):
        if is_local(source) and not os.path.exists(source):
            try:
                expand(source)
            except InputError as error:
                raise InputError(f"{recipe.source}: {_with_keys(str(error), step)}") from None
    readers = {
        (step, settings.out if step == "extract" else job.path)
        for job in jobs
        for step, settings in job.steps.items()
        if "-" in getattr(settings, "data", ())
    }
    if len(readers) > 1:
        raise InputError(
            f"{recipe.source}: standard input can be read only once, and {len(readers)} steps would read it. "
            "Put the text in a file."
        )


def _folder_name(point: dict[Key, Any]) -> str:
    """Such as `topk-25_seed-123`. A fingerprint is added where the values cannot be spelled in full."""
    names = [name for _, name in point]
    parts, exact = [], True
    for (step, name), value in point.items():
        items = value if isinstance(value, tuple) else [value]
        spelled = "default" if value is None else "+".join(map(str, items))
        readable = re.sub(r"[^a-z0-9.-]+", "-", spelled.lower())[-40:].strip("-.")
        exact &= (readable == spelled or isinstance(value, bool)) and value not in ("default", ("default",))
        parts.append(f"{step + '.' if names.count(name) > 1 or name == 'store' else ''}{name}-{readable}")
    name = "_".join(parts)
    if exact and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{files.fingerprint(list(point.values()))[:8]}"


def describe(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={list(value) if isinstance(value, tuple) else value}" for key, value in values.items())


def _place(recipe: Recipe, values: dict[str, Any]) -> str:
    return f"{recipe.source}, at {describe(values)}" if values else recipe.source


def _with_keys(message: str, step: str) -> str:
    """A message about a step's flags, in a recipe's spelling."""
    keys = {option.flag: f"{step}.{name}" for name, option in settable(step).items()}
    keys |= {f"--no-{flag[2:]}": f"{key}: false" for flag, key in keys.items()}
    return re.sub(r"--[a-z][a-z-]*", lambda match: keys.get(match[0], match[0]), message)
