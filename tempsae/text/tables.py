"""CSV and its relatives. The header is the row that names the text field, and it shows the delimiter."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from tempsae import progress
from tempsae.errors import InputError
from tempsae.text import fields
from tempsae.text.streams import take

TITLE_LINES = 20
DELIMITERS = ",;\t|"

_FENCE = "```"
_NO_DELIMITER = "\x1f"  # for a single column, where a comma is part of the text
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')


@dataclass(frozen=True)
class _Header:
    index: int  # of its line, from 0
    delimiter: str
    names: list[str]


def looks_like_table(start: str, field: str) -> bool:
    """Whether the first line is several bare column names, with the text field among them."""
    first = start.partition("\n")[0]
    names = split_names(first, _delimiter(first))
    return " " not in first and len(names) > 1 and bool(fields.matches(field, names))


def read_table(pieces: Iterator[str], field: str, name: str) -> Iterator[str]:
    """The text cell of each row."""
    lines = _whole_lines(pieces, name)
    start = take(lines, 100_000)
    if not any(map(_has_content, start)):
        start += take(filter(_has_content, lines), 1)
        if not any(map(_has_content, start)):
            return
    header = _find_header(start, field, name)
    column = header.names.index(fields.choose(field, header.names, f"{name}, line {header.index + 1}"))
    if any(_has_content(line) and not line.startswith("sep=") for line in start[: header.index]):
        progress.warn(f"{name}: line {header.index + 1} is the header, so what is above it is skipped.")

    # The limit is shared by the whole process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), fields.RECORD_CHARACTERS))
    body = start[header.index + 1 :]
    reader = csv.reader(
        chain(body, lines),
        delimiter=header.delimiter,
        skipinitialspace=header.delimiter + " " in start[header.index],
        quoting=csv.QUOTE_NONE if _quotes_are_text(body, header) else csv.QUOTE_MINIMAL,
        strict=True,
    )
    width = len(header.names)
    fenced = any(line.startswith(_FENCE) for line in start[: header.index])  # as when copied from Markdown
    while True:
        where = f"{name}, line {header.index + reader.line_num + 2}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise fields.too_long(where) from None
            raise InputError(
                f"{where}: the row's quotes do not pair up ({error}). "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None
        if row is None:
            return
        if not any(map(str.strip, row)) or names_of(row) == header.names:  # joined files repeat the header
            continue
        if fenced and names_of(row) == [_FENCE]:
            continue
        if len(row) < width or any(map(str.strip, row[width:])):
            raise InputError(
                f"{where}: the header has {width} columns, but this row has {len(row)}. Put quotes around "
                f"a cell that holds {header.delimiter!r} or a line break, and remove rows that are not data."
            )
        if len(row[column]) > fields.RECORD_CHARACTERS:
            raise fields.too_long(where)
        yield row[column]


def _whole_lines(pieces: Iterator[str], name: str) -> Iterator[str]:
    line, number = "", 1
    for piece in pieces:
        line += piece
        if len(line) > fields.RECORD_CHARACTERS:
            raise fields.too_long(f"{name}, line {number}")
        if line[-1] == "\n":
            yield line
            line, number = "", number + 1
    if line:
        yield line


def _find_header(lines: list[str], field: str, name: str) -> _Header:
    """The first row that names the field, unless a row above it is wide enough to be the header."""
    filled = [index for index, line in enumerate(lines) if _has_content(line)][: TITLE_LINES + 1]
    rows = [_as_header(index, lines[index], field) for index in filled]
    for position, row in enumerate(rows):
        if not fields.matches(field, row.names):
            continue
        if not _only_titles(rows[:position], row, lines):
            break
        below = rows[min(position + 1, len(rows) - 1)]
        is_title = len(row.names) == 1 and looks_like_table(lines[below.index], field)
        return below if is_title else row
    first = next((row for row in rows[:5] if len(row.names) > 1 and " " not in row.names[0]), rows[0])
    raise fields.missing(field, first.names, f"{name}, line {first.index + 1}")


def _only_titles(above: list[_Header], header: _Header, lines: list[str]) -> bool:
    """Whether the rows above are narrower than the header, or are a block of notes set apart from it."""
    width = sum(map(bool, header.names))
    if width == 1:
        return all(len(row.names) == 1 or " " in row.names[0] for row in above)
    widths = [sum(map(bool, split_names(lines[row.index], header.delimiter))) for row in above]
    set_apart = not above or above[-1].index < header.index - 1
    return max(widths, default=0) < width or (set_apart and " " not in lines[header.index])


def _as_header(index: int, line: str, field: str) -> _Header:
    likely = _delimiter(line)
    fitting = (d for d in (likely, *DELIMITERS) if fields.matches(field, split_names(line, d)))
    delimiter = next(fitting, likely)
    return _Header(index, delimiter, split_names(line, delimiter))


def _delimiter(line: str) -> str:
    commonest = max(DELIMITERS, key=line.count)
    return commonest if commonest in line else _NO_DELIMITER


def split_names(line: str, delimiter: str) -> list[str]:
    return names_of(next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)))


def names_of(cells: list[str]) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _has_content(line: str) -> bool:
    return bool(line.strip(DELIMITERS + ' \n"'))


def _quotes_are_text(lines: list[str], header: _Header) -> bool:
    """Tab-separated files often have no quoting: every line is a whole row, and quotes open but not close."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    return (
        header.delimiter == "\t"
        and all(len(row) == len(header.names) for row in rows)
        and any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for row in rows for cell in row)
    )
