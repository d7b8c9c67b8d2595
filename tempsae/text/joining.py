"""Joining answers to prompts as the sentence would be written. Each row decides for itself.

Tokenizers keep a space with the word after it, so a space at the join always goes to the answer.
"""

import unicodedata
from collections.abc import Sequence

import regex

_STRAY = r"[\p{Zs}\t\u200b\u200e\u200f\ufeff]"  # spaces, and the unseen marks that come with copied text
_SPACE = r"[\p{Zs}\t]"
_WORD = r"[\p{L}\p{M}\p{N}\u200c\u200d]"
# Scripts that put no space between words, and the punctuation of Chinese and Japanese.
_UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=Complex_Context}"
    r"\u3001-\u303f\u30fb\u30fc\uff01-\uff9f]"
)
_CLOSING = r"[\p{Terminal_Punctuation}\p{Pe}\p{Pf}%\u2026]"
# The commonest answers that finish a word, in English and Korean. They are only ever a reason to ask.
_ENDINGS = ("s", "ed", "ing", "ly", "st", "nd", "rd", "th", "은", "는", "이", "가", "을", "를", "의", "에")


class UnclearJoin(Exception):
    """The sentence could be written with a space or without one."""

    def __init__(self, prompt: str, answer: str) -> None:
        end = prompt[-30:]
        super().__init__(f"it is unclear whether a space belongs: {end + answer!r}, or {f'{end} {answer}'!r}")


def is_text(cell: str) -> bool:
    """Whether it has more than spaces, and only whole characters."""
    return not (regex.fullmatch(rf"{_STRAY}*", cell) or regex.search(r"\p{Cs}", cell))


def as_given(prompts: Sequence[str], answers: Sequence[str]) -> tuple[list[str], list[str]]:
    """The same sentences. Only a space that ends the prompts is moved, to the answers."""
    if answers and all(prompt.endswith(" ") for prompt in prompts):
        return [prompt[:-1] for prompt in prompts], [" " + answer for answer in answers]
    return list(prompts), list(answers)


def as_sentences(prompts: Sequence[str], answers: Sequence[str]) -> tuple[list[str], list[str]]:
    """The prompts without stray spaces, and each answer with the space that it needs after them."""
    prompts, answers = _without_openings(list(map(_composed, prompts))), list(map(_composed, answers))
    answers = [regex.sub(rf"(?<={_WORD})(?:{_STRAY}|\s)+\Z|{_STRAY}+\Z", "", answer) for answer in answers]
    if all(regex.search(rf"\n{_SPACE}*\Z", prompt) for prompt in prompts):  # spaces here are an indent
        return as_given(prompts, answers)

    stems = [regex.sub(rf"{_STRAY}+\Z", "", prompt) for prompt in prompts]
    words = [regex.sub(rf"\A{_STRAY}+", "", answer) for answer in answers]
    after_prompt = [_has_space(prompt.removeprefix(stem)) for prompt, stem in zip(prompts, stems, strict=True)]
    before_word = [_has_space(answer.removesuffix(word)) for answer, word in zip(answers, words, strict=True)]

    joined, is_odd = [], []
    for word, has_own in zip(words, before_word, strict=True):
        spaces = {_is_spaced(stem, word, has_own or has) for stem, has in zip(stems, after_prompt, strict=True)}
        if len(spaces) > 1 or None in spaces:
            raise UnclearJoin(stems[0], word)
        joined.append(" " + word if True in spaces else word)
        is_odd.append(True in spaces and takes_space(stems[0], word) is False)
    # One answer has a space where none is usual, as after `</`, and the other is a word with none.
    if any(is_odd) and any(regex.match(_WORD, answer) for answer in joined):
        raise UnclearJoin(stems[0], words[is_odd.index(True)])
    return stems, joined


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _has_space(padding: str) -> bool:
    return bool(regex.search(_SPACE, padding))


def _without_openings(prompts: list[str]) -> list[str]:
    """A sentence has no space before it, and one between its words. Several lines may be code, and are left alone."""
    if any("\n" in prompt for prompt in prompts):
        return prompts
    prompts = [regex.sub(r"(?<=[\p{L}\p{M},])[ \xa0]+(?=\p{L})", " ", prompt) for prompt in prompts]
    are_fragments = all(regex.match(r" \p{Ll}", prompt) for prompt in prompts)  # from the middle of a sentence
    return prompts if are_fragments else [regex.sub(rf"\A{_STRAY}+", "", prompt) for prompt in prompts]


