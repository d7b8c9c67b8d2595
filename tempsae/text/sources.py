"""The documents that `--data` names, checked before any long work and then read lazily."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tempsae import progress
from tempsae.errors import InputError
from tempsae.text import local
from tempsae.text.builtin import open_builtin
from tempsae.text.hub import open_hub
from tempsae.text.records import DEFAULT_FIELD
from tempsae.text.resolved import Source
from tempsae.text.streams import opened

BUILTIN_TOKENS = 100_000
PILE = "hf:monology/pile-uncopyrighted"


class Text:
    """Several sources, one after another."""

    def __init__(self, sources: Sequence[Source], is_builtin: bool) -> None:
        self._sources = sources
        self.is_builtin = is_builtin
        #: One small JSON entry for each source, which changes when its content does.
        self.identity: list[dict[str, Any]] = [source.identity for source in sources]
        sizes = [source.size for source in sources if source.size is not None]
        #: An estimate of the bytes of text, unless a source is piped or streamed.
        self.size = sum(sizes) if len(sizes) == len(sources) else None
        #: A source is standard input or another pipe, so the documents can be read only once.
        self.from_stdin = any(source.piped for source in sources)
        #: A source streams from the Hub, and may be too long ever to finish.
        self.endless = any(source.streamed for source in sources)

    def documents(self) -> Iterator[str]:
        """The documents that are not blank, always in the same order."""
        for source in self._sources:
            yield from (text for text in source.texts() if text and not text.isspace())


def is_local(source: str) -> bool:
    """Whether a --data source is a file, a folder or a glob."""
    return not re.fullmatch(r"-|pile|hf:.*|.*://.*", source)


def open_text(data: Sequence[str], text_field: str | None = None) -> Text:
    """Resolve every source, or with none, the built-in text. A fault near a start raises InputError now."""
    if list(data).count("-") > 1:
        raise InputError("--data - is given twice, but standard input can be read only once. Give it once.")
    sources = [_open(source, text_field or DEFAULT_FIELD) for source in data] or [open_builtin()]
    if text_field and not any(source.has_fields for source in sources):
        progress.warn(
            f"--text-field {text_field} has no effect, because the text is read as plain text. "
            "If it holds records, give a file that ends in .jsonl, .csv or .parquet."
        )
    return Text(sources, is_builtin=not data)


def _open(source: str, field: str) -> Source:
    if source == "-":
        return local.open_stdin(field)
    if source == "pile":
        if os.path.exists(source):
            progress.warn(f"--data pile means {PILE}. For the file or folder of that name, write ./pile.")
        return open_hub(PILE, field)
    if source.startswith("hf:"):
        return open_hub(source, field)
    if "://" in source:
        raise InputError("--data does not fetch URLs. Download the file, or name a Hub data set as hf:NAME.")
    if os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source)):
        return local.open_pipe(opened(Path(source)), source, field)
    return local.open_files(source, field)
