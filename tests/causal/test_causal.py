"""`intervene` on a linear model, built so that we know which edges are causal.

Each word's embedding is one feature. The first word has two, a lever and a bystander, which predict the same things.
Only the lever causes them: the head turns it into the word EFFECT, and attention carries it to ECHO at later tokens.
"""

import copy
import json
import re
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import tempsae
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.causal import experiment, trials
from tempsae.causal.experiment import Experiment
from tempsae.causal.verdicts import judge
from tempsae.evidence.methods import method_for
from tempsae.graph.edge import CausalTest, Edge
from tempsae.graph.keys import Link
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import Wanted, resolve
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tests import tiny

WORDS = re.findall(r" \w+", " United States cat dog runs over hill river red and blue to be sure ad")
LEVER, EFFECT, BYSTANDER, ECHO, FEATURES, CONSTANT, WIDTH = 0, 1, 15, 16, 17, 17, 18
TARGET = {"steer": EFFECT, "ablate": EFFECT, "patch": ECHO}
each_mode = pytest.mark.parametrize("mode", TARGET)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("causal"), tiny.tokenizer()("".join(WORDS))["input_ids"]
    shape = {"hidden_size": WIDTH, "num_hidden_layers": 2, "tie_word_embeddings": False, "rms_norm_eps": 1e6}
    network = tiny.network("llama", **shape)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight.fill_(1e3 * ("norm" in name))  # with that epsilon, a norm does nothing
        embeddings, attention = network.model.embed_tokens.weight, network.model.layers[0].self_attn
        embeddings[ids, range(len(ids))] = embeddings[ids[LEVER], BYSTANDER] = embeddings[:, CONSTANT] = 1
        attention.v_proj.weight[0, LEVER] = attention.o_proj.weight[ECHO, 0] = 1
        network.lm_head.weight[ids, CONSTANT] = 20
        network.lm_head.weight[ids[EFFECT], LEVER] = 6
    generator = np.random.default_rng(0)
    phrases = [WORDS[0] + WORDS[1], *WORDS[2:]]
    lines = (json.dumps({"text": "".join(generator.choice(phrases, 28))}) for _ in range(700))
    (folder / "text.jsonl").write_text("\n".join(lines))
    sae = StandardSAE(StandardSAEConfig(d_in=WIDTH, d_sae=FEATURES))
    sae.W_enc.data, sae.W_dec.data = torch.eye(WIDTH, FEATURES), torch.eye(FEATURES, WIDTH)
    sae.b_dec.data[CONSTANT] = 1
    sae.save_model(folder / "sae")
    model = tiny.save_network(folder / "model", network)
    store = tempsae.extract(model=model, layer=0, data=folder / "text.jsonl", out=folder / "store").path
    return tempsae.train(store, sae=folder / "sae", tau=2, out=folder / "run").path


@pytest.fixture
def run(planted, tmp_path):
    return Run(shutil.copytree(planted, tmp_path / "planted"))


def link(source, target, low=1, high=None, weight=1.0):
    return Link("delayed", source, target, low, weight, weight, lag_low=low, lag_high=high or low)


def method(run, mode, samples, seed, batch_size=None):
    kind, _ = method_for(run, mode)
    return kind(run, LanguageModel(run.site, torch.device("cpu")), mode, samples, seed, 1.5, batch_size)


def estimates(run, mode, links, samples=64, seed=0, batch_size=None):
    shutil.rmtree(run.path / "work", ignore_errors=True)  # so that they are measured afresh
    return Experiment(Graph(run), method(run, mode, samples, seed, batch_size)).estimates(links)


def judged(run, mode, links, **options):
    return judge(mode, links, estimates(run, mode, links, **options), 0.05, 0.05)


@each_mode
@pytest.mark.parametrize("seed", range(2))
def test_a_causal_edge_passes_and_one_that_shares_a_cause_does_not(run, mode, seed):
    links = [link(LEVER, TARGET[mode]), link(BYSTANDER, TARGET[mode]), link(LEVER, TARGET[mode], weight=-1)]
    causal, shared, opposed = judged(run, mode, links, seed=seed)
    assert (causal.verdict, causal.reason, opposed.verdict) == ("pass", None, "fail")
    assert 0 < causal.effect_low < causal.effect < causal.effect_high and "sign" in opposed.reason
    assert shared.verdict != "pass" and shared.effect_low <= 0
    if mode != "steer":
        assert shared.verdict == "fail" and shared.effect_high < 0.25 * causal.effect / causal.effect_share
        assert (causal.beats_other_feature, shared.beats_other_feature) == (True, False)


