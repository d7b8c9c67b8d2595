"""Explanations of features, from their contexts and from an explainer.

Each is made from training text, and scored on held-out passages. The tables `contexts` and `explanations` go over the
cards in that order, and a row has a `label` only if it earned one.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tempsae.base import progress
from tempsae.features.cards import WEAK
from tempsae.features.context_labels import ContextRule, find_context, strongest_sources
from tempsae.features.detection import FEWEST, Passages, Sampler
from tempsae.graph.features import Rule
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.graph import Graph
from tempsae.runs.tables import Values

if TYPE_CHECKING:  # these need the OpenAI client
    from tempsae.features.explainer import Explainer
    from tempsae.features.replies import NoReply

SHOWN = 8  # training passages that an explainer sees
_TRAINING, _HELD_OUT = 1000, 400  # passages at most, that word a context and that score it
_BATCH = 256  # features
_LESSONS = 3  # sets of training passages that are tried, where a server refuses one


@dataclass
class _Case:
    """One feature's passages, and the labels that an explanation of it must beat."""

    training: Passages
    held_out: Passages
    rule: Rule | None
    context: ContextRule | None = None


def explain_nodes(
    graph: Graph, nodes: list[int], vocabulary: Vocabulary, explainer: "Explainer | None", passages: int
) -> tuple[list[int], list[int]]:
    """Save their rows. Returns the nodes that are too rare to score, and those for which replies are missing."""
    run, name = graph.run, graph.nodes.name
    strengths, rare, unanswered = run.weights.strengths(), [], []
    for start in range(0, len(nodes), _BATCH):
        some = nodes[start : start + _BATCH]
        training, held_out = Sampler(run.training_codes, some), Sampler(run.held_out_codes, some)
        cases, rows = {}, {}
        for done, node in enumerate(some, start + 1):
            progress.step("Finding contexts", done, len(nodes))
            case = _Case(training.draw(node, _TRAINING), held_out.draw(node, _HELD_OUT), graph.card(node).rule)
            if min(len(case.training), len(case.held_out)) < FEWEST:
                rare.append(node)
                continue
            offered = [
                rule.tokens for source in strongest_sources(strengths, node) if (rule := graph.card(source).rule)
            ]
            context = find_context(training, node, case.training, offered) if offered else None
            cases[node] = case
            rows[name(node)] = _context_row(case, context, held_out, node, vocabulary) if context else {}
        graph.table("contexts", "features").add({}, rows, overwrite=True)

        if explainer:
            asked = _explainer_rows(explainer, cases, passages, vocabulary)
            made_with = {"explainer": explainer.name, "passages": passages}
            rows = {name(node): row for node, row in asked.items()}
            graph.table("explanations", "features").add(made_with, rows, overwrite=True)
            unanswered += [node for node in cases if node not in asked]
    return rare, unanswered


def _scored(text: str, answers: np.ndarray, passages: Passages, case: _Case) -> Values:
    score, rule_score = passages.score(answers), passages.score(passages.holds(case.rule))
    row = {"explanation": text, "explanation_score": score, "rule_score": rule_score, "scored_passages": len(passages)}
    no_worse = case.context is None or score >= passages.score(case.context.holds(passages))
    return row | {"label": text} if passages.beats_chance(score) and score > rule_score and no_worse else row


def _context_row(case: _Case, context: ContextRule, held_out: Sampler, node: int, vocabulary: Vocabulary) -> Values:
    """A context must also beat the token rule by the measure that chose that rule: its correlation."""
    every = held_out.every
    values = held_out.activations(node)[every.rows]
    own, of_rule = (_correlation(held, values) for held in (context.holds(every), every.holds(case.rule)))
    text = context.label(case.training, vocabulary)
    row = _scored(text, context.holds(case.held_out), case.held_out, case)
    if row.pop("label", None) and own > of_rule:
        case.context = context
        row |= {"label": text + ("" if own >= WEAK else " (weak)"), "label_score": own}
    return row


def _correlation(held: np.ndarray, values: np.ndarray) -> float:
    return float(np.corrcoef(held, values)[0, 1]) if held.any() and not held.all() else 0.0


def _explainer_rows(
    explainer: "Explainer", cases: dict[int, _Case], count: int, vocabulary: Vocabulary
) -> dict[int, Values]:
    """For the features whose every question got a readable reply, but for passages that the server refuses."""
    described = _descriptions(explainer, cases, vocabulary)
    tests = {node: cases[node].held_out.first(count) for node in described}
    questions = [
        {"description": text} | passage for node, text in described.items() for passage in tests[node].texts(vocabulary)
    ]
    verdicts, rows = iter(explainer.detect(questions)), {}
    for node, text in described.items():
        own = [next(verdicts) for _ in range(len(tests[node]))]
        # A refused passage takes its partner with it, so that a constant answer still scores 0.5.
        is_refused = np.array(list(map(_is_refusal, own)))
        kept = np.flatnonzero(~is_refused.reshape(-1, 2).any(1).repeat(2))
        answers = [own[index] for index in kept]
        if 2 * len(kept) >= len(own) and all(isinstance(one, bool) for one in answers):
            row = _scored(text, np.array(answers), tests[node].only(kept), cases[node])
            marks = {"label_by": explainer.name, "label_score": None} if "label" in row else {}
            rows[node] = row | marks | {"explainer": explainer.name}
    return rows


def _descriptions(explainer: "Explainer", cases: dict[int, _Case], vocabulary: Vocabulary) -> dict[int, str]:
    described: dict[int, str] = {}
    waiting = list(cases)
    for turn in range(_LESSONS):
        lessons = {}
        for node in waiting:
            firings = np.flatnonzero(cases[node].training.fires)[turn * SHOWN : (turn + 1) * SHOWN]
            if len(firings):
                lessons[node] = cases[node].training.only(firings).texts(vocabulary)
        replies = dict(zip(lessons, explainer.describe(list(lessons.values())), strict=True))
        described |= {node: reply for node, reply in replies.items() if isinstance(reply, str)}
        waiting = [node for node, reply in replies.items() if _is_refusal(reply)]
    return described


def _is_refusal(reply: "str | bool | NoReply") -> bool:
    return not isinstance(reply, str | bool) and reply.why == "refused"
