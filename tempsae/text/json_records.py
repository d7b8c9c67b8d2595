"""JSON Lines and JSON arrays, parsed one record at a time."""

import json
import re
from collections.abc import Iterator

from tempsae import progress
from tempsae.errors import InputError
from tempsae.text import fields
from tempsae.text.streams import BLOCK, take

_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_CONTENT = re.compile(r"[^\s,\ufeff]")  # files that were joined with cat keep their byte-order marks
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def looks_like_json(start: str) -> bool:
    return bool(_OPENING.match(start))


def read_json(pieces: Iterator[str], field: str, name: str) -> Iterator[str]:
    """The text of each record. A record is an object with the field, or a bare string."""
    warned = False
    for line, record in _Parser(pieces, name).records():
        where = f"{name}, line {line}"
        if isinstance(record, _Object):
            key = fields.choose(field, [key for key, _ in record.pairs], where)
            text = fields.text_of(dict(record.pairs)[key], key, where)
        elif record is None or isinstance(record, str):
            text = record or ""
        else:
            raise InputError(f'{where}: {record!r:.60} is not a record. Write each as {{"{field}": "..."}}.')
        text, halves = (text, 0) if text.isascii() else _SURROGATE.subn("\ufffd", text)
        if halves and not warned:
            warned = True
            progress.warn(f"{where}: half a character (a lone surrogate) is read as U+FFFD, here and below.")
        yield text


class _Object:
    """A JSON object that keeps repeated keys, so that two texts in one record do not pass for one."""

    def __init__(self, pairs: list[tuple[str, object]]) -> None:
        self.pairs = pairs

    def __repr__(self) -> str:
        return repr(dict(self.pairs))


class _Parser:
    """A window on the text. `at` is the position in it, and `line` that position's line in the file."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self.pieces, self.name = pieces, name
        self.text, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_Object)

    def records(self) -> Iterator[tuple[int, object]]:
        in_array = self._next_character() == "["
        self.at += in_array
        while (character := self._next_character()) and not (in_array and character == "]"):
            yield self.line, self._value()
        if in_array:
            if not character:
                raise self._refusal("the array never closes, so the file is truncated. Copy it again.")
            self.at += 1
            if self._next_character():
                raise self._refusal("more follows the array. Write one array, or one object on each line.")

    def _next_character(self) -> str:
        """Move to the next character that is not a separator, and return it; at the end, nothing."""
        while not (found := _CONTENT.search(self.text, self.at)):
            self._move(len(self.text))
            if not self._extend():
                return ""
        self._move(found.start())
        return found[0]

    def _value(self) -> object:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # Only a fault in the window's last token can be mended by reading on.
                unfinished = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if unfinished and len(self.text) - self.at > fields.RECORD_CHARACTERS:
                    raise fields.too_long(f"{self.name}, line {self.line}") from None
                if not (unfinished and self._extend()):
                    near = self.text[max(self.at, error.pos - 20) : error.pos + 20]
                    raise self._refusal(
                        f"the record that starts here is not valid JSON ({error.msg.removesuffix(' at')}, "
                        f"near {near!r}). Correct or remove it."
                    ) from None
            except (RecursionError, ValueError) as error:
                raise self._refusal(f"the record is too deep or too large ({error}). Remove it.") from None
            else:
                if end - self.at > fields.RECORD_CHARACTERS:
                    raise fields.too_long(f"{self.name}, line {self.line}")
                self._move(end)
                return value

    def _move(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def _extend(self) -> bool:
        """Double what is left of the window, so that a long record is parsed only a few times."""
        more = "".join(take(self.pieces, max(BLOCK, len(self.text) - self.at)))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self.name}, line {self.line}: {problem}")
