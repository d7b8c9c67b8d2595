"""From stored bytes to lines of text, in bounded memory."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from xopen import xopen

from tempsae.base.chunks import chunked
from tempsae.base.errors import InputError, TempsaeError

T = TypeVar("T")

BLOCK = 1 << 16

_CONTROLS = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f]")


class ByteStream(io.BufferedReader):
    """Buffers a buffered file again, so that `peek` fills up even from a slow pipe. Its owner closes the file."""

    def __init__(self, file: Any, peeked: int = BLOCK) -> None:
        super().__init__(file, peeked)

    def close(self) -> None:
        pass


def opened(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise unreadable(error) from error


def unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions.")


@contextmanager
def decompressed(file: io.BufferedReader, name: str) -> Iterator[ByteStream]:
    try:
        yield ByteStream(xopen(file, "rb", threads=0))
    except (TempsaeError, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise InputError(f"{name} is truncated or damaged ({error}). Copy or download it again.") from error


def head(stream: ByteStream, encoding: str | None) -> str:
    """Roughly the start of the text, which stays unread."""
    return stream.peek().decode(encoding or json.detect_encoding(stream.peek()), "replace").removeprefix("\ufeff")


def is_binary(stream: ByteStream, encoding: str | None) -> bool:
    start = head(stream, encoding or ("latin-1" if b"\0" in stream.peek()[:2] else None))[:4096]
    return len(_CONTROLS.findall(start)) > max(1, len(start) / 50) or "\0" in start[:4] or start.startswith("%PDF-")


def lines(stream: ByteStream, name: str, encoding: str | None, remedy: str, longest: int = -1) -> Iterator[str]:
    """With every kind of line end as LF. A line of over `longest` characters comes in pieces."""
    text = io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek()))
    line = 1
    try:
        piece = text.readline(longest).removeprefix("\ufeff")
        while piece:
            line += piece[-1] == "\n"
            yield piece
            piece = text.readline(longest)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        byte, shown = error.object[error.start], (encoding or error.encoding).upper()
        raise InputError(f"{name}, line {line}: byte 0x{byte:02X} is not valid {shown}. {remedy}") from error
    except UnicodeError as error:
        raise InputError(f"{name} cannot be decoded: {error}. {remedy}") from error
    finally:
        if not stream.closed:
            text.detach()


def take(parts: Iterable[T], enough: int, size: Callable[[Any], int] = len) -> list[T]:
    """The next whole parts, until their sizes add up to `enough`."""
    return next(chunked(parts, size, enough), [])
