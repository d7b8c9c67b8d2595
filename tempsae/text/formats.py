"""Choosing the reader for a file or a stream, by its suffix and then by how it starts."""

import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

from tempsae.errors import InputError
from tempsae.text import streams
from tempsae.text.json_records import looks_like_json, read_json
from tempsae.text.parquet import read_parquet
from tempsae.text.plain import read_plain
from tempsae.text.tables import looks_like_table, read_table

_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_HEAD = 4096


class Reader:
    """Reads one file or stream, and notes what it has seen for callers that stop early."""

    def __init__(self, name: str, field: str) -> None:
        self.name, self.field = name, field
        self.has_fields = False
        self._share_of_bytes = 0.0
        self._share_of_rows: float | None = None

    @property
    def share_read(self) -> float:
        """Roughly how much of the file the documents so far came from."""
        return self._share_of_rows or self._share_of_bytes

    def file(self) -> Generator[str, None, None]:
        """The texts of the file called `name`, blank ones included."""
        with opened(Path(self.name)) as file:
            size = max(1, os.fstat(file.fileno()).st_size)
            seekable = None if streams.is_compressed(file.read(4)) else file
            file.seek(0)
            for text in self.stream(streams.blocks(file), seekable):
                self._share_of_bytes = file.tell() / size
                yield text

    def stream(self, chunks: streams.Chunks, seekable: IO[bytes] | None = None) -> Iterator[str]:
        """The texts in these bytes. `seekable` is a file that holds the same, uncompressed."""
        head, chunks = streams.peek(streams.decompressed(chunks, self.name), _HEAD)
        kind = declared_format(self.name)
        if kind == "parquet" or _is_parquet(head):
            self.has_fields = True
            yield from self._parquet(chunks, seekable)
            return
        if streams.is_binary(head):
            raise InputError(
                f"{self.name} holds binary data, not text. Give text, JSON Lines, CSV or Parquet (plain, .gz "
                "or .zst). If it is UTF-16 with no byte-order mark, convert it: " + streams.iconv("UTF-16LE", self.name)
            )
        pieces = streams.pieces(chunks, self.name)
        start = streams.take(pieces, _HEAD)
        pieces = chain(start, pieces)
        kind = kind or self._format_shown("".join(start))
        self.has_fields = kind is not None
        if kind is None:
            yield from read_plain(pieces)
        else:
            yield from (read_json if kind == "json" else read_table)(pieces, self.field, self.name)

    def _format_shown(self, start: str) -> str | None:
        if looks_like_json(start):
            return "json"
        return "table" if looks_like_table(start, self.field) else None

    def _parquet(self, chunks: streams.Chunks, seekable: IO[bytes] | None) -> Iterator[str]:
        if seekable is None:  # Parquet keeps its index at the end
            with tempfile.TemporaryFile() as copy:
                copy.writelines(chunks)
                yield from self._parquet(chunks, copy)
            return
        for text, share in read_parquet(seekable, self.field, self.name):
            self._share_of_rows = share
            yield text


def declared_format(name: str) -> str | None:
    bare = name.lower().removesuffix(".gz").removesuffix(".zst")
    return _SUFFIXES.get(os.path.splitext(bare)[1])


def is_foreign(path: Path) -> bool:
    """Whether a file in a folder is binary. One named as records is not, so that damage is reported."""
    if declared_format(path.name):
        return False
    with opened(path) as file:
        head, _ = streams.peek(streams.decompressed(streams.blocks(file), str(path)), _HEAD)
    return streams.is_binary(head) and not _is_parquet(head)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise unreadable(error) from error
    with file:
        yield file


def unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions.")


def _is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")  # the magic number, then the first field of a page or the footer
