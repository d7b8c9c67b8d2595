"""Minimal pairs, from records in any format that `--data` reads."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.text import joining
from tempsae.text.documents import Document
from tempsae.text.fields import Fields
from tempsae.text.records import Records, matches
from tempsae.text.sources import open_source

MOST_PAIRS = 100_000

_Layout = dict[str, tuple[str, ...]]

# Our name for each field, and then those of Sparse Feature Circuits, EAP-IG and BLiMP.
_NAMES: _Layout = {
    "clean": ("clean", "clean_prefix", "one_prefix_prefix"),
    "corrupt": ("corrupt", "patch_prefix", "corrupted"),
    "clean_answer": ("clean_answer", "one_prefix_word_good"),
    "corrupt_answer": ("corrupt_answer", "patch_answer", "corrupted_answer", "one_prefix_word_bad"),
}
_ANSWERS = ("clean_answer", "corrupt_answer")
_IDS: _Layout = _NAMES | {
    "clean_answer": ("correct_idx", "clean_answer_idx", "country_idx", "answers_idx"),
    "corrupt_answer": ("incorrect_idx", "corrupted_answer_idx", "corrupted_country_idx", "corrupted_answers_idx"),
}
_ONE_ANSWER: _Layout = {
    "clean": ("two_prefix_prefix_good",),
    "corrupt": ("two_prefix_prefix_bad",),
    "clean_answer": ("two_prefix_word",),
}
_LAYOUTS = (_NAMES, _IDS, _ONE_ANSWER)


class MinimalPair(NamedTuple):
    """An answer is text that is joined to a prompt just as it is, or a token id. A value that is missing is None."""

    where: str
    clean: str | None
    corrupt: str | None  # empty where the file has one prompt and two answers
    clean_answer: str | int | None
    corrupt_answer: str | int | None  # empty where the file has two prompts and one answer


@dataclass(frozen=True)
class _Record(Document):
    values: dict[str, Any] = field(default_factory=dict)


class _PairFields(Fields):
    def are_among(self, names: Collection[str]) -> bool:
        return any("clean" in _found(layout, names) for layout in _LAYOUTS)

    def missing(self, names: Collection[str], where: str) -> InputError:
        layout = max(_LAYOUTS, key=lambda layout: len(_found(layout, names)))
        lacking = [layout[name][0] for name in _lacking(layout, names)]
        return InputError(
            f"{where}: there is no field {' or '.join(map(repr, lacking))}. The fields are: "
            f"{', '.join(map(repr, names)) or 'none':.400}. A pair has clean, corrupt, clean_answer and "
            "corrupt_answer, or the answers' token ids as correct_idx and incorrect_idx. For one prompt with two "
            "answers, leave out corrupt."
        )

    def columns(self, names: Collection[str], where: str) -> list[str]:
        self._layout(names, where)
        return list(names)

    def _layout(self, names: Collection[str], where: str) -> _Layout:
        for layout in _LAYOUTS:
            if not _lacking(layout, names):
                return layout
        raise self.missing(names, where)

    def documents(self, records: Records) -> Iterator[Document]:
        layout = None
        for where, record in records:
            if layout is None:
                layout = self._layout(record, where)
                _refuse_misnamed_twin(layout, record, where)
            values = {name: record[spelled] for name, spelled in _found(layout, record).items()}
            for name in _ANSWERS:
                if name not in layout:
                    values[name] = ""
                elif layout is _IDS:
                    values[name] = _token_id(values.get(name), where)
                else:
                    values[name] = _answer(values.get(name))
            yield _Record(repr(values), where, values=values)


def _found(layout: _Layout, names: Collection[str]) -> dict[str, str]:
    """For each field that is there, its name in the file."""
    typed = {re.sub(r"[ -]", "_", name.strip()): name for name in names} | {name: name for name in names}
    spelled = {ours: [name for one in known for name in matches(one, typed)] for ours, known in layout.items()}
    return {ours: typed[own[0]] for ours, own in spelled.items() if own}


def _lacking(layout: _Layout, names: Collection[str]) -> list[str]:
    """With two answers, one prompt is enough."""
    needed = [name for name in layout if name != "corrupt" or layout is _ONE_ANSWER]
    return [name for name in needed if name not in _found(layout, names)]


def _refuse_misnamed_twin(layout: _Layout, names: Collection[str], where: str) -> None:
    """Or its pairs would be taken for single prompts."""
    found = _found(layout, names)
    alike = [name for name in names if re.search("cor+up|patch|counterfactual", name.lower())]
    if "corrupt" not in found and (unused := [name for name in alike if name not in found.values()]):
        raise InputError(f"{where}: there is no field 'corrupt'. If {unused[0]!r:.60} is that prompt, rename it.")


def read_pairs(source: str, encoding: str | None = None, as_written: bool = False) -> list[MinimalPair]:
    """With `as_written`, nothing is added to a cell or taken from it."""
    try:
        documents = list(islice(open_source(source, _PairFields("clean", None), encoding).documents(), MOST_PAIRS + 1))
    except InputError as error:
        raise InputError(str(error).replace("--data", "--pairs").replace("with text.", "with pairs.")) from None
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a text encoding. Give one such as cp1252.") from None
    records = [one for one in documents if isinstance(one, _Record)]
    if len(records) < len(documents):
        raise InputError(f"{source} holds plain text, and pairs have fields. Give JSON Lines, CSV or Parquet.")
    if len(records) > MOST_PAIRS:
        raise InputError(f"{source} has over {MOST_PAIRS:,} pairs. Give a sample: a few hundred are enough.")

    has_twins = any("corrupt" in record.values for record in records)
    given = [
        MinimalPair(
            where=record.where,
            clean=_text(record.values.get("clean")),
            corrupt=_text(record.values.get("corrupt")) if has_twins else "",
            clean_answer=record.values["clean_answer"],
            corrupt_answer=record.values["corrupt_answer"],
        )
        for record in records
    ]
    pairs = [_joined(pair, as_written) for pair in given]
    if changed := [pair for pair, before in zip(pairs, given, strict=True) if pair != before and not as_written]:
        first = changed[0]
        sentence = f"{first.clean}{first.clean_answer if isinstance(first.clean_answer, str) else ''}"
        progress.note(f"{len(changed):,} pairs are spelled as a sentence would be, such as {sentence[-80:]!r}.")
    return pairs


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and joining.is_text(value) else None


def _answer(value: Any) -> str | None:
    """JSON and Parquet keep a number as one, and pandas saves 3 as 3.0 once its column has a gap."""
    if type(value) is float and math.isfinite(value):
        return str(int(value) if value.is_integer() else value)
    return str(value) if type(value) is int else _text(value)


def _token_id(value: Any, where: str) -> int | None:
    if value is None or (text := str(value).strip()) in ("", "nan"):
        return None
    if whole := re.fullmatch(r"\[?([0-9]{1,9})(\.0+)?\]?", text):
        return int(whole[1])
    raise InputError(
        f"{where}: {value!r:.60} is not one token id. Give one id for each answer, or give the answers as text, in "
        "clean_answer and corrupt_answer."
    )


def _joined(pair: MinimalPair, as_written: bool) -> MinimalPair:
    if None in pair:  # it is skipped later, with the reason
        return pair
    prompts = {name: text for name in ("clean", "corrupt") if (text := getattr(pair, name))}
    answers = {name: text for name in _ANSWERS if isinstance(text := getattr(pair, name), str) and text}
    join = joining.as_given if as_written else joining.as_sentences
    try:
        stems, endings = join(list(prompts.values()), list(answers.values()))
    except joining.UnclearJoin as unclear:
        raise InputError(
            f"{pair.where}: {unclear}. If one does, put it before each answer. If not, give --as-written, which adds "
            "no space to any row."
        ) from None
    return pair._replace(**dict(zip([*prompts, *answers], [*stems, *endings], strict=True)))
