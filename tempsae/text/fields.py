"""What all record formats share: finding the text field, and checking its value."""

import math
from collections.abc import Collection

from tempsae.errors import InputError

DEFAULT_FIELD = "text"
RECORD_CHARACTERS = 16_000_000


def matches(field: str, names: Collection[str]) -> list[str]:
    """The names that spell `field`, or failing that, those that do apart from case and padding."""
    exact = [name for name in names if name == field]
    return exact or [name for name in names if name.strip().casefold() == field.strip().casefold()]


def choose(field: str, names: Collection[str], where: str) -> str:
    """The one name that stands for `field`."""
    found = matches(field, names)
    if not found:
        raise missing(field, names, where)
    if len(found) > 1:
        raise InputError(
            f"{where}: {' and '.join(map(repr, found))} could each be the text. "
            "Give the exact name with --text-field, or rename one."
        )
    return found[0]


def missing(field: str, names: Collection[str], where: str) -> InputError:
    listed = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return InputError(
        f"{where}: there is no field {field!r}. The fields are: {listed}{more}. "
        "Name the one that holds the text with --text-field."
    )


def text_of(value: object, field: str, where: str) -> str:
    """A field's value as text. Null is empty, and so is NaN, which pandas writes for it."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    raise InputError(
        f"{where}: the field {field!r} holds {value!r:.60}, which is not a string. "
        "Name a field of strings with --text-field, or correct the record."
    )


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: the record is over the limit of {RECORD_CHARACTERS:,} characters. "
        "Split it into several records, or save it as a plain text file, which may be of any size."
    )
