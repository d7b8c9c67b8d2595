"""Sources on this machine: files, folders, globs and pipes."""

import os
import sys
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import IO

import xxhash

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.text import paths, streams
from tempsae.text.data_sets import is_saved
from tempsae.text.documents import Document, Source
from tempsae.text.fields import Fields
from tempsae.text.formats import Reader, declared_format, is_foreign

_CHECKED_FILES = 16
_CHECKED_BYTES = 4_000_000  # over all the files checked
_HASHED_BYTES = 1 << 20


def open_files(source: str, fields: Fields, encoding: str | None) -> Source:
    files = [Path(source)] if os.path.isfile(source) else _text_files(source, encoding)

    def documents() -> Iterator[Document]:
        for file in files:
            yield from Reader(str(file), fields, encoding).file()

    identity = {"name": os.path.basename(os.path.abspath(source)), **paths.fingerprint(files)}
    with progress.listen(lambda event: None):  # warnings come when the text is read in earnest
        text_per_byte = _check_starts(files, fields, encoding)
        if not any(documents()):
            raise _empty(source)
    return Source(documents, identity, max(1, round(identity["bytes"] * text_per_byte)))


def open_stdin(fields: Fields, encoding: str | None) -> Source:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("--data - reads standard input, but nothing is piped in. Pipe text, or name a file.")
    return open_pipe(sys.stdin.buffer, "standard input", fields, encoding)


def open_pipe(pipe: IO[bytes], name: str, fields: Fields, encoding: str | None) -> Source:
    """Standard input, or a named pipe such as the shell makes for <(command)."""
    stream = streams.ByteStream(pipe, _HASHED_BYTES)
    identity = {"name": "-", "xxh3": xxhash.xxh3_64_hexdigest(stream.peek())}
    rest = Reader(name, fields, encoding).stream(stream)
    start = streams.take(rest, _CHECKED_BYTES // 4, attrgetter("size"))
    if not start:
        raise _empty(name)
    unread = [chain(start, rest)]

    def documents() -> Iterator[Document]:
        if not unread:
            raise InputError(f"The text from {name} can be read only once. Save it to a file, and name that.")
        return unread.pop()

    return Source(documents, identity, None, piped=True)


def _text_files(source: str, encoding: str | None) -> list[Path]:
    files = paths.expand(source)
    if saved := next((file.parent for file in files if file.name == "state.json" and is_saved(file.parent)), None):
        raise InputError(f"{source} holds {saved}, a data set from save_to_disk. Give each such folder its own --data.")
    skipped = dict.fromkeys(file for file in files if is_foreign(file, encoding))
    if len(skipped) == len(files):
        raise InputError(f"{source} has only binary files. Give text, JSON Lines, CSV or Parquet.")
    if skipped:
        names = ", ".join(file.name for file in list(skipped)[:3]) + (", ..." if len(skipped) > 3 else "")
        progress.warn(f"Skipped {len(skipped)} binary file{'s' * (len(skipped) > 1)} in {source}: {names}")
    return [file for file in files if file not in skipped]


def _check_starts(files: list[Path], fields: Fields, encoding: str | None) -> float:
    """Read the start of a few files of each format, to meet faults early. Returns bytes of text for each one stored."""
    by_format: dict[str | None, list[Path]] = {}
    for file in files:
        by_format.setdefault(declared_format(file.name), []).append(file)
    text, stored = 0.0, 0
    for group in by_format.values():
        chosen = paths.evenly(group, _CHECKED_FILES)
        for file in chosen:
            weight = len(group) / len(chosen)
            text += weight * Reader(str(file), fields, encoding).size(_CHECKED_BYTES // len(chosen))
            stored += round(weight * file.stat().st_size)
    return text / stored if text else 1.0


def _empty(name: str) -> InputError:
    return InputError(f"There is no text in {name}: it is empty or blank. Give --data a source with text.")
