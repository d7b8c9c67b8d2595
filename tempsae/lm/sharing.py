"""The sequences of a whole text, with a limit shared between its sources and groups.

Each source, or with groups each group of each source, is a *portion* of the text. Every portion gives its first
sequences, up to one common level. A portion that is shorter gives all that it has, and the level rises to make up.
Reading more can only lower the level, so one pass is enough, and it holds at most about twice the limit.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.lm.sequences import Tokens, tokenise
from tempsae.lm.site import Site
from tempsae.text.documents import BYTES_PER_TOKEN, Document, Source
from tempsae.text.sources import Text

SEARCHED_BYTES = 256 << 20  # of a stream's text, in which its groups are sought
_SEARCHED_LIMITS = 4  # or this many times the limit, if that is more

Unit = Literal["tokens", "prompts"]  # a prompt is a sequence
_Portion = tuple[int, str | None]  # a source's number, and a group


def sequences_of(text: Text, tokenizer: Any, site: Site, limit: int | None, unit: Unit = "tokens") -> Iterator[Tokens]:
    """In the order of the text, up to `limit` in all. Tokens of the opening count."""
    if limit is None:
        chosen = tokenise(text.documents(), tokenizer, site)
    elif len(text.sources) == 1 and not text.is_grouped:
        chosen = _first(tokenise(text.documents(), tokenizer, site), limit, unit)
    else:
        chosen = _Shares(limit, unit, site).taken_from(text, lambda documents: tokenise(documents, tokenizer, site))
    shortened = 0
    for sequence in chosen:
        shortened += sequence.shortened
        yield sequence
    if shortened:
        progress.warn(
            f"The model's chat template leaves out part of {shortened:,} turns, such as their reasoning, as it does "
            "whenever the model reads them. To keep it all, turn the messages into text first."
        )


def _size(sequence: Tokens, unit: Unit) -> int:
    return len(sequence.ids) if unit == "tokens" else 1


def _cut(sequence: Tokens, room: int, unit: Unit) -> Tokens:
    return sequence._replace(ids=sequence.ids[:room]) if unit == "tokens" else sequence


def _first(sequences: Iterable[Tokens], limit: int, unit: Unit) -> Iterator[Tokens]:
    for sequence in sequences:
        yield _cut(sequence, limit, unit)
        if (limit := limit - _size(sequence, unit)) <= 0:
            progress.note(f"--{unit} was reached in {sequence.where}, and any later text is not read.")
            return


class _Shares:
    def __init__(self, limit: int, unit: Unit, site: Site) -> None:
        self._limit, self._unit, self._site = limit, unit, site
        self._held: list[tuple[_Portion, Tokens]] = []
        self._sizes: Counter[_Portion] = Counter()  # of what has been read
        self._level = limit  # no portion will give more

    def taken_from(self, text: Text, tokenised: Callable[[Iterable[Document]], Iterator[Tokens]]) -> Iterator[Tokens]:
        added = 0
        for number, source in enumerate(text.sources):
            for sequence in tokenised(self._wanted(number, source) if text.is_grouped else source.documents()):
                portion = (number, sequence.group)
                if self._sizes[portion] < self._level:
                    self._held.append((portion, sequence))
                    self._sizes[portion] += _size(sequence, self._unit)
                    added += _size(sequence, self._unit)
                elif not text.is_grouped:
                    break
                if added > self._limit // 4:
                    self._lower_level()
                    added = 0
        return self._chosen()

    def _wanted(self, number: int, source: Source) -> Iterator[Document]:
        """The documents of groups that still have room. A group may first appear anywhere, so files are read whole."""
        tokens = self._limit * (1 if self._unit == "tokens" else self._site.context)
        most = max(SEARCHED_BYTES, _SEARCHED_LIMITS * BYTES_PER_TOKEN * tokens)
        read = 0
        for count, document in enumerate(source.documents()):
            if self._sizes[number, document.group] < self._level:
                yield document
            read += document.size
            if count % 1000 == 0:
                progress.step("Finding the groups", read, source.size and max(source.size, read + 1))
            if source.size is None and read > most:
                progress.warn(
                    f"Groups were sought as far as {document.where}. Any that first appears later is left out: "
                    "to share among them all, save the text to a file."
                )
                break
        progress.step("Finding the groups", read, read)

    def _quotas(self) -> dict[_Portion, int]:
        """From the smallest portion up, each takes an equal share of what is left, or all that it has."""
        quotas, left = {}, self._limit
        for rank, portion in enumerate(sorted(self._sizes, key=self._sizes.__getitem__)):
            quotas[portion] = min(self._sizes[portion], left // (len(self._sizes) - rank))
            left -= quotas[portion]
        return quotas

    def _lower_level(self) -> None:
        if self._sizes.total() > self._limit:
            self._level = max(self._quotas().values()) + 1
            self._held = list(self._within(dict.fromkeys(self._sizes, self._level)))

    def _within(self, quotas: dict[_Portion, int]) -> Iterator[tuple[_Portion, Tokens]]:
        for portion, sequence in self._held:
            if quotas[portion] > 0:
                yield portion, _cut(sequence, quotas[portion], self._unit)
                quotas[portion] -= _size(sequence, self._unit)

    def _chosen(self) -> Iterator[Tokens]:
        quotas, count = self._quotas(), len(self._sizes)
        least = self._site.opening_length + 2 if self._unit == "tokens" else 1  # the first token is always masked
        if any(quota < min(least, self._sizes[portion]) for portion, quota in quotas.items()):
            raise InputError(f"--{self._unit} {self._limit} cannot be shared by {count} sources and groups. Raise it.")
        if count > 1 and self._sizes.total() > self._limit:
            most = max(quotas.values())
            progress.note(f"{count} sources and groups share --{self._unit}: each gives its first {most:,}, or all.")
        number, last = -1, None
        for (source, _), sequence in self._within(quotas):
            number += (source, sequence.document) != last
            last = (source, sequence.document)
            yield sequence._replace(document=number)
