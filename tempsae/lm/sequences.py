"""From documents to sequences of token ids. A sequence never holds parts of two documents."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tempsae.lm.site import Site

T = TypeVar("T")

_CHARACTERS_AT_ONCE = 1 << 17


class Tokens(NamedTuple):
    document: int
    ids: np.ndarray  # int32


def tokenise(documents: Iterable[str], tokenizer: Any, site: Site, limit: int | None = None) -> Iterator[Tokens]:
    """Long documents are split and short ones kept, in order, until `limit` tokens, BOS included."""
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    start = [bos] if site.bos else []
    room = site.context - len(start)
    document = 0
    for texts in groups(documents, len, _CHARACTERS_AT_ONCE):
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for ids in filter(None, encoded["input_ids"]):
            for first in range(0, len(ids), room):
                sequence = (start + ids[first : first + room])[:limit]
                yield Tokens(document, np.array(sequence, dtype=np.int32))
                if limit is not None and (limit := limit - len(sequence)) == 0:
                    return
            document += 1


def groups(items: Iterable[T], size: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    """Consecutive items, cut wherever their sizes add up to `enough`."""
    group: list[T] = []
    total = 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= enough:
            yield group
            group, total = [], 0
    if group:
        yield group
