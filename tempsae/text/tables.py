"""CSV and its relatives. The header is the row that names the wanted fields, and it shows the delimiter."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.text import records
from tempsae.text.fields import Fields
from tempsae.text.streams import take

_LONGEST_CELL = 1 << 28  # characters
_TITLE_LINES = 20
_SHORT_TITLE = 3  # lines
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, where a comma is part of the text
FENCE = "```"
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')


class HeaderRow(NamedTuple):
    line: int  # from 1
    delimiter: str
    names: list[str]


def looks_like_table(lines: Sequence[str], fields: Fields) -> bool:
    """Whether a file that is not named as a table starts as one, perhaps under a short title."""
    found = headers(lines, fields.text)
    if found and found[0].names == [fields.text]:
        return True
    for row, below in pairwise([*found, None][: _SHORT_TITLE + 2]):
        if row and _is_bare_header(row, lines) and fields.are_among(row.names):
            return row is found[0] or (below is not None and row.delimiter in lines[below.line - 1])
    # With no column of that name, only an even grid of tabs is sure not to be prose.
    tabs = {lines[row.line - 1].count("\t") for row in found}
    return (
        len(found) > 2 and len(tabs) == 1 and 0 not in tabs and all(found[0].names) and _is_bare_header(found[0], lines)
    )


def _is_bare_header(row: HeaderRow, lines: Sequence[str]) -> bool:
    """Several short names, with no space after a comma as prose has."""
    is_short = all(re.fullmatch(r"[^=\"'<>{}]{0,60}", name) for name in row.names)
    return len(row.names) > 1 and is_short and row.delimiter + " " not in lines[row.line - 1]


def read_table(lines: Iterator[str], fields: Fields, name: str) -> records.Records:
    """The rows of a table of text."""
    start = take(lines, 100_000)
    if not any(map(_has_content, start)):
        return
    header = _text_header(start, fields, name)
    fields.columns(header.names, f"{name}, line {header.line}")
    above, below = start[: header.line - 1], start[header.line :]
    if any(_has_content(line) and not line.startswith("sep=") for line in above):
        progress.warn(f"{name}: line {header.line} is the header, so what is above it is skipped.")
    fenced = any(line.startswith(FENCE) for line in above)  # as when copied from Markdown
    spaced = header.delimiter + " " in start[header.line - 1]
    for where, row in rows(chain(below, lines), header, name, spaced, _is_quoted(below, header)):
        if fenced and _names(row) == [FENCE]:
            continue
        if len(row) < len(header.names):
            raise _wrong_width(row, header, where)
        yield where, dict(zip(header.names, row, strict=False))


def rows(
    lines: Iterator[str], header: HeaderRow, name: str, spaced: bool = True, quoted: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """The rows below a header, each with its place. Blank ones, and the header again in joined files, are left out."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, quoting=quoting, strict=True)
    while True:
        where = f"{name}, line {header.line + reader.line_num + 1}"
        limit = csv.field_size_limit(_LONGEST_CELL)  # the whole process shares it, so it is put back
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{where}: the row's quotes do not pair up, so it is not valid CSV ({error}). "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        if any(map(str.strip, row[len(header.names) :])):
            raise _wrong_width(row, header, where)
        if any(map(str.strip, row)) and _names(row) != header.names:
            yield where, row


def headers(lines: Sequence[str], *fields: str) -> list[HeaderRow]:
    """Each of the first lines, read as a header with a delimiter that sets `fields` apart, if any does."""
    found = []
    for number, line in [pair for pair in enumerate(lines, 1) if _has_content(pair[1])][: _TITLE_LINES + 1]:
        ways = [HeaderRow(number, mark, _split(line, mark)) for mark in (_commonest_delimiter(line), *_DELIMITERS)]
        found.append(next((way for way in ways if all(records.matches(f, way.names) for f in fields)), ways[0]))
    return found


def _text_header(lines: list[str], fields: Fields, name: str) -> HeaderRow:
    """The first row that names the field, unless a row above it is wide enough to be the header."""
    found = headers(lines, fields.text)
    for index, row in enumerate(found):
        if fields.are_among(row.names):
            if not _only_titles(found[:index], row, lines):
                break
            below = found[min(index + 1, len(found) - 1)]
            is_title = len(row.names) == 1 and _is_bare_header(below, lines) and fields.are_among(below.names)
            return below if is_title else row
    first = next((row for row in found[:5] if _is_bare_header(row, lines)), found[0])
    raise fields.missing(first.names, f"{name}, line {first.line}")


def _only_titles(above: list[HeaderRow], header: HeaderRow, lines: list[str]) -> bool:
    """Whether the rows above are narrower than the header, or are a block of notes set apart from it."""
    width = sum(map(bool, header.names))
    if width == 1:
        return all(len(row.names) == 1 or " " in row.names[0] for row in above)
    widths = [sum(map(bool, _split(lines[row.line - 1], header.delimiter))) for row in above]
    set_apart = not above or above[-1].line < header.line - 1
    return max(widths, default=0) < width or (set_apart and " " not in lines[header.line - 1])


def _is_quoted(lines: list[str], header: HeaderRow) -> bool:
    """Tab-separated files often are not: every line is a whole row, and quotes open but do not close."""
    cells = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    return (
        header.delimiter != "\t"
        or any(len(row) != len(header.names) for row in cells)
        or all(_QUOTED.fullmatch(cell) for row in cells for cell in row if cell.startswith('"'))
    )


def _wrong_width(row: list[str], header: HeaderRow, where: str) -> InputError:
    return InputError(
        f"{where}: the header has {len(header.names)} columns, but this row has {len(row)}. Put quotes around "
        f"a cell that holds {header.delimiter!r} or a line break, and remove rows that are not data."
    )


def _commonest_delimiter(line: str) -> str:
    commonest = max(_DELIMITERS, key=line.count)
    return commonest if commonest in line else _NO_DELIMITER


def _split(line: str, delimiter: str) -> list[str]:
    return _names(next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)))


def _names(cells: list[str]) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _has_content(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + ' \n"'))
