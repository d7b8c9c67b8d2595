"""From minimal pairs to the rows of token ids that the model runs.

A prompt's margin is log P(clean answer) - log P(corrupt answer), each summed over the answer's tokens. For answers of
one token, that is the difference of their logits. A pair's gap is its clean prompt's margin less its corrupt one's.
Where a pair has only one answer, the margin is that answer's log probability.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tempsae.attribution.records import Skipped
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.lm.site import Site
from tempsae.text.joining import takes_space
from tempsae.text.pairs import MinimalPair

FEWEST = 10  # different pairs, so that five are held out
_MOST_UNREVERSED = 0.25  # of single prompts, beyond which their partners may hide a behaviour


class PairRow(NamedTuple):
    """Both prompts, each followed by all but the last token of an answer. A pair has one row or two."""

    pair: int
    group: int  # pairs with the same two prompts, in either order, are one observation
    clean: np.ndarray
    corrupt: np.ndarray
    prompt: int  # tokens of `clean` before the answer
    counterpart: np.ndarray  # for each position of `clean`, the one of `corrupt` that is swapped into it
    terms: list[tuple[int, int, int]]  # of the margin: a position from the row's end, the next token, and a sign


@dataclass(frozen=True)
class Task:
    rows: list[PairRow]
    skipped: list[Skipped]
    opening: str  # the text that stands before every prompt
    has_twins: bool  # whether the file gave the corrupt prompts
    has_one_answer: bool
    lacks: str | None  # what the file lacks, if that could be why no gap is found, and the remedy

    def halves(self, seed: int) -> tuple[list[PairRow], list[PairRow]]:
        """The rows that choose, and those that are held out, each in a random order of groups."""
        turn = np.random.default_rng(seed).permutation(1 + max(row.group for row in self.rows))
        rows = sorted(self.rows, key=lambda row: turn[row.group])
        return [row for row in rows if turn[row.group] % 2], [row for row in rows if not turn[row.group] % 2]


class _Unusable(Exception):
    pass


def prepare(pairs: Sequence[MinimalPair], tokenizer: Any, site: Site, as_written: bool = False) -> Task:
    lacks = _check_ids(pairs, tokenizer, as_written)
    if not (has_twins := any(pair.corrupt for pair in pairs)):
        progress.note("The file has no corrupt prompts, so each prompt is set against another with a different answer.")
        pairs = with_partners(pairs, lambda text: len(tokenizer.encode(text, verbose=False)))
        lacks = _lack_of_twins(pairs) or lacks
    own = site.opening_ids(tokenizer)
    added = own or replace(site, bos=True).opening_ids(tokenizer)
    usable, skipped = [], []
    for pair in pairs:
        try:
            usable.append(_tokenised(pair, tokenizer, own, site.context - len(added)))
        except _Unusable as reason:
            skipped.append(Skipped(pair.where, str(reason)))

    opening = own
    if added != own and any(clean[0] != corrupt[0] for clean, corrupt, *_ in usable):
        opening = added
        progress.note(f"No dictionary reads a first token, so every prompt starts with {tokenizer.decode(added)}.")
    groups: dict[frozenset[str | None], int] = {}
    rows = []
    for number, (clean, corrupt, answers, prompts) in enumerate(usable):
        group = groups.setdefault(prompts, len(groups))
        rows += _rows(number, group, opening + clean, opening + corrupt, answers)
    if len(groups) < FEWEST:
        first = f" {len(skipped):,} were skipped, first {skipped[0].where}: {skipped[0].reason}." if skipped else ""
        raise InputError(
            f"There are {len(groups)} usable pairs with different prompts, too few for an interval.{first} "
            f"Give at least {FEWEST}, and better 100."
        )
    return Task(
        rows,
        skipped,
        opening=tokenizer.decode(opening),
        has_twins=has_twins,
        has_one_answer=all(pair.corrupt_answer == "" for pair in pairs),
        lacks=lacks,
    )


def _check_ids(pairs: Sequence[MinimalPair], tokenizer: Any, as_written: bool) -> str | None:
    """Ids name no tokenizer. Refuses those that cannot be this one's, and returns the doubt that is left."""
    remedy = "Give the file that was made for this model, or the answers as text, in clean_answer and corrupt_answer"
    size, example = len(tokenizer), None
    for pair in (pair for pair in pairs if pair.clean):
        for token in (answer for answer in (pair.clean_answer, pair.corrupt_answer) if isinstance(answer, int)):
            if token >= size:
                raise InputError(f"{pair.where}: this model has no token id {token}, but only {size:,} ids. {remedy}.")
            prompt = tokenizer.encode(pair.clean, add_special_tokens=False, verbose=False)
            before, sentence = tokenizer.decode(prompt), tokenizer.decode([*prompt, token])
            read = f"the token id {token} gives {sentence[-60:]!r}"
            answer = sentence[len(before) :]
            if answer and takes_space(before, answer) and not as_written:
                raise InputError(
                    f"{pair.where}: {read}, so the ids seem to be another tokenizer's. {remedy}. If that sentence is "
                    "meant, give --as-written."
                )
            example = example or read
    if example is None:
        return None
    progress.note(f"The answers are token ids. With this model's tokenizer, {example}.")
    return f"its token ids may be another tokenizer's: {example}. {remedy}"


