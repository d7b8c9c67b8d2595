"""aggregate, probe and eval, checked against counts made one token at a time."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import tempsae
from tempsae import InputError
from tempsae.evidence import prediction
from tempsae.evidence.counts import interval
from tempsae.evidence.token_control import token_controls
from tempsae.fit.refit.moments import Moments
from tempsae.fit.refit.solver import refit
from tempsae.graph.keys import Link
from tempsae.graph.occurrences import Tallies, tally
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.folder import Run
from tempsae.runs.graph import PASSAGES
from tempsae.sequences.codes import CodeFiles, Codes
from tempsae.store.split import split
from tests import tiny
from tests.fit.test_refit import codes_of


def held_out(store, run):
    """Each held-out sequence with its dense codes, zero where masked."""
    store, model = tempsae.open_store(store), tempsae.load(run)
    chosen = set(split(store).held_out.tolist())
    return [(s, model.encode(s.activations) * s.mask[:, None]) for number, s in enumerate(store) if number in chosen]


def test_aggb_is_the_signed_largest_entry_over_the_lags(text_run):
    tempsae.aggregate(text_run, dense=True, min_lag=2)
    saved, model = safetensors.numpy.load_file(text_run / "aggB.safetensors"), tempsae.load(text_run)
    stack = torch.stack([model.B(lag) for lag in range(2, model.tau + 1)])
    lag = stack.abs().argmax(0)
    expected = stack.gather(0, lag[None])[0].numpy()
    assert np.array_equal(saved["aggB"], expected) and len(saved["weight"]) == np.count_nonzero(expected) > 0
    assert np.array_equal(saved["weight"], expected[saved["target"], saved["source"]])
    assert np.array_equal(saved["lag"], lag[saved["target"], saved["source"]] + 2)


def test_ranking_options(text_run):
    def delayed(**options):
        return [edge for edge in tempsae.aggregate(text_run, top=5000, **options).edges if edge.lag]

    for rank, name in [("standardised", "strength"), ("raw", "weight")]:
        sizes = [abs(getattr(edge, name)) for edge in delayed(rank=rank)]
        assert sizes == sorted(sizes, reverse=True)
    assert not any(edge.source == edge.target for edge in delayed())
    assert any(edge.source == edge.target for edge in delayed(self_edges=True))
    count = Run(text_run).relations.count
    assert min(min(count[edge.source], count[edge.target]) for edge in delayed(min_count=400)) >= 400
    with pytest.raises(InputError, match="tau, 4"):
        delayed(min_lag=5)


def test_probe_reads_phrases_back(text_store, text_run):
    tempsae.aggregate(text_run, rank="standardised")
    result = tempsae.probe(text_run, threshold=0)
    assert result.prompts == len(held_out(text_store, text_run))
    marked = {
        (one.text[slice(*one.source_span)].strip(), one.text[slice(*one.target_span)].strip(), edge.lag)
        for edge in result.edges
        for one in edge.examples
    }
    assert {("United", "States", 1), ("New", "York", 1)} <= marked
    assert all(len(edge.examples) <= PASSAGES and edge.source_label for edge in result.edges)


def test_probe_counts_what_passes_the_threshold_and_marks_what_does_not(text_store, text_run):
    z = torch.cat([z for _, z in held_out(text_store, text_run)])
    threshold = float(z.amax(0).median()) + 1e-4
    features = tempsae.probe(text_run, threshold=threshold).features
    assert all(feature.above_threshold == (z[:, feature.id] > threshold).sum() for feature in features)
    faint = [feature for feature in features if feature.fired and not feature.above_threshold]
    assert faint and all(f.top_tokens and f.contexts and all(c.below_threshold for c in f.contexts) for f in faint)


def test_probe_reads_new_text_or_another_store(tmp_path, tiny_model, text_run):
    (path := tmp_path / "new.txt").write_text(" ".join(tiny.documents(30, seed=5)))
    store = tempsae.extract(model=tiny_model, layer=1, data=path, context=32, out=tmp_path / "new").path
    fresh, stored = (
        tempsae.probe(text_run, prompts=25, threshold=0, **one) for one in ({"data": path}, {"store": store})
    )
    assert fresh.prompts == stored.prompts == 25
    np.testing.assert_allclose(*([f.max_activation for f in one.features] for one in (fresh, stored)), atol=2e-3)
    other = tempsae.extract(model=tiny_model, layer=0, data=path, out=tmp_path / "other").path
    with pytest.raises(InputError, match=r"block 0 output.*block 1 output"):
        tempsae.probe(text_run, store=other)


def test_spans_cover_whole_characters(text_store):
    text = "a 日本語 🙂 naïve"
    ids, vocabulary = (
        tiny.tokenizer()(text)["input_ids"],
        Vocabulary(text_store, tempsae.open_store(text_store).site),
    )
    offsets = tiny.tokenizer()(text, return_offsets_mapping=True)["offset_mapping"]
    assert len(ids) > len(text)
    for position, span in enumerate(offsets):
        assert vocabulary.passage(ids, [position], 99, 99) == (text, [span])
        assert vocabulary.passage(ids, [position], 0, 0)[0] == text[slice(*span)]


def test_eval_separates_structure_from_noise(text_run, trained_text_run):
    tempsae.aggregate(text_run, rank="standardised")
    result = tempsae.evaluate(text_run, against=trained_text_run)
    assert all(edge.halves == 2 and not edge.survives_shuffling for edge in result.edges[:10])
    run = Run(text_run)
    (codes,), relations = run.held_out_codes, run.relations
    z, predicted = codes.z.toarray()[codes.mask], relations.predict(codes)[codes.mask]
    plain = 1 - np.square(z - predicted).sum() / np.square(z - z.mean(0)).sum()
    assert result.r2_with_m == pytest.approx(plain, abs=0.005)
    assert result.r2_with_m > result.r2 > result.r2_own_past and result.r2_previous_token > 0.2
    assert result.split_half_overlap > 50
    assert result.shuffled_max_strength < result.edges[0].strength / 5
    common = [edge for edge in result.edges if edge.documents >= 10]
    assert common and all(edge.lift / 3 < edge.lift_low < edge.lift < edge.lift_high < 3 * edge.lift for edge in common)
    assert all(edge.recurs == 1 for edge in result.edges) and result.against[0].matched_share == 1


def test_cross_entropy_recovered_is_that_of_a_plain_hook(text_store, text_run):
    network, model, losses = tiny.network("gpt_neox"), tempsae.load(text_run), np.zeros(3)
    counted = 0
    for sequence, _ in held_out(text_store, text_run):
        for arm, spliced in enumerate((lambda x: x, lambda x: model.decode(model.encode(x)), torch.zeros_like)):

            def hook(_, __, x, spliced=spliced, used=sequence.mask):
                return torch.where(used[:, None], spliced(x), x)

            with network.gpt_neox.layers[1].register_forward_hook(hook), torch.no_grad():
                logits = network(sequence.tokens[None]).logits[0, :-1]
            each = torch.nn.functional.cross_entropy(logits, sequence.tokens[1:], reduction="none")
            losses[arm] += each[sequence.mask[:-1]].sum().item()
        counted += int(sequence.mask[:-1].sum())
    clean, spliced, zeroed = losses
    expected = (zeroed - spliced) / (zeroed - clean)
    whole, sampled = tempsae.evaluate(text_run), tempsae.evaluate(text_run, splice_tokens=200)
    assert abs(expected - 1) > 0.005 and whole.ce_recovered == pytest.approx(expected, abs=0.001)
    assert whole.ce_tokens == counted and 100 < sampled.ce_tokens < 250
    assert f'"ce_tokens":{sampled.ce_tokens}' in tempsae.report(text_run).path.read_text("utf-8").replace(" ", "")


def test_unrelated_runs_share_no_edges_and_other_activations_are_refused(tmp_path, text_run, text_store, array_store):
    untrained = tempsae.train(text_store, out=tmp_path / "a", latents=40, topk=0, tau=1, tokens=256).path
    assert tempsae.evaluate(text_run, against=untrained, splice_tokens=0).against[0].delayed == 0
    other = tempsae.train(array_store, out=tmp_path / "b", latents=8, topk=2, tau=1, tokens=256).path
    with pytest.raises(InputError, match="cannot be matched"):
        tempsae.evaluate(text_run, against=other)
    with pytest.raises(InputError, match="trained on an array"):
        tempsae.probe(other)


def bigram_world(folder, seed):
    """Feature 0 is token 0, which decides feature 1 next. Feature 2 decides feature 3 next, whatever its token."""
    generator = np.random.default_rng(seed)
    tokens, z = generator.integers(8, size=6000).astype(np.int32), np.zeros((6000, 4))
    z[:, 0], z[:, 2] = (tokens == 0) * generator.uniform(0.9, 1.1, 6000), generator.random(6000) < 1 / 8
    z[1:, 1], z[1:, 3] = (tokens == 0)[:-1] * generator.uniform(0.9, 1.1, 5999), z[:-1, 2]
    codes = codes_of(z, [100] * 60)
    path = folder / f"{seed}.safetensors"
    safetensors.numpy.save_file(Codes(codes.z, codes.mask, codes.position, tokens, codes.document).arrays(), path)
    return CodeFiles([path], 4)


def test_an_edge_that_a_bigram_table_knows_is_not_marked(tmp_path):
    edges = [Link("delayed", 0, 1, 1, 1.0, 1.0), Link("delayed", 2, 3, 1, 1.0, 1.0)]
    assert [found["beyond_token"] for found in token_controls(edges, bigram_world(tmp_path, 0))] == [False, True]


@pytest.mark.parametrize(("lag", "rates"), [(1, (0, 1 - 0.025**0.5)), (40, (0.025**0.5, 1))])
def test_an_edge_in_two_documents_gets_the_interval_of_two_trials(lag, rates):
    z = np.zeros((1000, 2))
    z[[10, 110], 0], z[50::100, 1] = 1, 1
    counts = tally([codes_of(z, [100] * 10)], [Link("delayed", 0, 1, lag, 1.0, 1.0)], np.arange(10))
    assert interval(counts)[:, 0] == pytest.approx(np.array(rates) / 0.01)


@pytest.mark.parametrize("documents", [1, 2, 3, 30])
def test_lift_intervals_cover_the_truth_when_documents_differ(documents):
    generator = np.random.default_rng(documents)
    chances = np.zeros((100, 300))
    chances[:documents] = 20
    support = generator.binomial(chances.astype(int), generator.beta(1, 1, chances.shape)).astype(float)
    target, tokens = np.full_like(chances, 30), np.full((100, 1), 1000.0)
    low, high = interval(Tallies(support, chances, target, *[None] * 3, tokens, *[None] * 3, np.ones(300)))
    assert ((low <= 0.5 / 0.03) & (high >= 0.5 / 0.03)).mean() >= 0.9


def test_r2_gives_each_predictor_its_planted_share(tmp_path):
    training, test = bigram_world(tmp_path, 0), bigram_world(tmp_path, 1)
    moments = Moments(training, 4, 2, torch.device("cpu"))
    full, past, own = (refit(moments, 0.005, sources) for sources in ("all", "delayed", "own"))
    scores = prediction.score(training, test, full, past, own, True, 0)
    found = (scores.r2, scores.r2_own_past, scores.r2_previous_token, scores.r2_baselines, scores.r2_added)
    assert found == pytest.approx((0.5, 0, 0.25, 0.25, 0.25), abs=0.03)

    (codes,) = test  # with the places that only the relations explain marked as repeated
    marked = replace(test, repeated=[codes.z[:, [3]].toarray()[:, 0] > 0])
    unfair = prediction.score(training, marked, full, past, own, True, 0)
    assert (unfair.r2_added, scores.r2_added_unrepeated) == pytest.approx([scores.r2_added] * 2, abs=1e-4)
    assert unfair.r2_added_unrepeated < 0.1
