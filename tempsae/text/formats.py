"""Choosing the reader for a file or a stream, by its suffix and then by how it starts."""

import io
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from tempsae.errors import InputError
from tempsae.text import records, streams
from tempsae.text.json_records import looks_like_json, read_json
from tempsae.text.plain import read_plain
from tempsae.text.tables import looks_like_table, read_table

_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_PARQUET = b"PAR1\x15"  # the magic number, then the first field of a page or the footer


class Reader:
    """Reads one file or stream, and notes what it has seen for callers that stop early."""

    def __init__(self, name: str, field: str) -> None:
        self.name, self.field = name, field
        self.has_fields = True
        #: Roughly how much of the file the documents so far came from.
        self.share_read = 0.0
        self._share_of_rows = 0.0

    def file(self) -> Generator[str, None, None]:
        """The texts of the file called `name`, blank ones included."""
        with streams.opened(Path(self.name)) as file:
            size = max(1, os.fstat(file.fileno()).st_size)
            for text in self.stream(file):
                self.share_read = self._share_of_rows or file.tell() / size
                yield text

    def stream(self, file: io.BufferedReader) -> Iterator[str]:
        if file.peek().startswith(_PARQUET) and file.seekable():
            yield from records.texts(self._parquet(file), self.field)
            return
        with streams.decompressed(file, self.name) as stream:
            if declared_format(self.name) == "parquet" or stream.peek().startswith(_PARQUET):
                with tempfile.TemporaryFile() as copy:  # Parquet keeps its index at the end
                    shutil.copyfileobj(stream, copy)
                    yield from records.texts(self._parquet(copy), self.field)
            elif streams.is_binary(stream.peek()):
                raise InputError(
                    f"{self.name} holds binary data, not text. Give text, JSON Lines, CSV or Parquet (plain, .gz or "
                    ".zst). If it is UTF-16 with no byte-order mark, convert it: "
                    + streams.iconv("UTF-16LE", self.name)
                )
            else:
                yield from self._text(streams.lines(stream, self.name))

    def _text(self, lines: Iterator[str]) -> Iterator[str]:
        start = streams.take(lines, 4096)
        kind, lines = declared_format(self.name), chain(start, lines)
        if kind == "json" or (not kind and looks_like_json("".join(start))):
            return records.texts(read_json(lines, self.field, self.name), self.field)
        if kind == "table" or looks_like_table("".join(start), self.field):
            return records.texts(read_table(lines, self.field, self.name), self.field)
        self.has_fields = False
        return read_plain(lines)

    def _parquet(self, file: IO[bytes]) -> records.Records:
        import pyarrow.parquet

        row = 0
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            column = records.choose(self.field, table.schema_arrow.names, self.name)
            rows = table.metadata.num_rows
            for batch in table.iter_batches(batch_size=64, columns=[column], use_threads=False):
                for cell in batch.column(0):
                    row += 1
                    where, self._share_of_rows, value = f"{self.name}, row {row}", row / rows, cell.as_py()
                    value = value.decode() if isinstance(value, bytes) else value
                    records.check_length(len(value) if isinstance(value, str) else 0, where)
                    yield where, {column: value}
        except UnicodeDecodeError as error:
            raise InputError(f"{self.name}, row {row}: the text is not valid UTF-8. Write it as UTF-8.") from error
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(
                f"{self.name} is not a whole Parquet file ({str(error).strip()}). Copy or download it again."
            ) from error


def declared_format(name: str) -> str | None:
    bare = name.lower().removesuffix(".gz").removesuffix(".zst")
    return _SUFFIXES.get(os.path.splitext(bare)[1])


def is_foreign(path: Path) -> bool:
    """Whether a file in a folder is binary. One named as records is not, so that damage is reported."""
    if declared_format(path.name):
        return False
    with streams.opened(path) as file, streams.decompressed(file, str(path)) as stream:
        return streams.is_binary(stream.peek()) and not stream.peek().startswith(_PARQUET)
