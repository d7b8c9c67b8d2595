"""The codes that a circuit's runs already hold. Text that they all read needs no further pass through the model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy import sparse

from tempsae.runs.folder import Run
from tempsae.sequences.codes import Codes


class Stored:
    """For the sequences of one text, which are matched by their tokens."""

    def __init__(self, runs: Sequence[Run], text: Codes) -> None:
        wanted = set(_keys(text))
        self._by_run = [_among(run, wanted) for run in runs]

    def codes(self, text: Codes) -> Codes | None:
        """What `block.encode` gives for some of the sequences, or None if a run lacks one."""
        keys = _keys(text)
        if not all(key in own for own in self._by_run for key in keys):
            return None
        parts = [Codes.joined([own[key] for key in keys]) for own in self._by_run]
        mask = np.logical_and.reduce([part.mask for part in parts])
        z = sparse.hstack([part.z for part in parts], format="csr")
        z.data *= mask.repeat(np.diff(z.indptr))
        z.eliminate_zeros()
        return replace(text, z=z, mask=mask, repeated=None)


def _keys(codes: Codes) -> list[bytes]:
    (sequences,) = codes.by_sequence("tokens")
    return [ids.astype(np.int32).tobytes() for ids in sequences]


def _among(run: Run, wanted: set[bytes]) -> dict[bytes, Codes]:
    return {
        key: codes.take(np.arange(start, stop))
        for codes in chain(run.training_codes, run.held_out_codes)
        for key, start, stop in zip(_keys(codes), codes.offsets, codes.offsets[1:], strict=False)
        if key in wanted
    }
