"""Encoding sequences with a frozen dictionary into a run's code files, and scoring the dictionary on them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from tempsae.artifacts import files
from tempsae.base import devices, progress
from tempsae.base.background import Behind
from tempsae.base.errors import InputError
from tempsae.base.ranks import Ranks
from tempsae.model.dictionary import Dictionary
from tempsae.model.usage import Usage
from tempsae.runs.folder import codes_name
from tempsae.runs.manifest import Quality
from tempsae.sequences.batch import Batch
from tempsae.sequences.codes import CodeFiles, Codes
from tempsae.store.reader import Store

_CHUNK_TOKENS = 65_536
_CHUNK_ENTRIES = 5_000_000


def write_chunk(path: Path, dictionary: Dictionary, batches: Iterable[Batch], scored: bool) -> None:
    files.write_arrays(path, _encoded(dictionary, batches, scored))


def _encoded(dictionary: Dictionary, batches: Iterable[Batch], scored: bool) -> dict[str, np.ndarray]:
    """A code file's arrays. With `scored`, they include the sums that `quality` needs."""
    pieces = []
    sums = torch.zeros(2, dictionary.width + 3, dtype=torch.float64, device=dictionary.device)
    for batch in batches:
        row, feature, value = active = dictionary.active(batch.activations)
        pieces.append(Codes.of_active(batch, active, dictionary.features))
        if scored:
            x = batch.activations - dictionary.weights["b_dec"]
            starts = torch.searchsorted(row.contiguous(), torch.arange(len(x), device=x.device))
            decoded = embedding_bag(feature, dictionary.weights["W_dec"], starts, mode="sum", per_sample_weights=value)
            squares = torch.stack([(x - decoded).square().sum(1), x.square().sum(1), torch.ones_like(x[:, 0])], 1)
            terms = torch.cat([squares, x], 1).double()
            sums += torch.stack([terms[batch.mask].sum(0), terms.sum(0)])
    return Codes.joined(pieces).arrays() | ({"sums": sums.cpu().numpy()} if scored else {})


def write_codes(
    folder: Path, part: str, dictionary: Dictionary, store: Store, ids: np.ndarray, l0: float, ranks: Ranks
) -> CodeFiles:
    """The ranks share out the chunks, and skip those already written, unless they are damaged."""
    chunks = store.grouped(ids, int(min(_CHUNK_TOKENS, _CHUNK_ENTRIES / max(l0, 1))))
    paths = [folder / codes_name(part, number) for number in range(len(chunks))]
    batch_tokens = devices.batch_tokens(dictionary.device)
    total, done = int(store.index.length[ids].sum()), 0
    scored = part == "held-out" and not dictionary.transcodes
    with Behind() as behind:
        for number, (path, chunk) in enumerate(zip(paths, chunks, strict=True)):
            if number % ranks.size == ranks.rank and not _is_whole(path):
                batches = store.batches(store.grouped(chunk, batch_tokens), dictionary.device)
                behind.submit(files.write_sealed, path, _encoded(dictionary, batches, scored))
            done += int(store.index.length[chunk].sum())
            progress.step(f"Encoding {part} tokens", done, total)
    ranks.wait()
    return CodeFiles(paths, dictionary.features)


def _is_whole(path: Path) -> bool:
    try:
        files.read_sealed(path)
    except (InputError, FileNotFoundError):
        return False
    return True


def quality(held_out: CodeFiles, dictionary: Dictionary) -> Quality:
    usage = Usage.counted(held_out, held_out.n)
    if usage.tokens < 2:
        raise InputError("The held-out documents have fewer than two used tokens. Extract more, or longer, text.")
    masked = unmasked = None
    if not dictionary.transcodes:  # what a transcoder predicts is not in the store
        sums = np.sum([files.read_named(path, "sums")[0] for path in held_out.paths], axis=0)
        masked, unmasked = map(_explained, sums)
    l0, dead_share = usage.count.sum() / usage.tokens, (usage.count == 0).mean()
    return Quality(usage.tokens, len(held_out.documents()), masked, unmasked, float(l0), float(dead_share))


def explained_variance(dictionary: Dictionary, batch: Batch) -> float:
    """Over the batch's used tokens."""
    return _explained(_encoded(dictionary, [batch], scored=True)["sums"][0])


def _explained(sums: np.ndarray) -> float:
    error, squares, tokens = sums[:3]
    return float(1 - error / max(squares - (sums[3:] ** 2).sum() / max(tokens, 1), 1e-30))