def test_the_effects_are_those_that_the_model_was_built_with(run):
    (ablated, late), (steered,) = (
        judged(run, mode, links, samples=1000)
        for mode, links in [("ablate", [link(LEVER, EFFECT), link(LEVER, EFFECT, 2)]), ("steer", [link(LEVER, EFFECT)])]
    )
    chance, likely = 1 / len(WORDS), np.exp(6) / (np.exp(6) + len(WORDS) - 1)
    assert ablated.effect == pytest.approx(likely - chance, abs=0.05) and late.verdict != "pass"
    assert steered.effect == pytest.approx(1 - chance, abs=0.12)
    # Attention is uniform, so a lever adds to ECHO one over the number of tokens so far.
    edge = link(LEVER, ECHO, 2, 4)
    (places,), (patched,) = trials.firings(run, [edge], 20, 128, True), judged(run, "patch", [edge], samples=20)
    added = np.mean([sum(1 / (place.at + 1 + lag) for lag in (2, 3, 4)) for place in places])
    assert patched.tested_documents == 20 and 0.85 * added < patched.effect < added  # the usual level stays


def test_a_passage_shows_the_edit(run):
    (patched,), (ablated,) = (judged(run, mode, [link(LEVER, TARGET[mode])]) for mode in ("patch", "ablate"))
    for test in (patched, ablated):
        before, after = test.edited.before, test.edited.after
        assert before.text[slice(*before.source_span)] == after.text[slice(*after.source_span)] == " United"
        assert before.source_activation == 1 > 0.2 > after.source_activation
        assert before.target_activation > after.target_activation
        assert before.text[slice(*before.target_span)] == " States"
        assert (after.text == before.text) == (test is patched)


@each_mode
def test_three_contexts_are_inconclusive(run, mode):
    (places,) = trials.firings(run, [link(LEVER, ECHO)], 3, 128, True)
    run.held_out_codes = run.held_out_codes.in_documents(np.array([place.document for place in places]))
    (test,) = judged(run, mode, [link(LEVER, TARGET[mode])])
    assert (test.verdict, test.tested_documents) == ("inconclusive", 3) and "too few contexts" in test.reason


@each_mode
def test_pairs_with_no_effect_do_not_pass(run, mode):
    links = [link(source, target) for source in range(2, 7) for target in (EFFECT, 9, 10, ECHO)]
    found = estimates(run, mode, links)
    assert all(
        judge(mode, [one], [own], 0.05, 0.05)[0].verdict != "pass" for one, own in zip(links, found, strict=True)
    )


@each_mode
def test_a_result_depends_on_no_batch_and_no_other_edge(run, text_run, mode):
    """The planted model has large effects, and the random one has attention that depends on position."""
    busiest = np.argsort(-Run(text_run).relations.count)[:3].tolist()
    for one, source, target, c in ((run, LEVER, TARGET[mode], 5), (Run(text_run), *busiest)):
        links = [link(source, target, 1, 2), link(c, target, 4), link(source, 3), link(2, c, 2, 3)]
        together = estimates(one, mode, links, samples=8)[0]
        (alone,) = estimates(one, mode, links[:1], samples=8, batch_size=1)
        assert together.effect.mean if one is run else together.level
        assert (alone.fired, alone.edited.after.text) == (together.fired, together.edited.after.text)
        assert alone.level == pytest.approx(together.level, abs=1e-5)
        for name in ("effect", "check"):
            assert vars(getattr(alone, name)) == pytest.approx(vars(getattr(together, name)), abs=1e-5)


def test_each_part_of_a_patch_shows_progress_before_its_edges_are_done(run):
    events = []
    with progress.listen(events.append):
        tempsae.intervene(run.path, mode="patch", edge=f"{LEVER}:{ECHO}:1-2", samples=8, seed=7, batch_size=1)
    before = events[: [event.text for event in events].index("Patching")]
    for stage in ("Running the trials", "Finding the heads", "Swapping the top heads", "Reading the predictions"):
        *earlier, last = (event for event in before if event.text == stage)
        assert earlier and earlier[0].done < last.done == last.total


def test_an_interrupted_test_resumes(run, monkeypatch):
    monkeypatch.setattr(experiment, "GROUP_TRIALS", 1)
    events, options = [], {"mode": "patch", "top": 3, "samples": 8}

    def interrupt(event):
        if (event.text, event.done) == ("Patching", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), progress.listen(interrupt):
        tempsae.intervene(run.path, **options)
    with progress.listen(events.append):
        _, resumed = (tempsae.intervene(run.path, **options, seed=seed) for seed in (5, 123))
    assert [event.done for event in events if event.text == "Patching"] == [1, 2, 3, 1]
    for folder in ("work", "evidence"):
        shutil.rmtree(run.path / folder)
    assert resumed.edges[0].effect is not None
    assert [edge.tests for edge in resumed.edges] == [
        edge.tests for edge in tempsae.intervene(run.path, **options).edges
    ]


def test_an_edge_that_fails_before_eval_is_not_called_untested():
    def finding(**evidence):
        return Edge("delayed", 0, 1, 1, 0.5, 0.5, **evidence).finding

    failed = {"patch": CausalTest(verdict="fail")}
    assert finding(tests=failed) == "not confirmed"
    assert finding() == finding(tests=failed, needs_retest=["patch"]) == "untested"


