"""From token ids back to text, with spans that always cover whole characters.

A byte-level token can hold part of a character, so not every gap between tokens is a gap in the text.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from tempsae.artifacts import files
from tempsae.lm import hub
from tempsae.lm.site import Site

FILE = "tokenizer.json"  # kept in stores and runs, so that reading examples needs no model and no network
BROKEN = "\ufffd"
CUT = "…"  # stands for a character that a sequence's start or end cuts

Span = tuple[int, int]


def serialised(tokenizer: Any) -> bytes | None:
    """None for the few tokenizers that are written in Python."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str().encode() if backend else None


class Vocabulary:
    def __init__(self, folder: Path, site: Site, trust_remote_code: bool = False) -> None:
        self._decode: Callable[[list[int]], str]
        if (path := files.inside(folder, FILE)).exists():
            from tokenizers import Tokenizer

            self._decode = partial(Tokenizer.from_file(str(path)).decode, skip_special_tokens=False)
        else:
            from transformers import AutoTokenizer

            tokenizer = hub.load(AutoTokenizer, site.model, site.revision, trust_remote_code)
            self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self.piece = cache(self._piece)

    def _piece(self, token: int) -> str:
        """One token's text. Decoding it after itself keeps the leading space that some decoders strip."""
        alone = self._decode([token])
        return alone if BROKEN in alone else self._decode([token, token])[len(alone) :]

    def passage(self, ids: Sequence[int], marked: Sequence[int], before: int, after: int) -> tuple[str, list[Span]]:
        """The text around the `marked` positions of a sequence, and each one's span of characters in it."""
        ids = list(ids)
        text = self._decode(ids)

        def offset(gap: int, step: int) -> int:
            """The offset of the nearest gap between tokens, in this direction, that splits no character."""
            while 0 < gap < len(ids):
                if text.startswith(prefix := self._decode(ids[:gap])):
                    return len(prefix)
                gap += step
            return 0 if gap <= 0 else len(text)

        spans = [(offset(at, -1), offset(at + 1, 1)) for at in marked]
        first, last = min(start for start, _ in spans), max(end for _, end in spans)
        # A sequence may itself begin or end inside a character.
        lead = text[offset(min(marked) - before, -1) : first].lstrip(BROKEN)
        trail = text[last : offset(max(marked) + 1 + after, 1)].rstrip(BROKEN)
        shift = first - len(lead)
        whole = re.sub(f"^{BROKEN}+|{BROKEN}+$", lambda cut: CUT * len(cut[0]), lead + text[first:last] + trail)
        return whole, [(start - shift, end - shift) for start, end in spans]
