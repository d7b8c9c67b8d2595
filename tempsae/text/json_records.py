"""JSON Lines and JSON arrays, parsed one record at a time.

The parser is the standard library's, on a moving window: streaming parsers refuse the NaN that Python writes.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tempsae.errors import InputError
from tempsae.text.records import Records, check_length, record_of
from tempsae.text.streams import BLOCK, take

_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files that were joined with cat keep their byte-order marks
_parse = json.JSONDecoder(object_pairs_hook=record_of).raw_decode


def looks_like_json(start: str) -> bool:
    return bool(_OPENING.match(start))


def read_json(lines: Iterator[str], field: str, name: str) -> Records:
    """A bare string or null counts as a record with only `field`."""
    window = _Window(lines, name)
    in_array = window.peek() == "["
    window.at += in_array
    while (character := window.peek()) and not (in_array and character == "]"):
        where, value = window.where, window.value()
        if not isinstance(value, dict | str | None):
            raise InputError(f'{where}: {value!r:.60} is not a record. Write each as {{"{field}": "..."}}.')
        yield where, value if isinstance(value, dict) else {field: value}
    if in_array and not character:
        raise InputError(f"{window.where}: the array never closes, so the file is truncated. Copy it again.")
    window.at += in_array
    if window.peek():
        raise InputError(f"{window.where}: more follows the array. Write one array, or one object on each line.")


class _Window:
    """`at` is the position in `text`, and `line` that position's line in the file."""

    def __init__(self, lines: Iterator[str], name: str) -> None:
        self.lines, self.name = lines, name
        self.text, self.at, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def peek(self) -> str:
        """Move past separators, and return the next character; at the end, nothing."""
        while separators := _SEPARATORS.match(self.text, self.at):
            self._move(separators.end())
            if self.at < len(self.text) or not self._extend():
                break
        return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _parse(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # Only a fault in the window's last token can be mended by reading on.
                if error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16:
                    check_length(len(self.text) - self.at, self.where)
                    if self._extend():
                        continue
                near = self.text[max(self.at, error.pos - 20) : error.pos + 20]
                problem = f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r})"
            except (RecursionError, ValueError) as error:
                problem = f"too deep or too large ({error})"
            raise InputError(f"{self.where}: the record is {problem}. Correct or remove it.")
        check_length(end - self.at, self.where)
        self._move(end)
        return value

    def _move(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def _extend(self) -> bool:
        """Double what is left of the window, so that a long record is parsed only a few times."""
        if more := "".join(take(self.lines, max(BLOCK, len(self.text) - self.at))):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