def _is_spaced(prompt: str, answer: str, is_given: bool) -> bool | None:
    """A space that the row gives is kept, except in a script that has none."""
    if answer[0] in "\r\n":
        return False
    if regex.match(_UNSPACED, prompt[-1]) and regex.match(_UNSPACED, answer):
        is_segmented = regex.search(rf"{_UNSPACED} {_UNSPACED}", prompt)
        return is_given and bool(is_segmented)
    return is_given or takes_space(prompt, answer)


def takes_space(prompt: str, answer: str) -> bool | None:
    """Whether a writer would put a space between the two. None if writers do both."""
    if not prompt or prompt[-1].isspace():
        return False
    last_word = prompt.split()[-1]
    if regex.match(_UNSPACED, prompt[-1]):
        return False
    if regex.match(_UNSPACED, answer) and regex.search(_UNSPACED, last_word):
        return False
    if regex.match(rf"{_CLOSING}|[\p{{M}}\s_]|['-]\p{{L}}|n['\u2019]t\b|</", answer):
        return False
    if answer[0] == '"' and prompt.count('"') % 2:
        return False

    ends_in_a_word = regex.match(_WORD, prompt[-1])
    space = _after_word(prompt, answer) if ends_in_a_word else _after_mark(prompt, last_word, answer)
    starts_a_word = regex.match(rf"{_WORD}|[\p{{Sc}}+\u2212-]\p{{N}}|[\p{{So}}\p{{Pi}}¿¡]", answer)
    return None if space and not starts_a_word else space  # `print` and `(`, or `He said` and `(`


def _after_word(prompt: str, answer: str) -> bool | None:
    *earlier, last = regex.findall(rf"{_WORD}+", prompt)
    if last.isdecimal() and answer[0].isdecimal():
        digits = len(last) + len(regex.findall(r"\d+", answer)[0])
        if regex.search(r"\d \d+\Z", prompt):  # 1 2 3
            return True
        if any(one.isdecimal() and one.startswith(last) and len(one) == digits for one in earlier):  # 1732 to 17
            return False
        return None
    may_finish_it = answer in _ENDINGS or last + answer in earlier  # Dursley ... Durs
    return None if may_finish_it else True


def _after_mark(prompt: str, last_word: str, answer: str) -> bool | None:
    mark = prompt[-1]
    if mark in '"`':
        return prompt.count(mark) % 2 == 0
    if regex.search(r"(?:</\w+>|\p{L}(?:\*+|\+\+|#))\Z", prompt):  # the end of a word in markup, or C++
        return None
    if mark in "'\u2019" and regex.search(rf"(?:{_WORD}|{_CLOSING}).\Z", prompt):
        if regex.search(rf"(?:\A|\s)['\u2018]{_WORD}", prompt) or prompt[-2] == "s":  # a quotation, or the dogs'
            return True
        return False if regex.fullmatch(r"\p{L}{1,4}.", last_word) else None  # l'homme
    if regex.search(r"\d[.,:]\Z", prompt) and answer[0].isdecimal():  # 3.14, or 1, 2, 3
        return _as_before(prompt, rf"\d{regex.escape(mark)}( ?)\d")
    if mark == "." and answer[0].islower():  # os.path, or the U.S. is
        return True if regex.fullmatch(r"(?:\p{L}\.){2,}", last_word) else None
    if prompt.endswith("::"):
        return False
    if regex.match(rf"{_CLOSING}|[\p{{So}}\ufe0f]", mark):
        return True
    if regex.search(r"\d ?\p{Sc}\Z", prompt) and not answer[0].isdecimal():  # 5 €
        return True
    if last_word in ("<", "-", "/", "*"):  # x < y, or <b>
        return _as_before(prompt, rf"\s{regex.escape(last_word)}( ?)\S")
    return bool(regex.fullmatch(r"[\p{Sm}\p{Pd}&!*:]+", last_word))  # a sign that stands alone, as in 1 + 1 =


def _as_before(prompt: str, pattern: str) -> bool | None:
    """Whether the prompt itself has a space in such places, if it is of one mind."""
    found = set(regex.findall(pattern, prompt, overlapped=True))
    return found == {" "} if len(found) == 1 else None
