"""`intervene` on a model built so that we know which edges are causal.

Its blocks add nothing, so the activation is the token's embedding, and the next token depends on it alone.
CAUSE's embedding has two parts, a lever and a bystander. Both predict EFFECT perfectly in the text, but
the model's head reads only the lever.
"""

import json

import numpy as np
import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import tempsae
from tempsae.evidence.steering import Steering, judge
from tempsae.lm.language_model import LanguageModel
from tempsae.results import Edge
from tempsae.runs.folder import Run
from tests import tiny

WORDS = [
    f" {word}"
    for word in [
        "United",
        "States",
        "cat",
        "dog",
        "runs",
        "over",
        "hill",
        "river",
        "red",
        "and",
        "blue",
        "to",
        "be",
        "sure",
        "ad",
    ]
]
LEVER, EFFECT, BYSTANDER, WIDTH = 0, 1, 15, 16


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("causal"), tiny.tokenizer()("".join(WORDS))["input_ids"]
    network = tiny.network("llama", hidden_size=WIDTH, num_hidden_layers=2, tie_word_embeddings=False)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight.fill_("norm" in name)
        network.model.embed_tokens.weight[ids, range(len(ids))] = 1
        network.model.embed_tokens.weight[ids[LEVER], BYSTANDER] = 1
        network.lm_head.weight[ids] = 3
        network.lm_head.weight[ids[EFFECT], LEVER] += 2
    generator = np.random.default_rng(0)
    phrases = [WORDS[0] + WORDS[1], *WORDS[2:]]
    lines = (json.dumps({"text": "".join(generator.choice(phrases, 28))}) for _ in range(700))
    (folder / "text.jsonl").write_text("\n".join(lines))
    sae = StandardSAE(StandardSAEConfig(d_in=WIDTH, d_sae=WIDTH))
    sae.W_enc.data, sae.W_dec.data = torch.eye(WIDTH), torch.eye(WIDTH)
    sae.save_model(folder / "sae")
    model = tiny.save_network(folder / "model", network)
    store = tempsae.extract(model=model, layer=0, data=folder / "text.jsonl", out=folder / "store").path
    return tempsae.train(store, sae=folder / "sae", tau=2, out=folder / "run").path


def verdicts(run, pairs, seed=0, tests=None):
    run, edges = Run(run), [Edge("delayed", *pair, 1.0, 1.0) for pair in pairs]
    steering = Steering(run, LanguageModel(run.site, torch.device("cpu")), 2, 64, 1.5, seed)
    return [judge(edge, steering.differences(edge), 0.05, tests or len(edges)) for edge in edges]


@pytest.mark.parametrize("seed", range(3))
def test_a_causal_edge_passes_and_a_merely_correlated_one_fails(run, seed):
    causal, correlated, late = verdicts(run, [(LEVER, EFFECT, 1), (BYSTANDER, EFFECT, 1), (LEVER, EFFECT, 2)], seed)
    assert (causal.verdict, correlated.verdict, late.verdict) == ("pass", "fail", "fail")
    assert causal.effect_low > 0.5 and correlated.effect_low <= 0


def test_random_pairs_pass_no_more_often_than_the_error_rate(run):
    pairs = [(source, target, 1) for source in range(2, 15) for target in range(2, 15) if source != target]
    assert np.mean([edge.verdict == "pass" for edge in verdicts(run, pairs, tests=1)]) <= 0.05
    assert all(edge.verdict == "fail" for edge in verdicts(run, pairs))


def test_the_error_rate_holds_over_many_null_edges_and_a_wrong_sign_fails():
    generator, edge, families = np.random.default_rng(0), Edge("delayed", 0, 1, 1, 1.0, 1.0), []
    for _ in range(2000):
        families.append(False)
        for differences in generator.normal(size=(10, 64)):
            families[-1] |= judge(edge, differences, 0.05, 10).verdict == "pass"
    assert np.mean(families) <= 0.05
    edge = judge(edge, generator.normal(-5, size=64), 0.05, 10)
    assert edge.verdict == "fail" and edge.effect_high < 0


def test_the_command_judges_delayed_edges_and_only_measures_instantaneous_ones(run):
    result = tempsae.intervene(run)
    (found,) = [edge for edge in result.edges if edge.lag == 1 and edge.target == EFFECT and edge.strength > 0.5]
    (alone,) = verdicts(run, [found.key], seed=123, tests=result.tested)
    assert found.part(type(alone)) == alone and alone.verdict == {LEVER: "pass", BYSTANDER: "fail"}[found.source]
    same_token = [edge for edge in result.edges if edge.kind == "instantaneous"]
    assert same_token and all(edge.verdict is None and edge.overlap == 0 for edge in same_token)
    assert result.tested == len(result.edges) - len(same_token)
