"""Cutting running text into documents of bounded size."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

DOCUMENT_CHARACTERS = 16_000


def read_plain(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The documents of a file and their first lines, without the blank lines that editors leave at its two ends."""
    line, pieces = 1, iter(pieces)
    while (first := next(pieces, "")).isspace():
        line += first.count("\n")
    for text, following in pairwise(chain(cut(chain([first], pieces)), [None])):
        assert text is not None
        if following is None and (end := text.find("\n", len(text.rstrip()))) >= 0:
            text = text[: end + 1]
        if text.strip():
            yield line, text
        line += text.count("\n")


def cut(pieces: Iterable[str], most: int = DOCUMENT_CHARACTERS) -> Iterator[str]:
    """Documents of at most `most` characters that join up to the text, however it came in pieces."""
    text = ""
    for piece in pieces:
        text += piece
        start = 0
        while len(text) - start > most:
            end = _best_end(text, start + most // 2, start + most)
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


def _best_end(text: str, earliest: int, latest: int) -> int:
    for mark in ("\n\n", "\n"):
        if (found := text.rfind(mark, earliest, latest)) >= 0:
            return found + len(mark)
    # A space goes with the word after it, as it does in most tokenizers.
    space = text.rfind(" ", earliest, latest)
    return space if space >= 0 else latest
