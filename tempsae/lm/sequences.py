"""From documents to sequences of token ids. A sequence never holds parts of two documents."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from tempsae import progress
from tempsae.chunks import chunked
from tempsae.errors import InputError
from tempsae.lm.site import Site
from tempsae.text.documents import Document

WINDOW = 1 << 17  # characters that the tokenizer is given at once: it needs some 700 bytes for each

# Some chat templates print the date. It is fixed, so that work resumes on another day with the same tokens.
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TODAY = datetime(2025, 1, 1)


class Tokens(NamedTuple):
    document: int
    ids: np.ndarray  # int32
    where: str = ""  # the document's place in the text
    group: str | None = None
    start: int = 0  # the number of the document's tokens in earlier sequences


def tokenise(
    documents: Iterable[Document | str], tokenizer: Any, site: Site, limit: int | None = None
) -> Iterator[Tokens]:
    """Long documents are split and short ones kept, in order, until `limit` tokens, BOS included."""
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    opening = [bos] if site.bos else []
    number = 0
    for document, ids in _encoded((Document(one) if isinstance(one, str) else one for one in documents), tokenizer):
        if not isinstance(document.content, str) and (first := list(islice(ids, 1))) != opening:
            ids = chain(first, ids)  # a template or the user's ids may bring the BOS, and one is enough
        start = 0
        while piece := list(islice(ids, site.context - len(opening))):
            sequence = (opening + piece)[:limit]
            yield Tokens(number, np.array(sequence, dtype=np.int32), document.where, document.group, start)
            if limit is not None and (limit := limit - len(sequence)) == 0:
                return
            start += len(piece)
        number += start > 0


def _encoded(documents: Iterator[Document], tokenizer: Any) -> Iterator[tuple[Document, Iterator[int]]]:
    vocabulary, shown = len(tokenizer), False
    for batch in chunked(documents, lambda document: document.size, WINDOW):
        texts = [_text(document, tokenizer) for document in batch]
        short = [text for text in texts if text is not None and len(text) <= WINDOW]
        encoded = iter(_encode(short, tokenizer)["input_ids"] if short else ())
        for document, text in zip(batch, texts, strict=True):
            if text is not None:
                yield document, iter(next(encoded)) if len(text) <= WINDOW else _in_windows(text, tokenizer)
                continue
            ids: Any = document.content
            if (wrong := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
                raise InputError(
                    f"{document.where}: {wrong} is not a token id of this model, whose ids go from 0 to "
                    f"{vocabulary - 1}. Give ids from its own tokenizer, or the text."
                )
            if not shown:  # ids from another tokenizer cannot be told apart, except by a reader
                shown = True
                progress.note(f"This model reads the first token ids as {tokenizer.decode(ids[:24])!r}.")
            yield document, iter(ids)


def _text(document: Document, tokenizer: Any) -> str | None:
    """The text, or the conversation as the model's chat template writes it. None for token ids."""
    if isinstance(document.content, str):
        return document.content
    if isinstance(document.content[0], int):
        return None
    remedy = "Use a model that has one, or turn the messages into text first."
    if not tokenizer.chat_template:
        raise InputError(f"{document.where} holds chat messages, but the tokenizer has no chat template. {remedy}")
    try:
        template = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        return str(tokenizer.apply_chat_template(document.content, chat_template=template, tokenize=False))
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(
            f"{document.where}: the model's chat template refuses these messages ({error}). Correct or remove them."
        ) from error


def _encode(text: str | list[str], tokenizer: Any, **options: Any) -> Any:
    return tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)


def _in_windows(text: str, tokenizer: Any) -> Iterator[int]:
    """The ids that one call would give, in bounded memory.

    A window's two ends may be tokenised wrongly, so windows overlap, and are joined where they agree on a stretch
    of tokens. Where they do not, the first one grows.
    """
    if not tokenizer.is_fast:  # it cannot say where its tokens lie
        yield from _encode(text, tokenizer)["input_ids"]
        return

    # BPE merges neighbours, but other models weigh a whole word at once, so there its tokens stay together.
    by_words = type(tokenizer.backend_tokenizer.model).__name__ != "BPE"

    def window(start: int, end: int) -> list[tuple[int, int]]:
        found = _encode(text[start:end], tokenizer, return_offsets_mapping=True)
        places = [start + at for at, _ in found["offset_mapping"]]
        if by_words:
            words: dict[int, int] = {}
            places = [words.setdefault(word, at) for word, at in zip(found.word_ids(), places, strict=True)]
        return list(zip(places, found["input_ids"], strict=True))

    def between(tokens: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
        return tokens[bisect_left(tokens, (start,)) : bisect_left(tokens, (end,))]

    margin = WINDOW // 64
    start, done, end = 0, 0, WINDOW
    tokens = window(start, end)
    while end < len(text):
        seam = end - 2 * margin
        stretch = between(tokens, seam, seam + margin)
        if stretch and (before := between(tokens, seam - 2 * margin, seam - margin)):
            restart = before[-1][0]
            following = window(restart, restart + WINDOW)
            if between(following, seam, seam + margin) == stretch:
                yield from (token for _, token in between(tokens, done, seam))
                start, done, end, tokens = restart, seam, restart + WINDOW, following
                continue
        end += end - start
        tokens = window(start, end)
    yield from (token for _, token in between(tokens, done, len(text) + 1))
