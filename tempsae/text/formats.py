"""Choosing the reader for a file or a stream, by its suffix and then by how it starts."""

import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tempsae.base.errors import InputError
from tempsae.text import json_records, records, streams, tables
from tempsae.text.documents import Document
from tempsae.text.fields import Fields
from tempsae.text.plain import read_plain

_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_PARQUET = b"PAR1\x15"  # the magic number, then the first field of a page or the footer
_NAME_THE_ENCODING = "Unless it is damaged, name the encoding that it was saved in, such as --encoding cp1252."


class Reader:
    """Reads one file or stream."""

    def __init__(self, name: str, fields: Fields, encoding: str | None) -> None:
        self.name, self.fields, self.encoding = name, fields, encoding
        self._share_of_rows = 0.0  # that have been read, in a Parquet file

    def file(self) -> Iterator[Document]:
        """The documents of the file called `name`."""
        with streams.opened(Path(self.name)) as file:
            yield from self.stream(file)

    def size(self, enough: int) -> float:
        """The file's bytes of text, estimated from this many at its start."""
        text = used = 0
        with streams.opened(Path(self.name)) as file:
            for document in self.stream(file):
                text += document.size
                if text >= enough and self._share_of_rows:
                    return text / self._share_of_rows
                if text >= enough and 0 < used < file.tell():  # it reads ahead, and has just used up what it had
                    return text * os.fstat(file.fileno()).st_size / used
                used = file.tell()
        return text

    def stream(self, file: io.BufferedReader) -> Iterator[Document]:
        if self.name.lower().endswith(_WORKBOOKS):
            raise InputError(f"{self.name} is a spreadsheet. Save it as CSV (in Excel, CSV UTF-8), and give that file.")
        if file.peek().startswith(_PARQUET) and file.seekable():
            yield from self.fields.documents(self._parquet(file))
            return
        with streams.decompressed(file, self.name) as stream:
            if declared_format(self.name) == "parquet" or stream.peek().startswith(_PARQUET):
                with tempfile.TemporaryFile() as copy:  # Parquet keeps its index at the end
                    shutil.copyfileobj(stream, copy)
                    yield from self.fields.documents(self._parquet(copy))
            else:
                yield from self._text(stream)

    def _text(self, stream: streams.ByteStream) -> Iterator[Document]:
        if streams.is_binary(stream, self.encoding):
            raise InputError(
                f"{self.name} holds binary data, not text. Give text, JSON Lines, CSV or Parquet. "
                "If it is UTF-16 with no byte-order mark, add --encoding utf-16-le."
            )

        def lines(longest: int = -1) -> Iterator[str]:
            return streams.lines(stream, self.name, self.encoding, _NAME_THE_ENCODING, longest)

        kind, field, head = declared_format(self.name), self.fields.text, streams.head(stream, self.encoding)
        if kind == "json" or (not kind and json_records.looks_like_json(head)):
            pieces = lines(streams.BLOCK if json_records.is_spread_out(head) else -1)
            return self.fields.documents(json_records.read_json(pieces, head, field, self.name))
        if kind == "table" or tables.looks_like_table(head.splitlines(), self.fields):
            return self.fields.documents(tables.read_table(lines(), self.fields, self.name))
        if self.fields.group and head.strip():
            raise InputError(
                f"{self.name} is plain text, so it has no field {self.fields.group!r}. Leave the file out, or "
                "drop --group-field, which needs records: JSON Lines, CSV, Parquet or a data set."
            )
        return (Document(text, f"{self.name}, from line {line}") for line, text in read_plain(lines(streams.BLOCK)))

    def _parquet(self, file: IO[bytes]) -> records.Records:
        import pyarrow.parquet

        row = 0
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = self.fields.columns(table.schema_arrow.names, self.name)
            about = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = about.get("info", {}).get("features")
            for batch in table.iter_batches(batch_size=64, columns=columns, use_threads=False):
                for record in batch.to_pylist(maps_as_pydicts="lossy"):
                    row += 1
                    self._share_of_rows = row / table.metadata.num_rows
                    for key, value in record.items():
                        if isinstance(value, bytes):
                            record[key] = value.decode(self.encoding or "utf-8")
                    yield f"{self.name}, row {row}", records.from_arrow(record, features)
        except UnicodeDecodeError as error:
            raise InputError(f"{self.name}, near row {row}: the text is not valid. {_NAME_THE_ENCODING}") from error
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(
                f"{self.name} is not a whole Parquet file ({str(error).strip()}). Copy or download it again."
            ) from error


def declared_format(name: str) -> str | None:
    bare = re.sub(r"\.(gz|zst|bz2|xz)$", "", name.lower())
    return _SUFFIXES.get(os.path.splitext(bare)[1])


def is_foreign(path: Path, encoding: str | None) -> bool:
    """Whether a file in a folder is binary. One named as records is not, so that damage is reported."""
    if declared_format(path.name):
        return False
    with streams.opened(path) as file, streams.decompressed(file, str(path)) as stream:
        return streams.is_binary(stream, encoding) and not stream.peek().startswith(_PARQUET)
