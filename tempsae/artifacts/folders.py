"""Artifact folders: their manifests and versions, their locks, and what may be deleted from them.

A folder's manifest is written before anything else, and records the settings that the folder is for.
"""

import errno
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import filelock
import msgspec

from tempsae.artifacts import files
from tempsae.base import progress
from tempsae.base.errors import InputError, TempsaeError
from tempsae.settings.base import Location
from tempsae.version import __version__

LEASE_SECONDS = 90.0  # longer than NFS keeps a file's attributes, by which a renewal is seen

T = TypeVar("T")


class Header(msgspec.Struct):
    """What any manifest may say, in any state of its folder."""

    format: str = ""
    format_version: int = 0
    settings: dict[str, Any] = {}
    finished: bool = False
    cleared: bool = False  # its files are being deleted


@dataclass(frozen=True)
class Kind:
    name: str
    maker: str  # the command that makes one
    contents: str = field(compare=False)  # a regular expression for the relative path of each file that we put there
    version: int = 1  # of its format

    @property
    def manifest(self) -> str:
        return f"{self.name}.json"

    def owns(self, name: str) -> bool:
        """Whether tempsae writes a file of this relative path, which --overwrite may then delete."""
        return bool(re.fullmatch(self.contents, name))


_STORE_FILES = r"(tokenizer|part-\d+)\.json|shard-\d+-\d+\.safetensors"
STORE = Kind("store", "extract", _STORE_FILES)
RUN = Kind(
    "run",
    "train",
    r"(dictionary|relations|checkpoint|groups|truth|estimate|codes/(training|held-out)-\d+)\.safetensors"
    r"|(circuit|worth|dictionary-\d+|weights-\d+-\d+)\.safetensors"
    rf"|(tokenizer|synth|recipe|wandb)\.json|log\.jsonl|synth\.png|text/(store\.json|{_STORE_FILES})"
    r"|(evidence|features|work)/[\w-]+\.(json|damaged|safetensors)"
    r"|(format-1/)?(selections/[^/]+/)?((selection|edges|features|probe|eval|intervene(-[\w-]+)?)\.json"
    r"|aggB\.safetensors|report\.html)",
    version=3,
)
EXPORT = Kind("export", "export", r"cfg\.json|(sae_weights|relations)\.safetensors")
ATTRIBUTION = Kind(
    "attribution",
    "attribute",
    r"(features|heads|(task-)?edges|faithfulness)\.(csv|tex|pdf)|(blocks|skipped)\.csv|mechanism\.(pdf|html)",
    version=2,
)
_KINDS = (STORE, RUN, EXPORT, ATTRIBUTION)


def kind_of(folder: Path) -> Kind | None:
    return next((kind for kind in _KINDS if (folder / kind.manifest).is_file()), None)


def read_header(location: Location, kind: Kind) -> Header:
    """Refuses a folder of another kind, or of a newer format."""
    folder = Path(location)
    found = kind_of(folder)
    if found != kind:
        if found:
            cause = f"it is a {found.name}"
        else:
            cause = f"it has no {kind.manifest}" if folder.exists() else "it does not exist"
        raise InputError(f"{folder} is not a {kind.name}: {cause}. `tempsae {kind.maker}` makes one.")
    path = files.inside(folder, kind.manifest)
    header = files.read_record(path, Header)
    if header.format != f"tempsae-{kind.name}" or (version := header.format_version) < 1:
        raise InputError(f"{path} was not written by tempsae. Name another folder.")
    if version > kind.version:
        raise InputError(
            f"{folder} has {kind.name} format version {version}, and tempsae {__version__} reads up to "
            f"version {kind.version}. Upgrade tempsae."
        )
    return header


def read_manifest(location: Location, kind: Kind, record: type[T]) -> T:
    read_header(location, kind)
    return files.read_record(Path(location) / kind.manifest, record)


def write_manifest(folder: Path, kind: Kind, record: Any) -> None:
    header = {"format": f"tempsae-{kind.name}", "format_version": kind.version, "written_by": __version__}
    files.write_json(folder / kind.manifest, header | json.loads(files.to_json(record)))


def default_name(parent: str, stem: str, settings: dict[str, Any]) -> Path:
    """A readable name that differs whenever the settings do."""
    readable = re.sub(r"[^\w.-]+", "-", stem)
    return Path(parent) / f"{readable}-{files.fingerprint(settings)[:8]}"


