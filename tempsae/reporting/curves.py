"""Each run's training curves, with the name and the settings that tell it from the others."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tempsae.artifacts import folders
from tempsae.runs.folder import Run, read_log
from tempsae.runs.manifest import RunManifest

POINTS = 400  # on a curve, at most; a longer log is averaged in equal spans
TITLES = {
    "loss": "Loss",
    "reconstruction": "Reconstruction error",
    "noise": "L1 of the noise, after B and M",
    "delayed_l1": "L1 of B",
    "instantaneous_l1": "L1 of M",
    "code_l1": "L1 of the codes",
    "dead_share": "Share of dead features",
    "lr": "Learning rate",
}


def of_runs(paths: Sequence[Path]) -> list[dict[str, Any]]:
    headers = [folders.read_header(path, folders.RUN) for path in paths]
    manifests = [Run(path).manifest if header.finished else None for path, header in zip(paths, headers, strict=True)]
    settings = list(map(_settings, headers, manifests))
    return [
        {
            "name": name,
            "finished": manifest is not None,
            "settings": own,
            "differs": [key for key in own if any(other.get(key) != own[key] for other in settings)],
            "quality": manifest and manifest.quality,
            "curves": of_run(path),
        }
        for name, path, manifest, own in zip(_names(paths), paths, manifests, settings, strict=True)
    ]


def _names(paths: Sequence[Path]) -> list[str]:
    """Each folder's name, after as few of its parents' as tell the runs apart."""
    parts = [path.resolve().parts[1:] for path in paths]
    depth = 1
    while len({one[-depth:] for one in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(one[-depth:]) for one in parts]


def _settings(header: folders.Header, manifest: RunManifest | None) -> dict[str, Any]:
    """With the values that training chose for itself, and without those that may name a local path."""
    chosen = header.settings
    if manifest:
        chosen = chosen | (manifest.plan or {}) | {"refit_penalty": manifest.refit_penalty}
    return {name: value for name, value in chosen.items() if value is not None and "." not in name}


def of_run(path: Path) -> dict[str, list[float]]:
    if not (entries := read_log(path)):
        return {}
    names = [name for name in entries[0] if all(name in entry for entry in entries)]
    table = np.array([[entry[name] for name in names] for entry in entries], dtype=float)
    means = np.array([span.mean(0) for span in np.array_split(table, min(POINTS, len(table)))])
    return {name: [float(f"{x:.5g}") for x in column] for name, column in zip(names, means.T, strict=True)}
