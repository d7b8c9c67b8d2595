"""Worth, the test through the target, and the gain from context, in a model with two planted heads.

Head 2 copies `river` from 3 to 6 tokens back, and what it writes raises `hill`, which the text then often has. Head 3
copies `dog` more strongly, to a feature that nothing reads.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import tempsae
from tempsae.artifacts import files
from tempsae.circuits import making, saving, through
from tempsae.circuits.cut import CutModel
from tempsae.circuits.drawing import evenly, inclusion_chances
from tempsae.circuits.shortlist import Shortlist
from tempsae.runs.folder import Run
from tests import planted_circuit as planted
from tests import tiny
from tests.circuits.test_weighing import block, codes
from tests.lm import families
from tests.planted_circuit import CONTEXT, COPIED, HEAD, HEADS, LAGS, LAYER, WIDTH, WORD, WORDS

DOG, HILL, UNREAD = 1, 3, COPIED + 1
USED, IDLE = f"0/{WORD}:2/{COPIED}:3-6", f"0/{DOG}:2/{UNREAD}:3-6"


def network():
    model, size = planted.network(), WIDTH // HEADS
    attention = model.transformer.h[LAYER].attn
    by_head = attention.c_attn.weight.view(WIDTH, 3, HEADS, size)
    by_head[:, :, HEAD + 1] = by_head[:, :, HEAD]
    by_head[[WORD, DOG], 2, HEAD + 1, 0] = torch.tensor([0.0, 1.0])
    attention.c_proj.weight[(HEAD + 1) * size, UNREAD] = 8

    # An output matrix of its own, which reads just COPIED, and the ballast as a constant.
    head, final = torch.zeros_like(model.lm_head.weight), model.transformer.ln_f
    final.weight.fill_(float(model.transformer.wpe.weight[0].std(correction=0)))
    head[planted.ids(), 92], head[planted.ids(), 93] = 0.025, -0.025
    head[planted.ids()[HILL], [COPIED, 90]] = torch.tensor([2.0, -2.0])  # the second undoes the norm's centring
    model.lm_head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(head), False
    return model


def text(path, documents):
    """As that model would write it."""
    generator, words = np.random.default_rng(0), np.zeros((documents, CONTEXT), int)
    for at in range(CONTEXT - 1):
        logits = generator.gumbel(size=(documents, len(WORDS)))
        logits[:, HILL] += 2 * (words[:, max(0, at - LAGS[1]) : max(0, at - LAGS[0] + 1)] == WORD).sum(1)
        words[:, at + 1] = logits.argmax(1)
    path.write_text("".join(json.dumps({"text": "".join(f" {WORDS[one]}" for one in row)}) + "\n" for row in words))
    return path


def two_runs(folder, documents):
    model, data, runs = tiny.save_network(folder / "model", network()), text(folder / "text.jsonl", documents), []
    for layer, features in ((0, len(WORDS)), (2, len(WORDS) + 2)):
        store = tempsae.extract(
            model=model, layer=layer, data=data, context=CONTEXT, out=folder / f"store-{layer}"
        ).path
        sae = planted.sae(folder / f"sae-{layer}", features)
        runs.append(tempsae.train(store, sae=sae, tau=1, out=folder / f"run-{layer}").path)
    return runs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return two_runs(tmp_path_factory.mktemp("two-heads"), 600)


@pytest.fixture(scope="module")
def made(runs):
    """Read only: the default circuit."""
    return tempsae.circuit(runs, out=runs[0].parent / "circuit")


def test_the_target_that_is_used_is_weighed_and_gives_back_all_the_gain(made):
    assert made.targets == 1 and list(Run(made.path).circuit.targets) == [len(WORDS) + COPIED]
    assert made.context.gain_low > 0.1 and made.context_explained == pytest.approx(1, abs=0.01)
    assert made.context.dictionary == pytest.approx(1, abs=0.01) and made.context.curve[-1].random < 0.01

    # The cut model gives every word the same chance.
    assert made.context.cut_loss == pytest.approx(np.log(len(WORDS)), abs=0.01)


def test_another_target_says_that_it_was_not_weighed_and_can_be_added(runs, made, tmp_path):
    circuit, events = shutil.copytree(made.path, tmp_path / "circuit"), []
    with tempsae.listen(events.append):
        shown = tempsae.show(circuit, feature=f"2/{UNREAD}", edge=IDLE)
    assert (shown.features[0].weighed, shown.edges[0].finding) == (False, "not weighed")
    assert any(f"--target 2/{UNREAD} --out {circuit}" in event.text for event in events)

    before = tempsae.intervene(circuit, edge=USED, samples=8).edges
    with pytest.warns(UserWarning):
        assert tempsae.aggregate(circuit, target=f"2/{UNREAD}").edges == []
    assert tempsae.circuit(runs, target=f"2/{UNREAD}", out=circuit).targets == 2
    assert [edge.key for edge in tempsae.aggregate(circuit, target=f"2/{UNREAD}").edges] == [IDLE]
    assert tempsae.show(circuit, edge=USED).edges[0].tests == before[0].tests
    assert tempsae.show(circuit, edge=IDLE).edges[0].share > 0.5 and tempsae.info(circuit, verify=True).finished
    assert tempsae.circuit(runs, all=True, out=circuit).targets == len(WORDS) + 2


def test_the_head_that_reaches_the_output_ranks_first_and_the_other_does_nothing_through_its_target(runs, tmp_path):
    circuit = tempsae.circuit(runs, target=[f"2/{COPIED}", f"2/{UNREAD}"], out=tmp_path / "circuit").path
    result = tempsae.intervene(circuit)
    used, idle = result.edges
    assert (used.key, idle.key, used.verdict, idle.verdict) == (
        USED,
        IDLE,
        "pass",
        "pass",
    ) and idle.weight > used.weight
    assert (used.heads[0].head, idle.heads[0].head, used.family, idle.family) == (HEAD, HEAD + 1, 1, 2)
    assert used.through_predicts == [" hill"] and idle.through_predicts == []
    assert idle.through_kl < 1e-5 * used.through_kl and idle.worth < 1e-5 * used.worth
    # What the removal leaves is under the target's threshold, so it takes all of the target, and not just its share.
    assert used.effect_share == pytest.approx(1, abs=0.05)
    assert used.worth / used.share**2 == pytest.approx(used.through_kl, rel=0.4)
    assert result.listed_targets == pytest.approx(1, abs=0.01) and 0.9 < result.listed_edges <= 1.01

    # Plainly, over every held-out token: the source's removal leaves its usual share of the target, if that fires.
    (held_out,), usual = Run(circuit).held_out_codes, Run(runs[0]).relations.mean[WORD]
    z = held_out.z[:, [len(WORDS) + COPIED]].toarray()[:, 0] * held_out.fresh
    clean, edited = (
        torch.tensor(np.c_[2 * one, np.zeros((len(z), 7))]).log_softmax(1) for one in (z, usual * z * (usual * z > 0.5))
    )
    assert (
        used.through_kl_low
        < float((clean.exp() * (clean - edited)).sum()) / held_out.fresh.sum()
        < used.through_kl_high
    )


def test_a_model_with_random_weights_has_no_gain_to_explain(tiny_model, text_file, trained_text_run, tmp_path):
    store = tempsae.extract(model=tiny_model, layer=0, data=text_file, context=32, out=tmp_path / "store").path
    early = tempsae.train(store, latents=32, topk=4, tau=1, tokens=2000, refit=False, out=tmp_path / "early").path
    result = tempsae.circuit([early, trained_text_run], firings=8, context_tokens=1000, out=tmp_path / "circuit")
    assert abs(result.context_gain) < 0.01 and result.context_explained is None
    assert "no gain from context to explain" in result.summary()


def test_too_few_held_out_documents_are_not_enough_evidence(tmp_path):
    result = tempsae.circuit(two_runs(tmp_path, 40), out=tmp_path / "circuit")
    assert result.context_gain is None and "not enough evidence" in result.summary() and "--data" in result.summary()
    assert tempsae.intervene(result.path, edge=USED).edges[0].through_kl is None


@pytest.mark.parametrize("damaged", ["weights-*", "codes/training-*", "worth*"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-30] + b"\x7f" + data[-29:]])
def test_a_damaged_piece_is_made_again(runs, made, tmp_path, monkeypatch, damaged, damage):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(saving.CircuitFolder, "finish", lambda *_: 1 / 0)
        patch.setattr(making.CircuitJob, "_figures", lambda _: None)
        tempsae.circuit(runs, out=tmp_path)
    path = next(tmp_path.glob(damaged))
    path.write_bytes(damage(path.read_bytes()))
    tempsae.circuit(runs, context_tokens=256, out=tmp_path)
    assert Run(tmp_path).manifest.checksums == Run(made.path).manifest.checksums


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "gptj", "gemma2"])
def test_a_cut_token_sees_only_itself_the_one_before_and_the_masked_ones(tmp_path, family):
    model = families.opened(tiny.save_network(tmp_path, families.network(family, initializer_range=0.2)))
    blocks, text = [block(model, 0), block(model, 1)], codes(np.zeros((10, 1)), 10)
    cut = CutModel(model, blocks)
    assert cut.why_not is None
    (batch,) = cut.batches(text, "")
    batch.whole()

    def last_token(nudged):
        batch.hidden[blocks[0].site.point][0, nudged] += torch.linspace(-1, 1, 32)
        return cut.cut(batch, "none").activations[blocks[1].site.point][0, -1]

    seen = [last_token(nudged) for nudged in ([], slice(1, 8), 0, 8)]
    assert torch.equal(seen[0], seen[1]) and not torch.allclose(seen[1], seen[2]) and not torch.allclose(*seen[2:])


@pytest.mark.parametrize("family", ["mamba", "qwen3_5_text"])
def test_a_model_that_ignores_a_mask_is_not_taken_to_be_cut(tmp_path, family):
    model = families.opened(tiny.save_network(tmp_path, families.network(family, initializer_range=0.2)))
    assert "cannot be cut" in CutModel(model, [block(model, 0), block(model, 2)]).why_not


def test_draws_are_unbiased_whatever_the_sizes():
    generator = np.random.default_rng(0)
    sizes = generator.pareto(1, 300) * (generator.random(300) < 0.8)
    values, chances = sizes * generator.exponential(size=300), inclusion_chances(sizes, 24)
    draws = [evenly(chances, start) for start in np.arange(0.5, 2000) / 2000]
    assert {len(one) for one in draws} == {24} and (chances == 1).any()
    assert np.mean([(values[one] / chances[one]).sum() for one in draws]) == pytest.approx(values.sum(), rel=0.01)
    assert inclusion_chances(np.array([0.0, 1, 5]), 24).tolist() == [0, 1, 1]


def test_the_interval_covers_the_mean_of_an_edge_that_few_documents_have():
    generator = np.random.default_rng(0)
    texts = (generator.gamma(4, 0.25, generator.binomial(100, 0.12)).tolist() for _ in range(500))
    found = [one for one in (through._summary(drawn, 100, Counter()) for drawn in texts) if one.kl]
    assert np.mean([one.kl_low < 12 < one.kl_high for one in found]) > 0.93


def test_a_shortlist_gives_the_loss_of_the_whole_vocabulary():
    generator = torch.Generator().manual_seed(0)
    head = torch.nn.Linear(16, 30_000).requires_grad_(False)
    head.weight.normal_(0, 0.4, generator=generator)
    head.bias.copy_(-torch.arange(1, 30_001).log())  # Zipf's law
    whole, moved = torch.randn(2, 4, 50, 16, generator=generator)
    following = torch.multinomial(head(whole).softmax(-1).flatten(0, 1), 1, generator=generator).view(4, 50)
    shortlist, between = Shortlist([head(whole), head(whole + moved)], following, 0.3), whole + moved / 2
    with shortlist.only(head):
        found = shortlist.losses(head(between))
    plain = torch.nn.functional.cross_entropy(head(between).flatten(0, 1), following.flatten())
    assert len(shortlist.ids) < 4300 and float(found.mean()) == pytest.approx(float(plain), abs=0.003)


class TestWhatFormat2Stored:
    RUNS = ("run-0", "run-2")

    @pytest.fixture(autouse=True)
    def stored(self, tmp_path, hub_cache, monkeypatch):
        monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2", tmp_path / "old"))
        tiny.save_network(families.cached(hub_cache, "example/copier", "main", "3" * 40), planted.network())

    def test_a_finished_circuit_gains_its_worths_and_keeps_its_results(self):
        before = tempsae.show("circuit").edges
        with pytest.warns(UserWarning, match="no worths"):
            tempsae.aggregate("circuit", name="old")
        assert tempsae.circuit(self.RUNS, context_tokens=256, out="circuit").targets == 9
        after = tempsae.show("circuit").edges
        assert [edge.tests for edge in after] == [edge.tests for edge in before] and after[0].worth > 0
        named = json.loads(Path("default-folders.json").read_text())["circuit"]
        assert tempsae.circuit(self.RUNS, context_tokens=256).path == Path(named)

    @pytest.mark.parametrize("is_damaged", [False, True])
    def test_an_unfinished_one_resumes_from_its_sound_pieces(self, is_damaged):
        path, events = Path("unfinished-circuit/weights-2-0.safetensors"), []
        arrays = files.read_arrays(path)
        files.write_arrays(path, arrays | {"edges.weight": arrays["edges.weight"] * (1 + is_damaged)})
        with tempsae.listen(events.append):
            tempsae.circuit(self.RUNS, all=True, context_tokens=256, out="unfinished-circuit")
        assert f"Resuming after {4 if is_damaged else 8} targets." in [event.text for event in events]
        resumed, whole = (
            Run(name).circuit.tables.edges[["target", "source", "weight"]] for name in ("unfinished-circuit", "circuit")
        )
        np.testing.assert_allclose(resumed.tolist(), whole.tolist(), rtol=1e-4)
