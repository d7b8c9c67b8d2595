"""Held-out evidence: counted one token at a time, and silent on worlds with nothing in them."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import tempsae
from tempsae.evidence import contrast
from tempsae.evidence.support import support
from tempsae.graph import occurrences
from tempsae.graph.keys import Link
from tempsae.runs.folder import Run
from tempsae.runs.repeats import repeated
from tests import tiny
from tests.evidence.test_analysis import held_out
from tests.fit.test_refit import codes_of
from tests.graph import worlds

WORDS = ["cat", "dog", "runs", "over", "hill", "river", "red", "and", "blue", "to", "be", "sure"]
NOTICE = " United cat dog States hill over red runs blue river and sure be to hill cat"


@pytest.fixture(scope="module")
def grouped(tmp_path_factory, tiny_model):
    """Every document holds NOTICE. In the group `a`, `hoc` comes 2 to 4 words after `ad`; in `b`, anywhere."""
    folder, generator, lines = tmp_path_factory.mktemp("grouped"), np.random.default_rng(0), []
    for number in range(400):
        words = [f" {word}" for word in generator.choice(WORDS, 60)]
        for start in range(generator.integers(8), 50, 12):
            words[start] = " ad"
            words[generator.integers(60) if number % 2 else start + generator.integers(2, 5)] = " hoc"
        words.insert(generator.integers(60), NOTICE)
        lines.append(json.dumps({"text": "".join(words), "kind": "ab"[number % 2] if number > 2 else "rare"}))
    (folder / "text.jsonl").write_text("\n".join(lines))
    text = {"model": tiny_model, "layer": 0, "hook": "input", "data": folder / "text.jsonl", "context": 32}
    store = tempsae.extract(**text, group_field="kind", out=folder / "store").path
    tiny.token_sae(folder / "sae", [*WORDS, "ad", "hoc", "United", "States"])
    return store, tempsae.train(store, sae=folder / "sae", tau=6, out=folder / "run").path


AD, HOC, UNITED, STATES = range(12, 16)


def test_every_figure_is_a_count_of_unrepeated_held_out_text(grouped, monkeypatch):
    monkeypatch.setattr(occurrences, "_ENTRIES", 1)
    store, run = grouped
    sequences = held_out(store, run)
    seen, documents = set(), {}
    for sequence in tempsae.open_store(store):
        documents.setdefault(sequence.document, []).extend(sequence.tokens.tolist())
    ours, again = sorted({sequence.document for sequence, _ in sequences}), set()
    for document in [*(documents.keys() - set(ours)), *ours]:
        for start in range(len(documents[document]) - 12):
            passage = tuple(documents[document][start : start + 13])
            again |= {(document, start + offset) for offset in range(13) if passage in seen}
            seen.add(passage)

    links = [Link("delayed", AD, HOC, 2, 1, 1, lag_low=2, lag_high=4), Link("delayed", 0, 1, 1, 1, 1)]
    for edge in tiny.judged(run, links):
        offset, hits, repeats, chances, fired, size = Counter(), [], 0, Counter(), Counter(), Counter()
        for sequence, z in sequences:
            document, ids = sequence.document, sequence.tokens.tolist()
            for t in np.flatnonzero(sequence.mask):
                fresh = (document, offset[document] + t) not in again
                size[document] += fresh
                fired[document] += fresh and bool(z[t, edge.target])
                for lag in range(edge.lag_low, min(t, edge.lag_high) + 1):
                    chances[document] += fresh and bool(z[t - lag, edge.source])
                    if z[t - lag, edge.source] and z[t, edge.target]:
                        hits += [(document, (ids[t - lag], ids[t], lag))] * fresh
                        repeats += not fresh
            offset[document] += len(ids)
        assert (edge.support, edge.documents) == (len(hits), len({document for document, _ in hits}))
        assert edge.repeated_share == repeats / (repeats + len(hits))
        assert edge.phrase_share == pytest.approx(max(Counter(phrase for _, phrase in hits).values()) / len(hits))
        assert edge.lift == pytest.approx(len(hits) / chances.total() / (fired.total() / size.total()))
        assert edge.lift_within == pytest.approx(len(hits) / sum(chances[d] * fired[d] / size[d] for d in size))
        assert sum(counts.support for counts in edge.groups.values()) == edge.support
    assert repeats > 30


@pytest.mark.parametrize("rank", ["standardised", "general"])
def test_an_edge_that_lives_in_one_copied_passage_is_not_supported(grouped, rank):
    with pytest.warns(UserWarning, match="mostly repeats.* fewer duplicates"):
        edges = tempsae.aggregate(grouped[1], edge=f"{UNITED}:{STATES}:3", rank=rank).edges
    (edge,) = tiny.judged(grouped[1], edges)
    assert edge.strength > 0.5 and (edge.supported, edge.support, edge.repeated_share) == (False, 0, 1)
    assert "100% of its occurrences are in repeated passages." in edge.doubts


@pytest.mark.filterwarnings("ignore:No edge")
@pytest.mark.parametrize("rank", ["standardised", "general"])
def test_a_relation_of_one_group_sets_it_apart(grouped, rank):
    run = grouped[1]
    assert (AD, HOC) not in [
        (edge.source, edge.target) for edge in tempsae.aggregate(run, rank=rank, group="b").edges if edge.lag
    ]
    first = tempsae.aggregate(run, rank=rank, group="a", against_group="b").edges[0]
    (edge,) = tiny.judged(run, [first])
    assert (edge.source, edge.target) == (AD, HOC) and edge.groups["a"].lift_within > 3 > 1.5 > edge.groups[
        "b"
    ].lift_within
    for group, message in [("c", "no group 'c'.*a, b, rare"), ("rare", "too few to judge")]:
        with pytest.raises(tempsae.InputError, match=message):
            tempsae.aggregate(run, rank=rank, group=group)


def test_a_latex_table_names_the_group_of_its_edges(grouped, tmp_path):
    tempsae.aggregate(grouped[1], rank="standardised", group="a", against_group="b", name="table")
    table = tempsae.export(grouped[1], name="table", format="latex", out=tmp_path).path
    assert "Time-delayed relations in a text against b text" in table.read_text()


def test_eval_doubts_a_contrast_that_held_out_text_does_not_show(grouped, monkeypatch):
    run = Run(grouped[1])
    tempsae.aggregate(run.path, rank="general", group="a", against_group="b", name="contrast")
    edge = tempsae.evaluate(run.path, name="contrast", splice_tokens=0).edges[0]
    links = run.weights.links([run.nodes.key(edge.key)])
    (swapped,) = contrast.contrast_rows(run, links, "b", "a")
    assert (edge.doubts, swapped["doubts"]) == ([], ["Not enough evidence that it sets b apart from a."])
    monkeypatch.setattr(contrast, "FEWEST_DOCUMENTS", 99)
    (few,) = contrast.contrast_rows(run, links, "a", "b")
    assert few["doubts"] == ["Not enough evidence that it sets a apart from b: each needs 99 held-out documents."]


def test_a_negative_edge_is_shown_by_the_targets_absence(grouped):
    tempsae.aggregate(grouped[1], edge=f"{AD}:{AD}:1-6", name="absence")
    (edge,) = tempsae.probe(grouped[1], name="absence", threshold=0).edges
    assert edge.weight < 0 and len({example.text for example in edge.examples}) == 5
    assert all(example.source_activation > 0 == example.target_activation for example in edge.examples)
    assert tempsae.evaluate(grouped[1], name="absence", splice_tokens=0).edges[0].supported


@pytest.mark.filterwarnings("ignore:No edge")
@pytest.mark.parametrize("world", ["topics", "independent"])
def test_a_world_with_no_order_supports_next_to_nothing(tmp_path, world):
    generator = np.random.default_rng(0)
    z = worlds.topics(generator, 1000) if world == "topics" else worlds.fire(generator, (1000, 64, 100), 0.03)
    run, _ = worlds.trained(z, 64, generator, tmp_path, tau=6)
    for rank, least in (("standardised", 150 if world == "topics" else 30), ("general", 0)):
        edges = tiny.judged(run, tempsae.aggregate(run, rank=rank).edges)
        assert len(edges) >= least and sum(edge.supported for edge in edges) <= 10
        assert all(edge.doubts for edge in edges if not edge.supported)


def judged(z, edges):
    codes = codes_of(z.reshape(-1, z.shape[2]), [z.shape[1]] * len(z))
    found = occurrences.tally([codes], edges, np.arange(len(z)))
    return [SimpleNamespace(**row) for row in support(edges, found, [0] * len(edges), False)]


@pytest.mark.parametrize("weight", [1, -1])
@pytest.mark.parametrize("rate", [0.002, 0.02, 0.2])
def test_independent_features_are_not_supported_at_any_rate(weight, rate):
    z = worlds.fire(np.random.default_rng(0), (60, 64, 400), rate)
    edges = [Link("delayed", source, source + 200, 1, weight, weight) for source in range(200)]
    assert not any(found.supported for found in judged(z, edges))


def test_too_little_text_is_not_enough_evidence_and_a_contradicted_sign_is_named():
    z = worlds.pairs(np.random.default_rng(0), 40, 1, 2, 2, rate=0.05)
    edges = [Link("delayed", 0, 1, 2, weight, weight) for weight in (1, -1)]
    (few, _), (enough, wrong) = judged(z[:14], edges), judged(z, edges)
    assert not few.supported and few.doubts[0].startswith("Not enough evidence")
    assert (enough.supported, enough.doubts, wrong.supported) == (True, [], False) and "negative" in wrong.doubts[0]


def test_only_the_second_copy_of_thirteen_tokens_is_a_repeat():
    tokens = np.r_[0:13, 90, 0:12, 91, 0:13, 0:13]
    document = np.r_[[0] * 45, [1] * 8]  # cuts the last copy in two
    assert np.flatnonzero(repeated(tokens, document)).tolist() == list(range(27, 40))
    assert not repeated(tokens[:5], document[:5]).any()
