"""Writing one part of a store, so that any number of processes can share it and any of them can be killed.

A shard counts only once its part's record lists it, and the store only once every record says `finished`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tempsae.artifacts import files, folders
from tempsae.errors import InputError
from tempsae.store.reader import part_path, read_parts


class PartWriter:
    def __init__(self, folder: Path, manifest: dict[str, Any], index: int) -> None:
        self.folder = folder
        self.manifest = manifest
        self._index = index
        self._path = part_path(folder, index)
        self.record: dict[str, Any] = {
            "finished": False,
            "documents": 0,
            "sequences": 0,
            "tokens": 0,
            "digest": None,
            "shards": [],
        }
        if self._path.exists():
            self.record = files.read_json(self._path)

    def add(self, columns: dict[str, np.ndarray], lengths: np.ndarray, documents: np.ndarray, digest: str) -> None:
        """Append a shard. `digest` stands for all the input that this part has consumed."""
        record = self.record
        name = f"shard-{self._index:05d}-{len(record['shards']):05d}.safetensors"
        layout = {
            "offsets": np.cumsum([0, *lengths], dtype=np.int64),
            "documents": documents.astype(np.int64),
        }
        seal = files.write_arrays(self.folder / name, columns | layout)
        continued = bool(record["shards"]) and record["shards"][-1]["last_document"] == documents[0]
        record["shards"].append({"file": name, **seal, "last_document": int(documents[-1])})
        record["documents"] += len(np.unique(documents)) - int(continued)
        record["sequences"] += len(lengths)
        record["tokens"] += int(lengths.sum())
        record["digest"] = digest
        files.write_json(self._path, record)

    def finish(self) -> None:
        self.record["finished"] = True
        files.write_json(self._path, self.record)


@contextmanager
def writing(
    folder: Path,
    settings: dict[str, Any],
    share: tuple[int, int],
    overwrite: bool,
    describe: Callable[[], dict[str, Any]],
) -> Iterator[PartWriter | None]:
    """Claim part `share` of a store. The first writer calls `describe` for the manifest that all then use.

    Yields None if the store is already finished, by another number of writers.
    """
    index, count = share
    with ExitStack() as held:
        with folders.locked(folder, "manifest", wait=True):
            held.enter_context(folders.locked(folder, f"part-{index}"))
            manifest = _reopen(folder, settings, share, overwrite)
            if manifest is None:
                fields = {"settings": settings, "parts": count, **describe()}
                manifest = folders.write_manifest(folder, folders.STORE, fields)
        if manifest["parts"] == count:
            folders.sweep_partials(folder, "*" if count == 1 else f"shard-{index:05d}-*")
            yield PartWriter(folder, manifest, index)
        elif read_parts(folder, manifest)[1]:
            raise InputError(
                f"{folder} was started in {manifest['parts']} shares, not {count}. "
                f"Finish it with --shard I/{manifest['parts']}, or replace it with --overwrite."
            )
        else:
            yield None


def _reopen(folder: Path, settings: dict[str, Any], share: tuple[int, int], overwrite: bool) -> dict[str, Any] | None:
    index, count = share
    if overwrite and count > 1 and folders.kind_of(folder) == folders.STORE:
        manifest = folders.read_manifest(folder, folders.STORE)
        if manifest.get("parts") == count and not folders.differences(manifest["settings"], settings):
            part_path(folder, index).unlink(missing_ok=True)  # the other shares are other jobs' to replace
            return manifest
    with ExitStack() as others:
        if overwrite:
            for name in {path.stem[1:] for path in folder.glob(".part-*.lock")} - {f"part-{index}"}:
                others.enter_context(folders.locked(folder, name))
        return folders.existing(folder, folders.STORE, settings, overwrite)
