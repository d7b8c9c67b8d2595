"""The next words that a trace explains, and what each rests on."""

from collections.abc import Sequence

import numpy as np

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.editing.readings import LogOdds
from tempsae.lm.vocabulary import Vocabulary
from tempsae.prompt.records import Firing, Predicted
from tempsae.prompt.removals import Removals
from tempsae.prompt.state import PromptState
from tempsae.text.joining import takes_space

WORDS = 3
SOURCES = 5  # of each word, at each block
_LEAST_EFFECT = 1e-3  # below which it may be rounding


def answer_token(prompt: PromptState, text: str, answer: str, vocabulary: Vocabulary) -> int:
    """The answer's first token. It gets a space where a writer might put one and the model agrees."""
    tokenizer = prompt.engine.model.tokenizer

    def ids(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def following(spelling: str) -> list[int]:
        before, joined = ids(text), ids(text + spelling)
        return joined[len(before) :] if joined[: len(before)] == before else ids(spelling)

    spellings = [answer]
    if not answer[0].isspace() and takes_space(text, answer) is not False:
        spellings.append(f" {answer}")
    if not (found := [own for own in map(following, spellings) if own and own[0] < len(prompt.probabilities)]):
        raise InputError(f"The model has no token for --answer {answer!r:.80}. Give another.")
    tokens = max(found, key=lambda own: prompt.probabilities[own[0]])
    if len(tokens) > 1:
        progress.warn(
            f"--answer {answer!r:.80} is {len(tokens)} tokens, so its first is explained: "
            f"{vocabulary.spelled(tokens[0])!r}. To explain a later one, add those before it to the text."
        )
    return tokens[0]


def likeliest(prompt: PromptState, count: int) -> list[int]:
    return np.argsort(-prompt.probabilities, kind="stable")[:count].tolist()


def words_to_explain(prompt: PromptState, answers: Sequence[int]) -> LogOdds:
    """The user's answers, and then the likeliest others."""
    tokens = [*dict.fromkeys([*answers, *likeliest(prompt, WORDS)])][: max(WORDS, len(set(answers)))]
    return LogOdds(tuple(tokens), prompt.last)


def predicted(removals: Removals, words: LogOdds, vocabulary: Vocabulary) -> list[Predicted]:
    prompt, found = removals.prompt, []
    for token, effects in zip(words.tokens, removals.on_words.T, strict=True):
        word = Predicted(token, vocabulary.spelled(token), float(prompt.probabilities[token]))
        order = np.argsort(-effects, kind="stable")
        for number in order[removals.is_tried[order]]:
            part, effect = prompt.parts[number], float(effects[number])
            if not isinstance(part, Firing):
                (word.errors if part.kind == "error" else word.embeddings).append((part, effect))
            elif effect > _LEAST_EFFECT and sum(one.layer == part.layer for one, _ in word.sources) < SOURCES:
                word.sources.append((part, effect))
        found.append(word)
    return found