def test_the_modes_stand_side_by_side_and_steering_hides_no_patch(run):
    pairs = [f"{LEVER}:{ECHO}:1-2", f"{LEVER}:{EFFECT}:1", f"{BYSTANDER}:{EFFECT}:1"]
    patched, steered = tempsae.intervene(run.path, edge=pairs), tempsae.intervene(run.path, mode="steer", edge=pairs)
    assert (patched.mode, steered.mode) == ("patch", "steer")
    assert steered.passed + steered.failed + steered.inconclusive == steered.tested == 3
    shown = tempsae.show(run.path, edge=pairs).edges
    assert [edge.finding for edge in shown] == ["model carries it", "model writes it", "text regularity"]
    for one, other, edge in zip(patched.edges, steered.edges, shown, strict=True):
        assert edge.tests == other.tests == {"patch": one.tests["patch"], "steer": other.tests["steer"]}
        assert (one.mode, other.mode, edge.mode, edge.effect) == ("patch", "steer", "patch", one.effect)


def test_the_least_effect_is_judged_anew_without_the_model(run, monkeypatch):
    (edge,) = tempsae.intervene(run.path, edge=f"{LEVER}:{ECHO}:1-2").edges
    monkeypatch.setattr(LanguageModel, "loaded", None)
    (strict,) = tempsae.intervene(run.path, edge=edge.key, least_effect=1).edges
    assert (edge.verdict, strict.effect, strict.least_effect) == ("pass", edge.effect, 1) and strict.verdict != "pass"


@pytest.mark.parametrize("opening", [[], [0]])
def test_the_clean_arm_is_the_stored_state(tmp_path, text_file, opening):
    """With a BOS and without, in a model whose attention reaches far."""
    from tokenizers.processors import TemplateProcessing

    folder, tokenizer = tmp_path / "model", copy.deepcopy(tiny.tokenizer())
    tiny.network("llama", initializer_range=0.2).save_pretrained(folder)
    if opening:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{tiny.END} $A", None, [(tiny.END, 0)])
    tokenizer.save_pretrained(folder)
    store = tempsae.extract(model=folder, layer=1, data=text_file, tokens=3000, context=64, out=tmp_path / "store").path
    run = Run(tempsae.train(store, latents=32, topk=4, tau=3, tokens=3000, alpha=0, out=tmp_path / "run").path)
    (codes,) = run.held_out_codes
    assert codes.tokens[: len(opening)].tolist() == opening
    source, target = np.argsort(-run.count)[:2].tolist()
    for mode in TARGET:
        test = method(run, mode, 12, 0)
        (own,), z = test.trials([link(source, target, 1, 3)]), codes.z.toarray()
        starts = {codes.tokens[a:b].tobytes(): a for a, b in pairwise(codes.offsets)}
        assert mode == "steer" or max(trial.place.at for trial in own) > 24
        for index, outcome in enumerate(test.outcomes(own)):
            row = starts[own[index].place.sequence.tobytes()] + own[index].place.at
            assert outcome.source[0] == pytest.approx(z[row, source], rel=5e-3, abs=5e-3)
            assert mode != "patch" or outcome.target[0] == pytest.approx(
                z[row + 1 : row + 4, target], rel=5e-3, abs=5e-3
            )


def test_a_model_with_random_weights_carries_no_edge(text_run):
    """Its text has fixed phrases, which hold in held-out text whatever the model is."""
    tempsae.aggregate(text_run, rank="standardised", top=12)
    tempsae.evaluate(text_run, splice_tokens=0)
    for mode in TARGET:
        edges = tempsae.intervene(text_run, mode=mode, samples=24).edges
    findings = [edge.finding for edge in edges if len(edge.tests) == 3]
    assert len(findings) == 12 and "text regularity" in findings and not any("model" in finding for finding in findings)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"samples": 10**9}, "--samples must be at most"),
        ({"mode": "patch", "strength": 3}, "--strength would have no effect"),
        ({"edge": "0:1", "top": 3}, "--top would have no effect"),
        ({"edge": "0:1:0"}, "lag of 1 or more"),
        ({"edge": "0:1:3"}, "lags up to 2"),
        ({"edge": "0:99"}, "99"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(run, options, cause):
    before = sorted(run.path.rglob("*"))
    with pytest.raises(InputError, match=cause):
        tempsae.intervene(run.path, **options)
    assert sorted(run.path.rglob("*")) == before


@pytest.mark.parametrize("hook", ["input", "z"])
def test_patching_refuses_a_site_that_it_cannot_reach(run, hook):
    run.site = replace(run.site, hook=hook)
    with pytest.raises(InputError, match="--mode ablate"):
        estimates(run, "patch", [link(LEVER, ECHO)])


def test_a_model_with_no_cache_is_never_sampled_and_another_model_is_never_tested(run, tmp_path):
    model = tiny.save_network(tmp_path / "mamba", tiny.network("mamba", hidden_size=WIDTH, num_hidden_layers=2))
    run.site, _ = resolve(Wanted(str(model), 0), 128, "float32", False)
    for mode in ("steer", "ablate"):
        with pytest.raises(InputError, match=r"\(mamba\) cannot be steered.*--mode patch"):
            estimates(run, mode, [link(LEVER, ECHO)])
    with pytest.raises(InputError, match=r"differ by .* from those that were stored"):  # it is not the run's model
        estimates(run, "patch", [link(LEVER, ECHO)], samples=16)