def _lack_of_twins(pairs: Sequence[MinimalPair]) -> str | None:
    """A partner for which the other answer is not right may be no contrast at all."""
    right = {(pair.clean, pair.clean_answer) for pair in pairs}
    matched = [pair for pair in pairs if pair.corrupt]
    unreversed = sum((pair.corrupt, pair.corrupt_answer) not in right for pair in matched)
    if unreversed <= _MOST_UNREVERSED * len(matched):
        return None
    return (
        f"it has no corrupt prompts, and for {unreversed:,} of its {len(matched):,} prompts no other has the answers "
        "reversed. Add a field 'corrupt', with a prompt after which corrupt_answer is right"
    )


def with_partners(pairs: Sequence[MinimalPair], length: Callable[[str], int]) -> list[MinimalPair]:
    """Single prompts are matched in twos, and each is the other's corrupt prompt. The model has no say in it.

    A partner has the same two answers reversed, or failing that, another clean answer. It is as long, if possible.
    """
    lengths = {index: length(pair.clean) for index, pair in enumerate(pairs) if pair.clean and None not in pair}
    order = sorted(lengths, key=lambda index: (lengths[index], str(pairs[index].clean)[::-1]))
    matched = list(pairs)
    for is_reversed, is_as_long in ((True, True), (True, False), (False, False)):
        waiting: dict[object, list[int]] = defaultdict(list)
        for index in (index for index in order if not matched[index].corrupt):
            pair = pairs[index]
            own = waiting[is_reversed and frozenset(pair[3:]), is_as_long and lengths[index]]
            if own and pairs[own[-1]].clean_answer != pair.clean_answer and pairs[own[-1]].clean != pair.clean:
                other = own.pop()
                matched[index] = pair._replace(corrupt=pairs[other].clean)
                matched[other] = pairs[other]._replace(corrupt=pair.clean)
            else:
                own.append(index)
    return matched


def _tokenised(
    pair: MinimalPair, tokenizer: Any, opening: list[int], longest: int
) -> tuple[list[int], list[int], list[list[int]], frozenset[str | None]]:
    if lacking := [name for name, value in pair._asdict().items() if value is None]:
        raise _Unusable(f"{lacking[0]} is missing, blank or not text")
    if not pair.corrupt:
        raise _Unusable("it has no corrupt prompt, and no prompt with a different answer is left to be one")

    def ids(*texts: str | None) -> list[int]:
        found = tokenizer("".join(map(str, texts)), add_special_tokens=False, verbose=False)["input_ids"]
        return found[len(opening) :] if found[: len(opening)] == opening else found  # a chat template may bring it

    clean, corrupt = ids(pair.clean), ids(pair.corrupt)
    if not (clean and corrupt):
        raise _Unusable("a prompt has no tokens")
    answers = []
    for answer in (one for one in (pair.clean_answer, pair.corrupt_answer) if one != ""):
        if isinstance(answer, int):
            answers.append([answer])
            continue
        tokens = ids(pair.clean, answer)[len(clean) :]
        for text, prompt in ((pair.clean, clean), (pair.corrupt, corrupt)):
            if not (tokens and ids(text, answer) == prompt + tokens):
                raise _Unusable("an answer shares a token with the end of a prompt")
        answers.append(tokens)
    if clean == corrupt or answers[:1] == answers[1:]:
        raise _Unusable(f"the two {'prompts' if clean == corrupt else 'answers'} are the same")
    if max(len(clean), len(corrupt)) + max(map(len, answers)) - 1 > longest:
        raise _Unusable("it is longer than the run's context")
    return clean, corrupt, answers, frozenset((pair.clean, pair.corrupt))


def _rows(pair: int, group: int, clean: list[int], corrupt: list[int], answers: list[list[int]]) -> list[PairRow]:
    terms: dict[tuple[int, ...], list[tuple[int, int, int]]] = {}
    for answer, sign in zip(answers, (1, -1), strict=False):
        own = [(at - len(answer), token, sign) for at, token in enumerate(answer)]
        terms.setdefault(tuple(answer[:-1]), []).extend(own)
    rows = []
    for begun, own in terms.items():
        one, other = [*clean, *begun], [*corrupt, *begun]
        rows.append(PairRow(pair, group, np.array(one), np.array(other), len(clean), counterparts(one, other), own))
    return rows


def counterparts(clean: list[int], corrupt: list[int]) -> np.ndarray:
    """The shared start is matched from the left and the rest from the right, so a word's last token meets the other's.

    Where one prompt only adds tokens, the token before them counts as part of the changed word.
    """
    shorter = min(len(clean), len(corrupt))
    shared_start = np.equal(clean[:shorter], corrupt[:shorter]).cumprod().sum()
    shared_end = np.equal(clean[-shorter:], corrupt[-shorter:])[::-1].cumprod().sum()
    start = max(0, min(shared_start, shorter - shared_end - 1))
    position = np.arange(len(clean))
    return np.where(position < start, position, np.maximum(position + len(corrupt) - len(clean), start))
