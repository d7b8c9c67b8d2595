"""Filling a store from text: with a language model's activations, or with token ids alone for a live store."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tempsae import background, devices, progress
from tempsae.artifacts import capacity, files
from tempsae.chunks import chunked
from tempsae.errors import InputError
from tempsae.lm import vocabulary
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.not_finite import located
from tempsae.lm.sequences import Tokens, tokenise
from tempsae.lm.site import Site
from tempsae.settings.text import GroupedTextOptions
from tempsae.store import masked
from tempsae.store.writer import PartWriter, writing
from tempsae.text.documents import BYTES_PER_TOKEN
from tempsae.text.sources import BUILTIN_TOKENS, Text

SHARD_TOKENS = 32_768
_ID_SHARD_TOKENS = 1 << 20
_CALIBRATION_SEQUENCES = 32

_Computed = Callable[[], dict[str, np.ndarray]]  # waits for a shard's columns to arrive from the device


def choose_text(options: GroupedTextOptions, tokens: int | None) -> tuple[Text, int | None]:
    """The text that --data names, and the number of tokens to stop at."""
    text = options.open_text(options.group_field)
    if text.endless and tokens is None:
        raise InputError("A Hub data set is streamed, so it needs a length. Add --tokens, such as --tokens 5M.")
    if text.is_builtin:
        progress.note("No --data, so the text is Python's own library and help topics. The paper uses --data pile.")
        tokens = tokens or BUILTIN_TOKENS
    return text, tokens


@dataclass
class Extraction:
    model: LanguageModel
    text: Text
    limit: int | None
    batch_size: int | None = None
    ids_only: bool = False

    @property
    def _stage(self) -> str:
        return "Tokenising" if self.ids_only else "Extracting"

    @property
    def settings(self) -> dict[str, Any]:
        text = {"data": self.text.identity, **self.text.options, "tokens": self.limit}
        if self.text.has_messages:
            text["chat_template"] = files.fingerprint(self.model.tokenizer.chat_template)
        return files.without_defaults(replace(self.model.site, details=None)) | text

    def write(self, folder: Path, share: tuple[int, int], overwrite: bool) -> float | None:
        """Write or finish one share. Returns tokens a second, or None if there was nothing to do."""
        self._total = 0
        everything = self._counted(tokenise(self.text.documents(), self.model.tokenizer, self.model.site, self.limit))
        head = list(islice(everything, _CALIBRATION_SEQUENCES))
        if not head:
            raise InputError("The text is empty: it holds no tokens. Check --data and --text-field.")
        mine = (sequence for sequence in chain(head, everything) if sequence.document % share[1] == share[0])

        def describe() -> tuple[Site, int, float]:
            self._announce(folder)
            with located(self.model, head):
                cutoff = self.model.outlier_cutoff([sequence.ids for sequence in head])
            return self.model.site, self.model.site.width, cutoff

        with writing(folder, self.settings, share, overwrite, describe) as part:
            if part and part.manifest.site and part.manifest.site.details not in (None, self.model.site.details):
                raise InputError(
                    f"{folder} was made before the weights or config.json in {self.model.site.model} changed. "
                    "Choose another --out, or replace it with --overwrite."
                )
            # Standard input has no name or size to go by, so a finished store is compared with it in full.
            if part is None or (part.record.finished and not self.text.from_stdin):
                return None
            if part.record.tokens and not part.record.finished:
                progress.note(f"Resuming after {part.record.tokens:,} tokens.")
            rate = self._fill(part, mine, share[1])
        if self.limit and self._total < self.limit:
            progress.warn(f"The text ran out after {self._total:,} of the {self.limit:,} tokens asked for.")
        return rate

    def _counted(self, sequences: Iterator[Tokens]) -> Iterator[Tokens]:
        for sequence in sequences:
            self._total += len(sequence.ids)
            yield sequence

    def _expected(self) -> int | None:
        if self.text.size is None:
            return self.limit
        guess = int(self.text.size / BYTES_PER_TOKEN) + 1
        return guess if self.limit is None or 2 * guess < self.limit else self.limit

    def _announce(self, folder: Path) -> None:
        each = 4 if self.ids_only else 2 * self.model.site.width + 9
        if (tokens := self._expected()) is None:
            progress.note(f"The store needs {capacity.size(each * 1e6)} of disk for each million tokens.")
            return
        remedy = "Lower --tokens, choose another --out, or train with no store: `tempsae train --model NAME`."
        capacity.need_disk(folder, each * tokens, remedy)
        progress.note(f"About {tokens:,} tokens, which need {capacity.size(each * tokens)} of disk in {folder}.")

    def _fill(self, part: PartWriter, sequences: Iterator[Tokens], shares: int) -> float | None:
        digest = xxhash.xxh3_64()

        def absorb(sequence: Tokens) -> None:
            digest.update(len(sequence.ids).to_bytes(8, "little") + sequence.ids.tobytes())
            digest.update((sequence.group or "").encode())

        for sequence in islice(sequences, part.record.sequences):
            absorb(sequence)
        changed = part.record.digest not in (None, digest.hexdigest())
        if changed or (part.record.finished and next(sequences, None)):
            raise InputError(
                f"{part.folder} was made from different text. Choose another --out, or replace it with --overwrite."
            )
        if part.record.finished:
            return None
        if content := vocabulary.serialised(self.model.tokenizer):
            files.write_bytes(part.folder / vocabulary.FILE, content)
        if not self.ids_only:
            self.model.loaded()
        self._stage_total = (expected := self._expected()) and expected // shares
        before, started = part.record.tokens, time.perf_counter()
        shards = chunked(sequences, lambda s: len(s.ids), _ID_SHARD_TOKENS if self.ids_only else SHARD_TOKENS)
        done, unwritten = before, deque[list[Tokens]](maxlen=2)
        suspects = (sequence for pending in [unwritten] for shard in pending for sequence in shard)  # on a failure
        with located(self.model, suspects), background.Behind() as behind:
            # A thread that waits on standard input could not be stopped.
            for shard in shards if self.text.from_stdin else background.ahead(shards):
                unwritten.append(shard)
                computed = None if self.ids_only else self._activations(shard, done, behind)
                for sequence in shard:
                    absorb(sequence)
                behind.submit(self._store, part, shard, computed, digest.hexdigest())
                self._report(done := done + sum(len(sequence.ids) for sequence in shard))
        part.finish()
        progress.step(self._stage, part.record.tokens, part.record.tokens)
        return (part.record.tokens - before) / (time.perf_counter() - started)

    def _report(self, done: int) -> None:
        total = self._stage_total and max(self._stage_total, done + 1)
        progress.step(self._stage, done, total)

    def _activations(self, shard: list[Tokens], done: int, behind: background.Behind) -> _Computed:
        """float16 values, their norms, and for each token a power of two that brings them within float16's range."""
        ids, device = [sequence.ids for sequence in shard], self.model.device
        stored = torch.empty(sum(map(len, ids)), self.model.site.width, dtype=torch.float16, device=device)
        scales, norms = torch.empty(2, len(stored), device=device)
        for rows, hidden in self.model.read_rows(ids, self.batch_size):
            scale = torch.exp2((torch.frexp(hidden.abs().amax(-1)).exponent - 15).clamp(min=0))
            scales.index_copy_(0, rows, scale)
            norms.index_copy_(0, rows, hidden.norm(dim=-1))
            stored.index_copy_(0, rows, (hidden / scale[:, None]).half())
            behind.wait(1)  # so that a failed write stops the work at once
            self._report(done := done + len(hidden))
        return devices.fetch_later({"activations": stored, "scale": scales, "norms": norms})

    def _store(self, part: PartWriter, shard: list[Tokens], computed: _Computed | None, digest: str) -> None:
        """Runs in the background, while the model reads the next shard."""
        columns, counts = {"tokens": np.concatenate([sequence.ids for sequence in shard])}, None
        lengths, documents = np.array([(len(sequence.ids), sequence.document) for sequence in shard]).T
        if computed:
            columns |= computed()
            self.model.require_finite(columns["activations"][~np.isfinite(norms := columns.pop("norms"))])
            starts, special = np.cumsum(lengths) - lengths, np.isin(columns["tokens"], self.model.special)
            columns["mask"] = ~special & (norms <= np.float32(part.manifest.outlier_cutoff))
            columns["mask"][starts] = False
            counts = masked.count(columns["mask"], starts, special)
        part.add(columns, lengths, documents, digest, [sequence.group for sequence in shard if sequence.group], counts)
