"""How many of a store's tokens are masked, and why."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import safetensors
from msgspec import Struct

from tempsae.artifacts import files
from tempsae.lm import vocabulary
from tempsae.store.manifest import Part, StoreManifest


class _AddedToken(Struct):
    id: int
    special: bool


class _Tokenizer(Struct):
    added_tokens: list[_AddedToken]


def count(mask: np.ndarray, starts: np.ndarray, special: np.ndarray) -> dict[str, int]:
    """Each masked token counts once, under the first reason that applies. Sequences begin at the rows `starts`."""
    later = ~mask
    later[starts] = False
    reasons = {"position_0": ~mask[starts], "special": later & special, "outliers": later & ~special}
    return {reason: int(rows.sum()) for reason, rows in reasons.items()}


def total(folder: Path, manifest: StoreManifest, parts: Iterable[Part]) -> dict[str, int] | None:
    """Over the shards written so far. None for an array, for token ids alone, and where the reasons are lost."""

    @cache
    def special_ids() -> list[int]:
        added = files.read_record(files.inside(folder, vocabulary.FILE), _Tokenizer).added_tokens
        return [token.id for token in added if token.special]

    found: Counter[str] = Counter()
    for shard in (shard for part in parts for shard in part.shards):
        if shard.masked is not None:
            found.update(shard.masked)
            continue
        # Shards from before the counts were recorded show them, given the tokenizer.
        path = files.inside(folder, shard.file)
        files.check_size(path, shard)
        if not (manifest.site and (folder / vocabulary.FILE).is_file() and _has_mask(path)):
            return None
        tokens, mask, offsets = files.read_named(path, "tokens", "mask", "offsets")
        found.update(count(mask, offsets[:-1], np.isin(tokens, special_ids())))
    return dict(found) or None


def _has_mask(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            return "mask" in list(file.keys())
    except safetensors.SafetensorError as error:
        raise files.damaged(path, f"it is not a safetensors file ({error})") from error
