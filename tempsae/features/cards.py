"""A card for every live feature: its rule from the training codes, and its score and passages from held-out ones."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tempsae.base import progress
from tempsae.features.examples import shown, strongest_contexts
from tempsae.features.rules import Found, TokenLine, find_rules, words_of
from tempsae.graph.features import FeatureCard, Rule
from tempsae.kernels.matmul import product
from tempsae.lm.site import Site
from tempsae.lm.unembedding import unembedding
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph

WEAK = 0.3  # a label's score, below which it says so
PROMOTED = 8
PIECE = 8192  # features that are labelled between two saves
_SEEN = 10  # times in the training text, for a token to be shown as promoted


def ensure_cards(
    graph: Graph, site: Site, vocabulary: Vocabulary, device: torch.device, trust_remote_code: bool
) -> None:
    """Only for features that have none yet. The promoted tokens are added whenever the model is first at hand."""
    _add_cards(graph, vocabulary, device)
    run, promoted = graph.run, graph.table("promoted", "features")
    cards, known = graph.table("cards", "features").latest(), promoted.latest()
    nodes = [run.nodes.number(name) for name, card in cards.items() if name not in known and not card.get("promotes")]
    if not (nodes := [node for node in nodes if run.directions[node].any()]):
        return
    if (matrix := unembedding(site, trust_remote_code)) is None or any(
        one.transcodes for one in run.dictionaries.values()
    ):
        progress.note("The tokens that features promote are left out: they need the model on this machine.")
    else:
        promoted.add({}, dict(_promoted(nodes, run, matrix, vocabulary)))


def _add_cards(graph: Graph, vocabulary: Vocabulary, device: torch.device) -> None:
    """Each piece is saved as it is finished, so a command that was killed resumes."""
    run, table = graph.run, graph.table("cards", "features")
    silent = graph.table("silent", "work")  # live features that the run's sample of training text lacks
    done = table.made_with({}).keys() | silent.latest().keys()
    live = np.flatnonzero(run.count).tolist()
    if not (waiting := [node for node in live if run.nodes.name(node) not in done]):
        return
    if len(waiting) < len(live):
        progress.note(f"{len(live) - len(waiting):,} features have their labels already.")
    training, held_out = TokenLine(run.training_codes), TokenLine(run.held_out_codes)
    for first in range(0, len(waiting), PIECE):
        piece, found = waiting[first : first + PIECE], {}
        for one in find_rules(training, device, piece):
            found[one.feature] = one
            progress.step("Labelling features", first + len(found), len(waiting))
        table.add({}, dict(_cards(run, found, training, held_out, vocabulary)))
        silent.add({}, {run.nodes.name(node): {} for node in piece if node not in found})
        progress.step("Labelling features", first + len(piece), len(waiting))


def _cards(
    run: Run, found: dict[int, Found], training: TokenLine, held_out: TokenLine, vocabulary: Vocabulary
) -> Iterator[tuple[str, FeatureCard]]:
    scores = {
        firings.feature: held_out.correlation(rule, firings)
        for firings in held_out.firings(found)
        if (rule := found[firings.feature].rule)
    }
    contexts = strongest_contexts(run.held_out_codes, list(found), vocabulary)
    words = words_of(training, found, vocabulary)
    for node, one in found.items():
        layer, feature = run.nodes.place(node)
        leading = words[node].leading or [text for text, _ in words[node].top]
        card = FeatureCard(
            id=feature,
            layer=layer,
            fired=int(run.count[node]),
            label=label(one.rule, leading, scores.get(node)),
            label_score=scores.get(node),
            rule=one.rule,
            top_tokens=words[node].top,
            contexts=contexts[node],
        )
        yield run.nodes.name(node), card


def label(rule: Rule | None, tokens: list[str], score: float | None) -> str:
    """Such as `United | U`, `1 to 3 after If` or `1 before ( (weak)`."""
    low, high = (rule.lag_low, rule.lag_high) if rule else (0, 0)
    if high <= 0:
        when = f"{-high} before " if high else ""
    else:
        when = f"{low} after " if low == high else f"{low} to {high} after "
    words = " | ".join(list(dict.fromkeys(map(shown, tokens)))[:3])
    return when + words + ("" if score is not None and score >= WEAK else " (weak)")


def _promoted(
    nodes: list[int], run: Run, unembedding: Tensor, vocabulary: Vocabulary
) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """Only tokens of the run's own text compete, since the rows of untrained ones would win by their size."""
    seen = np.bincount(np.concatenate([codes.tokens for codes in run.training_codes]))
    ids, directions = np.flatnonzero(seen >= min(_SEEN, seen.max())), torch.from_numpy(run.directions)
    unembedding = unembedding[ids] - unembedding[ids].mean(0)
    for first in range(0, len(nodes), 256):
        some = nodes[first : first + 256]
        top = product(directions[some], unembedding.T).topk(min(PROMOTED, len(ids))).indices
        for node, tokens in zip(some, ids[top.numpy()].tolist(), strict=True):
            yield run.nodes.name(node), {"promotes": list(map(vocabulary.spelled, tokens))}
