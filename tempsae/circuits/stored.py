"""A circuit's codes. Where a run already holds those of a sequence, the model need not compute them again."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy import sparse

from tempsae.lm.language_model import LanguageModel
from tempsae.model.block import Block, encode
from tempsae.runs.folder import Run
from tempsae.sequences.codes import Codes


class Stored:
    """For the sequences of one text, which are matched by their tokens."""

    def __init__(self, runs: Sequence[Run], text: Codes) -> None:
        wanted = set(_keys(text))
        self._by_run = [_among(run, wanted) for run in runs]

    def codes(self, text: Codes, model: LanguageModel, blocks: Sequence[Block]) -> Codes:
        """What `block.encode` gives for some of the sequences."""
        keys, (sequences,) = _keys(text), text.by_sequence("tokens")
        by_run = [{key: own[key] for key in keys if key in own} for own in self._by_run]
        missing = {key: ids for key, ids in zip(keys, sequences, strict=True) if any(key not in own for own in by_run)}
        lacking = [(block, own) for block, own in zip(blocks, by_run, strict=True) if missing.keys() - own.keys()]
        if lacking:
            found = encode(model, [block for block, _ in lacking], list(missing.values()), range(len(missing)))
            for block, own in lacking:
                features = block.dictionary.features
                own |= _by_key(replace(found, z=found.z[:, :features]), set(missing))
                found = replace(found, z=found.z[:, features:])

        parts = [Codes.joined([own[key] for key in keys]) for own in by_run]
        mask = np.logical_and.reduce([part.mask for part in parts])
        z = sparse.hstack([part.z for part in parts], format="csr")
        z.data *= mask.repeat(np.diff(z.indptr))
        z.eliminate_zeros()
        return replace(text, z=z, mask=mask, repeated=None)


def _keys(codes: Codes) -> list[bytes]:
    (sequences,) = codes.by_sequence("tokens")
    return [ids.astype(np.int32).tobytes() for ids in sequences]


def _among(run: Run, wanted: set[bytes]) -> dict[bytes, Codes]:
    found: dict[bytes, Codes] = {}
    for codes in chain(run.training_codes, run.held_out_codes):
        found |= _by_key(replace(codes, repeated=None), wanted)
    return found


def _by_key(codes: Codes, wanted: set[bytes]) -> dict[bytes, Codes]:
    spans = zip(_keys(codes), codes.offsets, codes.offsets[1:], strict=False)
    return {key: codes.take(np.arange(start, stop)) for key, start, stop in spans if key in wanted}
