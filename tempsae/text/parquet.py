"""Parquet, read a few rows of one column at a time."""

from collections.abc import Iterator
from typing import IO

from tempsae.errors import InputError
from tempsae.text import fields


def read_parquet(file: IO[bytes], field: str, name: str) -> Iterator[tuple[str, float]]:
    """The text of each row, with the share of the rows read so far."""
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        column = fields.choose(field, table.schema_arrow.names, name)
        rows = table.metadata.num_rows
        for batch in table.iter_batches(batch_size=64, columns=[column], use_threads=False):
            for cell in batch.column(0):
                row += 1
                value = cell.as_py()
                where = f"{name}, row {row}"
                text = fields.text_of(value.decode() if isinstance(value, bytes) else value, column, where)
                if len(text) > fields.RECORD_CHARACTERS:
                    raise fields.too_long(where)
                yield text, row / rows
    except UnicodeDecodeError as error:
        raise InputError(f"{name}, row {row}: the text is not valid UTF-8. Write it again as UTF-8.") from error
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{name} is not a whole Parquet file ({str(error).strip()}). Copy or download it again."
        ) from error
