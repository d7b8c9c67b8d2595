"""Sources on this machine: files, folders, globs and pipes."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import IO

import xxhash

from tempsae import progress
from tempsae.errors import InputError
from tempsae.text import paths, streams
from tempsae.text.formats import Reader, declared_format, is_foreign
from tempsae.text.resolved import Source

_CHECKED_FILES = 16
_CHECKED_CHARACTERS = 4_000_000  # over all the files checked
_HASHED_BYTES = 1 << 20


def open_files(source: str, field: str) -> Source:
    files = [Path(source)] if os.path.isfile(source) else _without_binaries(paths.expand(source), source)

    def texts() -> Iterator[str]:
        for file in files:
            yield from Reader(str(file), field).file()

    identity = {"name": os.path.basename(os.path.abspath(source)), **paths.fingerprint(files)}
    with progress.listen(lambda event: None):  # warnings come when the text is read in earnest
        text_per_byte, has_fields = _check_starts(files, field)
        if not any(map(str.strip, texts())):
            raise _empty(source)
    return Source(texts, identity, max(1, round(identity["bytes"] * text_per_byte)), has_fields)


def open_stdin(field: str) -> Source:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("--data - reads standard input, but nothing is piped in. Pipe text, or name a file.")
    return open_pipe(sys.stdin.buffer, "standard input", field)


def open_pipe(pipe: IO[bytes], name: str, field: str) -> Source:
    """Standard input, or a named pipe such as the shell makes for <(command)."""
    stream = streams.Stream(pipe, _HASHED_BYTES)
    identity = {"name": "-", "xxh3": xxhash.xxh3_64_hexdigest(stream.peek())}
    reader = Reader(name, field)
    rest = filter(str.strip, reader.stream(stream))
    start = streams.take(rest, _CHECKED_CHARACTERS // 4)
    if not start:
        raise _empty(name)
    unread = [chain(start, rest)]

    def texts() -> Iterator[str]:
        if not unread:
            raise InputError(f"The text from {name} can be read only once. Save it to a file, and name that.")
        return unread.pop()

    return Source(texts, identity, None, reader.has_fields, piped=True)


def _without_binaries(files: list[Path], source: str) -> list[Path]:
    skipped = dict.fromkeys(filter(is_foreign, files))
    if len(skipped) == len(files):
        raise InputError(f"{source} has only binary files. Give text, JSON Lines, CSV or Parquet.")
    if skipped:
        names = ", ".join(file.name for file in list(skipped)[:3]) + (", ..." if len(skipped) > 3 else "")
        progress.warn(f"Skipped {len(skipped)} binary file{'s' * (len(skipped) > 1)} in {source}: {names}")
    return [file for file in files if file not in skipped]


def _check_starts(files: list[Path], field: str) -> tuple[float, bool]:
    """Read the start of a few files of each format, to meet faults early.

    Returns the bytes of text for each byte stored, and whether any file has fields.
    """
    by_format: dict[str | None, list[Path]] = {}
    for file in files:
        by_format.setdefault(declared_format(file.name), []).append(file)
    text, stored, has_fields = 0.0, 0, False
    for group in by_format.values():
        chosen = paths.evenly(group, _CHECKED_FILES)
        for file in chosen:
            reader = Reader(str(file), field)
            with closing(reader.file()) as texts:
                start = streams.take(texts, _CHECKED_CHARACTERS // len(chosen))
            weight = len(group) / len(chosen)
            text += weight * sum(len(part.encode()) for part in start) / (reader.share_read or 1)
            stored += round(weight * file.stat().st_size)
            has_fields |= reader.has_fields
    return text / stored if text else 1.0, has_fields


def _empty(name: str) -> InputError:
    return InputError(f"There is no text in {name}: it is empty or blank. Give --data a source with text.")
