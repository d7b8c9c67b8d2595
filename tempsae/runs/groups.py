"""The groups that a run was given after training. They are no part of its identity, so its results stay valid."""

import json
from pathlib import Path

import numpy as np

from tempsae.artifacts import files
from tempsae.sequences.codes import Groups

GIVEN_GROUPS = "work/groups.safetensors"


def read_given_groups(run: Path) -> Groups | None:
    if not (path := files.inside(run, GIVEN_GROUPS)).exists():
        return None
    arrays = files.read_arrays(path)
    try:
        return Groups(json.loads(arrays["names"].tobytes()), arrays["group"])
    except (KeyError, ValueError) as error:
        raise files.damaged(path, "it does not hold groups") from error


def write_given_groups(path: Path, groups: Groups) -> None:
    names = np.frombuffer(json.dumps(groups.names).encode(), np.uint8)
    files.write_arrays(path, {"names": names, "group": groups.of_document})
