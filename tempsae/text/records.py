"""What all record formats share: finding the text field, and checking its value."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tempsae import progress
from tempsae.errors import InputError

DEFAULT_FIELD = "text"
RECORD_CHARACTERS = 16_000_000

#: Each record with its place, such as "a.csv, line 7".
Records = Iterator[tuple[str, dict[str, Any]]]

_REPEATED = object()
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def record_of(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Marks a name that comes twice, so that two texts in one record do not pass for one."""
    record: dict[str, Any] = {}
    for name, value in pairs:
        record[name] = _REPEATED if name in record else value
    return record


def texts(records: Records, field: str) -> Iterator[str]:
    """The text of each record. Null is empty, and so is NaN, which pandas writes for it."""
    warned = False
    for where, record in records:
        name = choose(field, record, where)
        text = record[name]
        if text is None or (isinstance(text, float) and math.isnan(text)):
            continue
        if text is _REPEATED:
            raise _ambiguous([name, name], where)
        if not isinstance(text, str):
            raise InputError(
                f"{where}: the field {name!r} holds {text!r:.60}, which is not a string. "
                "Name a field of strings with --text-field, or correct the record."
            )
        text, halves = (text, 0) if text.isascii() else _SURROGATE.subn("\ufffd", text)
        if halves and not warned:
            warned = True
            progress.warn(f"{where}: half a character (a lone surrogate) is read as U+FFFD, here and below.")
        yield text


def matches(field: str, names: Collection[str]) -> list[str]:
    """The names that spell `field`, or failing that, those that do apart from case and padding."""
    exact = [name for name in names if name == field]
    return exact or [name for name in names if name.strip().casefold() == field.strip().casefold()]


def choose(field: str, names: Collection[str], where: str) -> str:
    """The one name that stands for `field`."""
    found = matches(field, names)
    if len(found) != 1:
        raise _ambiguous(found, where) if found else missing(field, names, where)
    return found[0]


def _ambiguous(names: list[str], where: str) -> InputError:
    return InputError(
        f"{where}: {' and '.join(map(repr, names))} could each be the text. "
        "Give the exact name with --text-field, or rename one."
    )


def missing(field: str, names: Collection[str], where: str) -> InputError:
    listed = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return InputError(
        f"{where}: there is no field {field!r}. The fields are: {listed}{more}. "
        "Name the one that holds the text with --text-field."
    )


def check_length(characters: int, where: str) -> None:
    if characters > RECORD_CHARACTERS:
        raise InputError(
            f"{where}: the record is over the limit of {RECORD_CHARACTERS:,} characters. "
            "Split it into several records, or save it as a plain text file, which may be of any size."
        )
