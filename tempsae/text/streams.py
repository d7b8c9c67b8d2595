"""From stored bytes to lines of text, in bounded memory."""

import gzip
import io
import json
import shlex
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tempsae.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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


def is_binary(head: bytes) -> bool:
    """Whether the first bytes of a file are something other than text."""
    if json.detect_encoding(head) in ("utf-16", "utf-32"):  # so named only with a byte-order mark
        return False
    head = head[:4096]
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return controls > max(1, len(head) / 50) or b"\0" in head[:4] or head.startswith(b"%PDF-")


def lines(stream: Stream, name: str) -> Iterator[str]:
    """The lines, with every kind of line end as LF. A long line comes in several pieces."""
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek()))
    line = 1
    try:
        while piece := text.readline(BLOCK):
            line += piece[-1] == "\n"
            yield piece
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise InputError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02X} is not valid "
            f"{error.encoding.upper()}. Unless the file is damaged, convert it from the encoding that it was "
            f"saved in, for example: {iconv('WINDOWS-1252', name)}"
        ) from error
    finally:
        if not stream.closed:
            text.detach()


def iconv(encoding: str, name: str) -> str:
    """The command that turns a source into UTF-8."""
    command = f"iconv -f {encoding} -t UTF-8"
    if name == "standard input":
        return f"... | {command} | tempsae ..."
    unpack = "zstdcat" if name.endswith(".zst") else "gzip -dc" if name.endswith(".gz") else None
    quoted = shlex.quote(name)
    return f"{unpack} {quoted} | {command} > NEW_FILE" if unpack else f"{command} {quoted} > NEW_FILE"


def take(parts: Iterable[str], characters: int) -> list[str]:
    """The next whole parts, until they hold this many characters."""
    taken = []
    for part in parts:
        taken.append(part)
        if (characters := characters - len(part)) <= 0:
            break
    return taken
