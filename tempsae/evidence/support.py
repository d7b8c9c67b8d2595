"""Whether held-out text bears an edge out, and in words, what speaks against it.

Each document's sum of the two activations' product is set against USEFUL_LIFT times what the target's mean in that same
document would give, so a topic cannot help. The documents' differences get a one-sided t test.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import gammaincc, stdtr
from scipy.stats import false_discovery_control

from tempsae.evidence.counts import known
from tempsae.graph.edge import TOO_LITTLE, GroupCounts
from tempsae.graph.general import NEAR_DUPLICATE
from tempsae.graph.keys import Link
from tempsae.graph.occurrences import FEWEST_DOCUMENTS, GENERAL_DOCUMENTS, USEFUL_LIFT, Tallies, ratio, tally
from tempsae.sequences.codes import CodeFiles, Groups

FALSE_DISCOVERIES = 0.05
FEWEST_HELD_OUT = 15  # documents
# Features of one token compete for TopK's places and leak into one another, so an edge of M must do more.
USEFUL_LIFT_OF_M, LEAST_STRENGTH = 3.0, 0.1
CANCELLING = 0.3  # the two vectors' cosine, as a share of the strength and against its sign
GENERAL_PHRASE_SHARE, GENERAL_LIFT = 0.5, 2.0
MOST_GROUPS = 30

DENSE = {
    "supported": False,
    "finding": TOO_LITTLE,
    "doubts": ["Not enough evidence: dense features are never off, so none can be counted."],
}


def support(
    edges: Sequence[Link], found: Tallies, overlaps: Sequence[float], has_tokens: bool
) -> Iterator[dict[str, Any]]:
    """`found` is by document."""
    occurrences, expected = found.support.sum(0), found.expected.sum(0)
    lifts, p_values = ratio(occurrences, expected), _p_values(edges, found)
    weighted = np.nan_to_num(ratio(found.product.sum(0), found.expected_product.sum(0)))
    phrase_shares = known(ratio(found.commonest_phrase, occurrences * has_tokens))
    for at, (edge, lift, phrase) in enumerate(zip(edges, known(lifts), phrase_shares, strict=True)):
        documents, repeats = int(found.documents[at]), int(found.repeats[at])
        against = lacking = list(_too_little(edge, found, at))
        if not lacking:
            objections = list(_objections(edge, lift or 0.0, weighted[at]))
            lacking = [] if objections else list(_too_uncertain(edge, p_values[at]))
            against = [*objections, *lacking, *_leaks(edge, overlaps[at])]
        caveats = []
        if repeats > occurrences[at]:
            caveats.append(f"{repeats / (repeats + occurrences[at]):.0%} of its occurrences are in repeated passages.")
        if edge.lag and edge.sign > 0 and phrase and phrase >= GENERAL_PHRASE_SHARE and documents >= FEWEST_DOCUMENTS:
            caveats.append(f"One fixed phrase makes up {phrase:.0%} of it.")
        if not against and lift and 1 / USEFUL_LIFT < lift < USEFUL_LIFT:
            caveats.append("It holds for the target's strong firings, and hardly for its faint ones.")
        narrow = _why_not_general(edge, documents, lift or 0.0, phrase or 0.0) if has_tokens else None
        yield {
            "phrase_share": phrase,
            "lift_within": lift,
            "general": narrow is None if has_tokens else None,
            "why_not_general": narrow,
            "supported": not against,
            "doubts": against + caveats,
            **({"finding": TOO_LITTLE} if lacking else {}),
        }


def _why_not_general(edge: Link, documents: int, lift: float, phrase: float) -> str | None:
    if edge.sign < 0:
        return "a negative edge has no wordings to count"
    if documents < GENERAL_DOCUMENTS:
        return f"it occurs in {documents} held-out documents, where {GENERAL_DOCUMENTS} are needed"
    if phrase >= GENERAL_PHRASE_SHARE:
        return f"one phrase makes up {phrase:.0%} of it, where under {GENERAL_PHRASE_SHARE:.0%} is needed"
    if lift < GENERAL_LIFT:
        shown = min(lift, GENERAL_LIFT - 0.01)  # so that it is never rounded up to what is needed
        return f"its lift within documents is {shown:.3g}, where {GENERAL_LIFT:g} is needed"
    return None


def _too_little(edge: Link, found: Tallies, at: int) -> Iterator[str]:
    if (held_out := len(found.tokens)) < FEWEST_HELD_OUT:
        yield f"Not enough evidence: {FEWEST_HELD_OUT} held-out documents are needed, and the run has {held_out}."
    elif edge.sign > 0 and (count := found.documents[at]) < FEWEST_DOCUMENTS:
        yield f"Not enough evidence: it occurs in {count} of the held-out documents, repeats aside."
    elif edge.sign < 0 and (count := np.count_nonzero(found.expected[:, at])) < FEWEST_DOCUMENTS:
        yield f"Not enough evidence: both features fire in {count} of the held-out documents, repeats aside."


def _objections(edge: Link, lift: float, weighted: float) -> Iterator[str]:
    """`lift` counts firings, and `weighted` weighs them by activation."""
    if edge.sign > 0 and (lift <= 1 or weighted < USEFUL_LIFT):
        yield f"Within documents, the target is only {lift:.2g} times as likely after the source: it may be a topic."
    elif edge.sign < 0 and (lift >= 1 or weighted > 1 / USEFUL_LIFT):
        yield f"The weight is negative, yet the target is {lift:.3g} times as likely after the source."


def _too_uncertain(edge: Link, p_value: float) -> Iterator[str]:
    if p_value > FALSE_DISCOVERIES:
        yield f"Not enough evidence that it changes the target's activation by a factor of {_useful(edge):g}."


def _leaks(edge: Link, overlap: float) -> Iterator[str]:
    """What may explain away an edge of M."""
    if edge.lag:
        return
    if abs(overlap) >= NEAR_DUPLICATE:
        yield "The two features are near-duplicates."
    elif abs(edge.strength) < LEAST_STRENGTH:
        yield "It is so weak that one feature may only leak into the other."
    elif -overlap / edge.strength >= CANCELLING:
        yield "The target's vector undoes part of the source's, so it may only correct the dictionary's error."


def _useful(edge: Link) -> float:
    return USEFUL_LIFT if edge.lag else USEFUL_LIFT_OF_M


def _p_values(edges: Sequence[Link], found: Tallies) -> np.ndarray:
    """Adjusted by Benjamini and Hochberg's rule, over all the edges."""
    negative, units = np.array([edge.sign < 0 for edge in edges], bool), len(found.tokens)
    if units < 2 or not edges:
        return np.ones(len(edges))
    product, expected = found.product.astype(float), found.expected_product
    useful = np.array([_useful(edge) for edge in edges])
    excess = np.where(negative, expected / useful - product, product - useful * expected)
    t = np.nan_to_num(ratio(excess.mean(0), excess.std(0, ddof=1) / units**0.5))
    # A rare target is absent from every document alike, which a t test would take for certainty. So the meetings of
    # the two features' runs must also be too few for a Poisson count.
    meetings, by_chance = found.support.sum(0) / found.clump, found.expected.sum(0) / found.clump
    absent_by_chance = gammaincc(meetings + 1, by_chance / useful)
    return false_discovery_control(np.maximum(stdtr(units - 1, -t), absent_by_chance * negative))


def by_group(edges: Sequence[Link], held_out: CodeFiles, groups: Groups) -> list[dict[str, Any]]:
    """For the MOST_GROUPS groups with the most held-out documents."""
    sizes = np.bincount(groups.of_document[held_out.documents()])
    records: list[dict[str, Any]] = [{"groups": {}} for _ in edges]
    for number in np.sort(np.argsort(-sizes, kind="stable")[: min(MOST_GROUPS, np.count_nonzero(sizes))]):
        found = tally(held_out.in_documents(np.flatnonzero(groups.of_document == number)), edges)
        lifts = known(ratio(found.support[0], found.expected[0]))
        for record, count, documents, lift in zip(records, found.support[0], found.documents, lifts, strict=True):
            record["groups"][groups.names[number]] = GroupCounts(int(count), int(documents), lift)
    return records
