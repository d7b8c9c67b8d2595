"""A card for every live feature: its rule from the training codes, and its score and passages from held-out ones."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tempsae import progress
from tempsae.edges import FeatureCard, Rule
from tempsae.features.examples import shown, strongest_contexts
from tempsae.features.rules import TokenLine, find_rules
from tempsae.kernels.matmul import product
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.cards import read_cards, write_cards
from tempsae.runs.folder import Run

WEAK = 0.3  # a label's score, below which it says so
PROMOTED = 8
_SEEN = 10  # times in the training text, for a token to be shown as promoted


def ensure_cards(
    run: Run, vocabulary: Vocabulary, unembedding: Callable[[], Tensor | None], device: torch.device
) -> dict[int, FeatureCard]:
    """Made once. The promoted tokens are added whenever the model is first at hand."""
    cards = stored = list(read_cards(run).values())
    if not cards:
        cards = _labelled(run, vocabulary, device)
    if not any(card.promotes for card in cards):
        if (matrix := unembedding()) is None or run.dictionary.transcodes:
            progress.note("The tokens that features promote are left out: they need the model on this machine.")
        else:
            cards = list(_with_promoted(cards, run, matrix, vocabulary))
    if cards is not stored:
        write_cards(run, cards)
    return {card.id: card for card in cards}


def _labelled(run: Run, vocabulary: Vocabulary, device: torch.device) -> list[FeatureCard]:
    count, found = run.relations.count, {}
    for one in find_rules(TokenLine(run.training_codes), device):
        found[one.feature] = one
        progress.step("Labelling features", len(found), int(np.count_nonzero(count)))
    held_out = TokenLine(run.held_out_codes)
    scores = {
        firings.feature: held_out.correlation(rule, firings)
        for firings in held_out.firings()
        if firings.feature in found and (rule := found[firings.feature].rule)
    }
    contexts = strongest_contexts(run.held_out_codes, list(found), vocabulary)
    cards = []
    for feature, one in found.items():
        score, top = scores.get(feature), [(vocabulary.spelled(token), fired) for token, fired in one.top_tokens]
        leading = list(map(vocabulary.spelled, one.leading)) or [text for text, _ in top]
        text = label(one.rule, leading, score)
        cards.append(FeatureCard(feature, int(count[feature]), text, score, one.rule, top, [], contexts[feature]))
    return cards


def label(rule: Rule | None, tokens: list[str], score: float | None) -> str:
    """Such as `United | U`, `1 to 3 after If` or `1 before ( (weak)`."""
    low, high = (rule.lag_low, rule.lag_high) if rule else (0, 0)
    if high <= 0:
        when = f"{-high} before " if high else ""
    else:
        when = f"{low} after " if low == high else f"{low} to {high} after "
    words = " | ".join(list(dict.fromkeys(map(shown, tokens)))[:3])
    return when + words + ("" if score is not None and score >= WEAK else " (weak)")


def _with_promoted(
    cards: list[FeatureCard], run: Run, unembedding: Tensor, vocabulary: Vocabulary
) -> Iterable[FeatureCard]:
    """Only tokens of the run's own text compete, since the rows of untrained ones would win by their size."""
    seen = np.bincount(np.concatenate([codes.tokens for codes in run.training_codes]))
    ids, directions = np.flatnonzero(seen >= min(_SEEN, seen.max())), run.dictionary.directions()
    unembedding = unembedding[ids] - unembedding[ids].mean(0)
    for first in range(0, len(cards), 256):
        some = cards[first : first + 256]
        top = product(directions[[card.id for card in some]], unembedding.T).topk(min(PROMOTED, len(ids))).indices
        for card, tokens in zip(some, ids[top.numpy()].tolist(), strict=True):
            yield replace(card, promotes=list(map(vocabulary.spelled, tokens)))
