"""From stored bytes to lines of text, in bounded memory."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tempsae.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

BLOCK = 1 << 14

_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd opens with a skippable frame
_CONTROLS = bytes([*range(8), *range(14, 26), *range(28, 32)])


class Stream(io.BufferedReader):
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
def decompressed(file: io.BufferedReader, name: str) -> Iterator[Stream]:
    """Undo gzip or Zstandard. The content decides, since downloads often keep a stale suffix."""
    unpacked: Any = file
    if file.peek().startswith(_GZIP):
        unpacked = gzip.GzipFile(fileobj=file)
    elif file.peek().startswith(_ZSTD):
        unpacked = zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    try:
        yield Stream(unpacked)
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"{name} is truncated or damaged ({error}). Copy or download it again.") from error


def check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise InputError(f"--encoding {name} is not a text encoding. Give one such as cp1252 or utf-16-le.") from None


def is_binary(head: bytes, encoding: str | None) -> bool:
    """Whether the first bytes of a file are something other than text."""
    if encoding:
        head = head.decode(encoding, "replace").encode(errors="replace")
    elif json.detect_encoding(head) in ("utf-16", "utf-32"):  # so named only with a byte-order mark
        return False
    head = head[:4096]
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return controls > max(1, len(head) / 50) or b"\0" in head[:4] or head.startswith(b"%PDF-")


def lines(stream: Stream, name: str, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> Iterator[str]:
    """The lines, with every kind of line end as LF. A long line comes in several pieces."""
    text = io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek()))
    line = 1
    try:
        piece = text.readline(BLOCK)
        piece = piece.removeprefix("\ufeff") if encoding else piece
        while piece:
            line += piece[-1] == "\n"
            yield piece
            piece = text.readline(BLOCK)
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
    taken = []
    for part in parts:
        taken.append(part)
        if (enough := enough - size(part)) <= 0:
            break
    return taken
