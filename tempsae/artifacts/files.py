"""The one way that a file is written (whole or not at all), and the checked ways to read one."""

import errno
import json
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
import xxhash

from tempsae.base.errors import InputError, TempsaeError

PARTIAL_SUFFIX = ".tempsae-partial"
SEAL = "checksum"  # the array in which a file holds its own
_ABANDONED_AFTER = 6 * 3600  # seconds in which nothing was added to a partial file

T = TypeVar("T")


class Checksum(msgspec.Struct):
    """A file's size and checksum, as manifests record them."""

    bytes: int
    xxh128: str


def write_bytes(path: Path, *parts: bytes | memoryview) -> Checksum:
    """Replace `path` atomically: a reader, or a crash, sees the old content or the new."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            try:
                os.replace(partial, path)
            except FileNotFoundError:  # another writer of `path` finished first, and took this for abandoned
                path.stat()
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise write_failure(path, error) from error
    _remove_abandoned(path)
    return _checksum(parts)


def _remove_abandoned(written: Path) -> None:
    """What killed writers left beside a file: their attempts at the same file, and old ones at any other."""
    with suppress(OSError):
        for partial in written.parent.glob(f".*{PARTIAL_SUFFIX}"):
            target = partial.name[1:].rsplit(".", 2)[0]
            if target == written.name or time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink(missing_ok=True)


def write_failure(path: Path, error: OSError) -> TempsaeError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return TempsaeError(
            f"The disk is full, or over its limit: {path} could not be written ({error.strerror}). "
            "Everything written before is kept, the last good checkpoint or shard included. "
            "Free some space and run the same command again."
        )
    return InputError(
        f"{path} cannot be written: {error.strerror}. Make its folder writable, or work in another place."
    )


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> Checksum:
    """The bytes that `safetensors.numpy.save` gives. It would hold Python's lock to copy them, and stall training."""
    empty = safetensors.numpy.save({name: np.empty(0, array.dtype) for name, array in arrays.items()})
    header, parts, end = json.loads(empty[8:]), [], 0
    for name, entry in header.items():
        array = np.asarray(arrays[name], arrays[name].dtype.newbyteorder("<"))
        entry.update(shape=array.shape, data_offsets=[end, end + array.nbytes])
        end += array.nbytes
        parts.append(array.ravel().view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return write_bytes(path, len(text).to_bytes(8, "little"), text, *parts)


def write_json(path: Path, value: Any) -> Checksum:
    return write_bytes(path, (to_json(value, indent=1) + "\n").encode())


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with records as objects and paths as strings."""
    return json.dumps(value, indent=indent, allow_nan=False, default=_plain)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return value.item() if isinstance(value, np.generic) else os.fspath(value)


def fingerprint(value: Any) -> str:
    """A short stable name for a JSON value."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=_plain).encode())


def without_defaults(record: Any) -> dict[str, Any]:
    """A dataclass's part in an identity. A field that is added with a default changes it only once it is set."""
    return {f.name: value for f in fields(record) if (value := getattr(record, f.name)) != f.default}


def inside(folder: Path, name: str) -> Path:
    """The file `name` of an artifact, refused if the name or a link leads out of its folder."""
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{name!r} leads out of {folder}, so it is not used. Put the file itself in the folder.")
    return path


def damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged: {how}. Restore it from a copy, or make it again with --overwrite.")


def check_size(path: Path, checksum: Checksum) -> None:
    if not path.is_file():
        raise damaged(path, "it is missing")
    if (size := path.stat().st_size) != checksum.bytes:
        raise damaged(path, f"it has {size:,} bytes where {checksum.bytes:,} were written")


def checksum_of(path: Path) -> Checksum:
    with open(path, "rb") as file:
        return _checksum(iter(lambda: file.read(1 << 20), b""))


def _checksum(parts: Iterable[bytes | memoryview]) -> Checksum:
    digest, size = xxhash.xxh3_128(), 0
    for part in parts:
        digest.update(part)
        size += len(part)
    return Checksum(size, digest.hexdigest())


def check_content(path: Path, checksum: Checksum) -> None:
    check_size(path, checksum)
    if checksum_of(path).xxh128 != checksum.xxh128:
        raise damaged(path, "its checksum differs from the one recorded, so it was altered")


def read_arrays(path: Path, checksum: Checksum | None = None) -> dict[str, np.ndarray]:
    if checksum is not None:
        check_content(path, checksum)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise damaged(path, f"it is not a safetensors file ({error})") from error


def write_sealed(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """With its own checksum, for unfinished work, which no manifest records."""
    write_arrays(path, {**arrays, SEAL: _seal(arrays)})


def read_sealed(path: Path) -> dict[str, np.ndarray]:
    arrays = read_arrays(path)
    if not np.array_equal(arrays.pop(SEAL, ()), _seal(arrays)):
        raise damaged(path, "its content differs from its checksum")
    return arrays


def _seal(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = xxhash.xxh3_128()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(arrays[name]).ravel().view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def read_named(path: Path, *names: str) -> list[np.ndarray]:
    """Just these arrays of a file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return [file.get_tensor(name) for name in names]
    except safetensors.SafetensorError as error:
        raise damaged(path, f"it is not the safetensors file expected ({error})") from error


def read_record(path: Path, kind: type[T]) -> T:
    """A JSON file as a dataclass or a Struct, with the type of every field checked."""
    try:
        plain = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from error
    return as_record(plain, kind, path)


def as_record(plain: Any, kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise damaged(path, f"it does not hold what tempsae wrote ({error})") from error
