"""Filling a store from text: with a language model's activations, or with token ids alone for a live store."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tempsae.artifacts import capacity, files, folders
from tempsae.base import background, devices, progress
from tempsae.base.chunks import chunked
from tempsae.base.errors import InputError
from tempsae.base.ranks import Ranks
from tempsae.lm import vocabulary
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.not_finite import located
from tempsae.lm.sequences import Tokens
from tempsae.lm.sharing import sequences_of
from tempsae.lm.site import HookPoint, Site
from tempsae.sequences.batch import Batch
from tempsae.settings.text import GroupedTextOptions
from tempsae.store import masked
from tempsae.store.manifest import READING, Part, read_manifest, read_parts
from tempsae.store.writer import PartWriter, writing
from tempsae.text.documents import BYTES_PER_TOKEN
from tempsae.text.sources import BUILTIN_TOKENS, Text, text_of

SHARD_TOKENS = 32_768
_ID_SHARD_TOKENS = 1 << 20
_CALIBRATION_SEQUENCES = 32
_REPLACE = "Choose another --out, or replace it with --overwrite."

_Computed = Callable[[], dict[str, np.ndarray]]  # waits for a shard's columns to arrive from the device


def choose_text(options: GroupedTextOptions, tokens: int | None, ranks: Ranks) -> tuple[Text, int | None]:
    """The text that --data names, and the number of tokens to stop at."""
    text = text_of(options, options.group_field)
    if text.from_stdin and ranks.size > 1:
        raise InputError("Several processes cannot share standard input. Save the text to a file.")
    if text.endless and tokens is None:
        raise InputError("A Hub data set is streamed, so it needs a length. Add --tokens, such as --tokens 5M.")
    if text.is_builtin:
        progress.note("No --data, so the text is Python's own library and help topics. The paper uses --data pile.")
        tokens = tokens or BUILTIN_TOKENS
    return text, tokens


def _absorb(digest: xxhash.xxh3_64, sequence: Tokens) -> None:
    digest.update(len(sequence.ids).to_bytes(8, "little") + sequence.ids.tobytes())
    digest.update((sequence.group or "").encode())


def _other_text(folder: Path, part: Part) -> InputError:
    earlier = "" if part.reading == READING else ", or by an earlier tempsae that took other tokens or groups from it"
    return InputError(f"{folder} was made from different text{earlier}. {_REPLACE}")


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
        if self.model.length_class(self.model.site.context):
            text["batched_by_length"] = True
        site = replace(self.model.site, details=None, own_code=None, dtype_check=None, dtype_error=None)
        return files.without_defaults(site) | text

    @cached_property
    def _sequences(self) -> tuple[list[Tokens], Iterator[Tokens]]:
        """The first few, and the rest."""
        self._total = 0
        rest = self._counted(sequences_of(self.text, self.model.tokenizer, self.model.site, self.limit))
        if not (head := list(islice(rest, _CALIBRATION_SEQUENCES))):
            raise InputError("The text is empty: it holds no tokens. Check --data and --text-field.")
        return head, rest

    @property
    def head(self) -> list[Tokens]:
        return self._sequences[0]

    @cached_property
    def _cutoff(self) -> float:
        with located(self.model, self.head):
            return self.model.outlier_cutoff([sequence.ids for sequence in self.head])

    def speed_up(self, points: Sequence[HookPoint] = (), stored: Site | None = None) -> None:
        """A store that was begun goes on in its own precision, or in float32."""
        if stored:
            self.model.precisions = tuple(one for one in self.model.precisions if one == stored.precision)
        if self.model.precisions:
            self.model.speed_up([sequence.ids for sequence in self.head], points)

    def follow(self, stores: Iterable[Path], any_dtype: bool = False) -> None:
        """If one of these was made just so, but from an earlier commit of a data set, read that commit again."""
        ignored = dict.fromkeys(["data", "dtype"] if any_dtype else ["data"])
        for folder in stores if self.text.endless else ():
            with suppress(InputError):
                recorded = read_manifest(folder).settings
                differences = folders.differences(recorded | ignored, self.settings | ignored)
                if not differences and self.text.follow(recorded["data"]):
                    return

    def sample(self) -> Batch:
        """The first sequences with their activations."""
        with located(self.model, self.head):
            return self.model.batch([one.ids for one in self.head], [one.document for one in self.head], self._cutoff)

    def write(self, folder: Path, share: tuple[int, int], overwrite: bool) -> float | None:
        """Write or finish one share. Returns tokens a second, or None if there was nothing to do."""
        return write_together([(self, folder)], share, overwrite)

    @contextmanager
    def _claimed(
        self, folder: Path, share: tuple[int, int], overwrite: bool, stores: int
    ) -> Iterator[PartWriter | None]:
        """Yields the share's writer, or None if it is finished. `stores` are being written beside each other."""
        index, count = share

        def describe() -> tuple[Site, int, float]:
            self._announce(folder, stores)
            site = replace(self.model.site, weights=self.model.weights_fingerprint())
            if (precision := self.model.tracer().precision) != "float32":
                site = replace(site, precision=precision)
            return site, site.width, self._cutoff

        with writing(folder, self.settings, share, overwrite, describe) as part:
            manifest = read_manifest(folder)
            self._require_same_model(folder, manifest.site)
            if part is None:
                self._require_same_text(folder, dict(enumerate(read_parts(folder, manifest)[0])), manifest.parts)
            elif part.record.finished:
                self._require_same_text(folder, {index: part.record}, count)
                if part.record.reading != READING:
                    part.finish()
            yield None if part is None or part.record.finished else part

    def _require_same_model(self, folder: Path, stored: Site | None) -> None:
        site = self.model.site
        if stored and stored.details not in (None, site.details):
            raise InputError(f"{folder} was made before the weights or config.json in {site.model} changed. {_REPLACE}")
        if stored and stored.own_code not in (None, site.own_code):
            raise InputError(
                f"{folder} was made with{'' if stored.own_code else 'out'} --trust-remote-code. {_REPLACE}"
            )

    def _require_same_text(self, folder: Path, finished: dict[int, Part], shares: int) -> None:
        """Compare every token where the settings cannot tell: for a pipe, and for a store of an earlier version."""
        if not self.text.from_stdin and all(part.reading == READING for part in finished.values()):
            return
        digests = [xxhash.xxh3_64() for _ in range(shares)]
        for sequence in chain(*self._sequences):
            _absorb(digests[sequence.document % shares], sequence)
        for index, part in finished.items():
            if part.digest not in (None, digests[index].hexdigest()):
                raise _other_text(folder, part)

    def _counted(self, sequences: Iterator[Tokens]) -> Iterator[Tokens]:
        for sequence in sequences:
            self._total += len(sequence.ids)
            yield sequence

    def _expected(self) -> int | None:
        if self.text.size is None:
            return self.limit
        guess = int(self.text.size / BYTES_PER_TOKEN) + 1
        return guess if self.limit is None or 2 * guess < self.limit else self.limit

    def _announce(self, folder: Path, stores: int) -> None:
        each = 4 if self.ids_only else 2 * self.model.site.width + 9
        if (tokens := self._expected()) is None:
            progress.note(f"The store needs {capacity.size(each * 1e6)} of disk for each million tokens.")
            return
        remedy = "Lower --tokens, choose another --out, or train with no store: `tempsae train --model NAME`."
        capacity.need_disk(folder, stores * each * tokens, remedy)
        progress.note(f"About {tokens:,} tokens, which need {capacity.size(each * tokens)} of disk in {folder}.")

    def _fill(self, parts: list[PartWriter], share: tuple[int, int]) -> float:
        """A kill may have left some of the parts a shard behind the others."""
        index, count = share
        sequences = (sequence for sequence in chain(*self._sequences) if sequence.document % count == index)
        resumed = [copy(part.record) for part in parts]
        read, done = min((record.sequences, record.tokens) for record in resumed)
        if done:
            progress.note(f"Resuming after {done:,} tokens.")
        digest = xxhash.xxh3_64()
        for sequence in islice(sequences, read):
            _absorb(digest, sequence)

        def reached() -> list[PartWriter]:
            for part, record in zip(parts, resumed, strict=True):
                if record.sequences == read and record.digest not in (None, digest.hexdigest()):
                    raise _other_text(part.folder, record)
            return [part for part, record in zip(parts, resumed, strict=True) if record.sequences <= read]

        reached()
        if content := vocabulary.serialised(self.model.tokenizer):
            for part in parts:
                files.write_bytes(part.folder / vocabulary.FILE, content)
        if not self.ids_only:
            self.model.loaded()
            self.speed_up(stored=parts[-1].manifest.site)
        self._stage_total = (self._expected() or 0) // count
        before, started = done, time.perf_counter()
        shard_tokens = _ID_SHARD_TOKENS if self.ids_only else SHARD_TOKENS
        shards = chunked(sequences, lambda sequence: len(sequence.ids), shard_tokens)
        unwritten = deque[list[Tokens]](maxlen=2)
        suspects = (sequence for pending in [unwritten] for shard in pending for sequence in shard)  # on a failure
        with located(self.model, suspects), background.Behind(len(parts)) as behind:
            # A thread that waits on standard input could not be stopped.
            for shard in shards if self.text.from_stdin else background.ahead(shards):
                unwritten.append(shard)
                due = reached()
                computed = [None] if self.ids_only else self._activations(due, shard, done, behind)
                for sequence in shard:
                    _absorb(digest, sequence)
                for part, own in zip(due, computed, strict=True):
                    behind.submit(self._store, part, shard, own, digest.hexdigest())
                read += len(shard)
                done += sum(len(sequence.ids) for sequence in shard)
                self._report(done)
        reached()
        for part in parts:
            part.finish()
        progress.step(self._stage, done, done)
        if self.limit and self._total < self.limit:
            progress.warn(f"The text ran out after {self._total:,} of the {self.limit:,} tokens asked for.")
        return (done - before) / (time.perf_counter() - started)

    def _report(self, done: int) -> None:
        total = max(self._stage_total, done + 1) if self._stage_total else None
        progress.step(self._stage, done, total)

    def _activations(
        self, parts: list[PartWriter], shard: list[Tokens], done: int, behind: background.Behind
    ) -> list[_Computed]:
        """float16 values, their norms, and for each token a power of two that brings them within float16's range."""
        ids, device = [sequence.ids for sequence in shard], self.model.device
        sites, tokens = [part.manifest.site or self.model.site for part in parts], sum(map(len, ids))
        columns = [
            {
                "activations": torch.empty(tokens, site.width, dtype=torch.float16, device=device),
                "scale": torch.empty(tokens, device=device),
                "norms": torch.empty(tokens, device=device),
            }
            for site in sites
        ]
        for rows, seen in self.model.read_rows(ids, [site.point for site in sites], self.batch_size):
            for own, hidden in zip(columns, seen, strict=True):
                scale = torch.exp2((torch.frexp(hidden.abs().amax(-1)).exponent - 15).clamp(min=0))
                own["scale"].index_copy_(0, rows, scale)
                own["norms"].index_copy_(0, rows, hidden.norm(dim=-1))
                own["activations"].index_copy_(0, rows, (hidden / scale[:, None]).half())
            behind.wait(len(parts))  # so that a failed write stops the work at once
            done += len(rows)
            self._report(done)
        return list(map(devices.fetch_later, columns))

    def _store(self, part: PartWriter, shard: list[Tokens], computed: _Computed | None, digest: str) -> None:
        """Runs in the background, while the model reads the next shard."""
        columns = {"tokens": np.concatenate([sequence.ids for sequence in shard])}
        lengths = np.array([len(sequence.ids) for sequence in shard])
        documents = np.array([sequence.document for sequence in shard])
        groups = [sequence.group for sequence in shard if sequence.group]
        counts = None
        if computed:
            columns |= computed()
            norms = columns.pop("norms")
            self.model.require_finite(columns["activations"][~np.isfinite(norms)])
            starts = np.cumsum(lengths) - lengths
            special = np.isin(columns["tokens"], self.model.special)
            columns["mask"] = ~special & (norms <= np.float32(part.manifest.outlier_cutoff))
            columns["mask"][starts] = False
            counts = masked.count(columns["mask"], starts, special)
        part.add(columns, lengths, documents, digest, groups, counts)


def write_together(stores: Sequence[tuple[Extraction, Path]], share: tuple[int, int], overwrite: bool) -> float | None:
    """As `Extraction.write`, for one text at several blocks of one model, in their order. One pass serves them all."""
    new = [extraction for extraction, folder in stores if overwrite or not folders.kind_of(folder)]
    for extraction in new:
        _ = extraction._cutoff  # so that a fault in the text or the model is met before anything is written
    if len(new) == len(stores):
        new[-1].speed_up([extraction.model.site.point for extraction in new])
    elif new:  # they would record float32, and share their passes with the others
        for extraction, _ in stores:
            extraction.model.precisions = ()
    with ExitStack() as held:
        claimed = [held.enter_context(one._claimed(folder, share, overwrite, len(stores))) for one, folder in stores]
        waiting = [extraction for (extraction, _), part in zip(stores, claimed, strict=True) if part]
        return waiting[-1]._fill([part for part in claimed if part], share) if waiting else None
