"""From stored bytes to lines of text, in bounded memory."""

import gzip
import io
import json
import shlex
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import zstandard

from tempsae.errors import InputError

Chunks = Iterator[bytes]

BLOCK = 1 << 14

_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd opens with a skippable frame
_CONTROLS = bytes([*range(8), *range(14, 26), *range(28, 32)])


class _Joined(io.RawIOBase):
    """Chunks of bytes as a file."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(left))
        buffer[:count], self._left = left[:count], left[count:]
        return count


def blocks(file: Any) -> Chunks:
    return iter(partial(file.read, BLOCK), b"")


def peek(chunks: Chunks, count: int) -> tuple[bytes, Chunks]:
    """The first `count` bytes, and all of the chunks again."""
    head = bytearray()
    while len(head) < count and (chunk := next(chunks, None)) is not None:
        head += chunk
    return bytes(head[:count]), chain([bytes(head)], chunks)


def is_compressed(head: bytes) -> bool:
    return head.startswith((_GZIP, *_ZSTD))


def decompressed(chunks: Chunks, name: str) -> Chunks:
    """Undo gzip or Zstandard. The content decides, since downloads often keep a stale suffix."""
    head, chunks = peek(chunks, 4)
    try:
        if head.startswith(_GZIP):
            yield from blocks(gzip.GzipFile(fileobj=_Joined(chunks)))
        elif head.startswith(_ZSTD):
            yield from _zstd(chunks)
        else:
            yield from chunks
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise InputError(f"{name} is truncated or damaged ({error}). Copy or download it again.") from error


def _zstd(chunks: Chunks) -> Chunks:
    # zstandard's own file reader takes a truncated frame for a whole one.
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    file = _Joined(chunks)
    frame = decompressor.decompressobj()
    while data := file.read(1024):  # small reads bound what one call can expand to
        while data:
            if frame.eof:
                frame = decompressor.decompressobj()
            yield frame.decompress(data)
            data = frame.unused_data
    if not frame.eof:
        raise EOFError("it ends inside a frame")


def is_binary(head: bytes) -> bool:
    """Whether the first bytes of a file are something other than text."""
    if json.detect_encoding(head) in ("utf-16", "utf-32"):  # so named only with a byte-order mark
        return False
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return controls > max(1, len(head) / 50) or b"\0" in head[:4] or head.startswith(b"%PDF-")


def pieces(chunks: Chunks, name: str) -> Iterator[str]:
    """The lines, with every kind of line end as LF. A long line comes in several pieces."""
    head, chunks = peek(chunks, 4)
    text = io.TextIOWrapper(io.BufferedReader(_Joined(chunks)), encoding=json.detect_encoding(head))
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
        characters -= len(part)
        if characters <= 0:
            break
    return taken