@contextmanager
def locked(folder: Path, name: str = "writer", wait: bool = False) -> Iterator[None]:
    """Hold one of a folder's locks. The system releases it if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock, is_held = _try_to_lock(folder, name)
        if not is_held:
            if not wait:
                raise TempsaeError(f"Another process is writing {folder}. Wait for it to end, or choose another --out.")
            progress.note(f"Waiting for another process that is writing {folder}.")
            lock.acquire()
    except OSError as error:
        raise files.write_failure(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def _try_to_lock(folder: Path, name: str) -> tuple[filelock.BaseFileLock, bool]:
    """Where a file system has no flock, the holder keeps renewing a lease. One that is not renewed is taken over."""
    lock: filelock.BaseFileLock = filelock.FileLock(folder / f".{name}.lock", fallback_to_soft=False)
    try:
        return lock, _acquired(lock, 0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    lock = filelock.SoftFileLease(folder / f".{name}.lease", lease_duration=LEASE_SECONDS)
    if _acquired(lock, 0):
        return lock, True
    progress.note(f"Watching {lock.lock_file} for {LEASE_SECONDS:g} s, to see whether its holder is alive.")
    return lock, _acquired(lock, 1.5 * LEASE_SECONDS)


def _acquired(lock: filelock.BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(seconds)
    except filelock.Timeout:
        return False
    return True


def existing(folder: Path, kind: Kind, settings: dict[str, Any], overwrite: bool) -> Header | None:
    """The header of earlier work with these settings, or None once the folder is ready for new work.

    Call it with the folder locked.
    """
    found = kind_of(folder)
    if found is None:
        if taken := _contents(folder, kind):
            raise InputError(
                f"{folder} is not a tempsae {kind.name}, and writing one would replace its {taken[0].name}. "
                "Choose another --out."
            )
        return None
    if found != kind:
        raise InputError(f"{folder} is a {found.name}, so it cannot hold a {kind.name}. Choose another --out.")
    if overwrite or (header := read_header(folder, kind)).cleared:
        _clear(folder, kind)
        return None
    if changes := differences(header.settings, settings):
        raise InputError(
            f"{folder} was made with different settings: {'; '.join(changes)}. "
            "Choose another --out, or replace it with --overwrite."
        )
    return header


@contextmanager
def claimed(folder: Path, kind: Kind, settings: dict[str, Any], overwrite: bool) -> Iterator[bool]:
    """Be a folder's only writer. Yields whether this work was finished before."""
    with locked(folder):
        # A refused attempt leaves a manifest and nothing else, and must not stand in the way of the next.
        bare = kind_of(folder) == kind and not _contents(folder, kind)
        earlier = existing(folder, kind, settings, overwrite or (bare and not finished(folder, kind)))
        if not (done := bool(earlier and earlier.finished)):
            sweep_partials(folder)
            sweep_partials(folder / "codes")
        if not earlier:
            write_manifest(folder, kind, {"finished": False, "settings": settings})
        yield done


def finished(folder: Path, kind: Kind) -> bool:
    return kind_of(folder) == kind and read_header(folder, kind).finished


def identity(folder: Path) -> str | None:
    """The fingerprint of the files of the finished run that a folder now holds, if it holds one."""
    try:
        return files.fingerprint(json.loads((folder / RUN.manifest).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def differences(there: dict[str, Any], here: dict[str, Any]) -> list[str]:
    here = json.loads(files.to_json(here))
    return [
        f"{name} is {json.dumps(there.get(name)):.300} there and {json.dumps(here.get(name)):.300} here"
        for name in sorted(there.keys() | here.keys())
        if there.get(name) != here.get(name)
    ]


def sweep_partials(folder: Path, pattern: str = "*") -> None:
    """Remove what a killed writer left half-written. Call it holding that writer's lock."""
    for path in folder.glob(f".{pattern}{files.PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def _contents(folder: Path, kind: Kind) -> list[Path]:
    patterns = ("codes", "text", "evidence", "features", "work", "selections/*", "format-1", "format-1/selections/*")
    subfolders = [path for pattern in patterns for path in folder.glob(f"{pattern}/")]
    subfolders = [path for path in subfolders if path.resolve().is_relative_to(folder.resolve())]
    return [
        path
        for parent in (folder, *subfolders)
        for path in sorted(parent.glob("*"))
        if kind.owns(path.relative_to(folder).as_posix())
    ]


def _clear(folder: Path, kind: Kind) -> None:
    path = files.inside(folder, kind.manifest)
    if f"tempsae-{kind.name}".encode() not in path.read_bytes():
        raise InputError(f"{path} was not written by tempsae, so it is not replaced. Choose another --out.")
    # Marked first, so that a folder whose clearing was interrupted is never taken for finished work.
    # A command that saves a result holds this lock, so it either saves before the mark or sees it.
    with locked(folder, "results", wait=True) if kind == RUN else nullcontext():
        write_manifest(folder, kind, {"cleared": True})
    for content in _contents(folder, kind):
        content.unlink()
    path.unlink()
