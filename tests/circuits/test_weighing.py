"""Circuit weights: what they mean, their fast path, and the text that they come from."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

from tempsae import InputError
from tempsae.circuits import firings, members, text, weighing
from tempsae.circuits.contributions import Contributions, contributions, contributions_plain
from tempsae.circuits.edges import edges_of
from tempsae.lm.site import Site
from tempsae.model.block import Block
from tempsae.model.dictionary import Dictionary
from tempsae.runs.folder import Run
from tempsae.sequences.codes import Codes
from tests import planted_circuit as planted
from tests import tiny
from tests.lm import families

N = 12
SITE = Site("", "", 0, "output", 1, "", 1, False, False, "float32", None)


def block(model, layer, hook="output", centred=False, activation="topk"):
    generator = torch.Generator().manual_seed(layer)
    rows = torch.randn(2, N, 32, generator=generator)
    parts = {"W_enc": rows[0], "W_dec": rows[1], "b_in": torch.zeros(32), "b_enc": torch.zeros(N)}
    parts |= {"gain": torch.rand(N, generator=generator) + 1, "b_mag": torch.zeros(N), "b_dec": torch.zeros(32)}
    site = replace(model.site, layer=layer, hook=hook, centred=centred)
    return Block(site, Dictionary(activation, 3, parts), np.inf, np.full(N, 0.01), 3)


def codes(z, length):
    """Each sequence is a document."""
    row = np.arange(len(z), dtype=np.int32)
    tokens = np.random.default_rng(0).integers(1, 300, len(z), np.int32)
    return Codes(sparse.csr_array(z.astype(np.float32)), row % length > 0, row % length, tokens, row // length)


def some_firings(features=3, documents=3):
    z = np.random.default_rng(1).random((documents * 12, features)) < 0.5
    return firings.draw([codes(z, 12)], np.ones(features), np.arange(features), documents, 0)


def by_lag(found):
    """[lags, sources], summed over the firings."""
    total = np.zeros((len(found.gradient), N), np.float32)
    np.add.at(total, (found.lag[:, None], found.sources), found.values)
    return torch.from_numpy(total)


@pytest.mark.parametrize(
    "family", ["gpt_neox", "gpt2", "llama", "gemma2", "bloom", "opt", "mixtral", "qwen3_5_text", "mamba", "rwkv"]
)
def test_shared_passes_give_what_a_pass_for_each_firing_does(tmp_path, family):
    changes = {"num_attention_heads": 4, "num_key_value_heads": 2} if family == "llama" else {}
    model = families.opened(tiny.save_network(tmp_path, families.network(family, **changes)), layer=3)
    arguments = (model, [block(model, 0, activation="relu"), block(model, 1)], block(model, 3), some_firings(), int)
    fast, plain = contributions(*arguments), contributions_plain(*arguments)
    assert len(plain) == 6
    for key, expected in plain.items():
        assert by_lag(expected)[1:].abs().max() > 0
        for one, other in [(by_lag(fast[key]), by_lag(expected)), (fast[key].gradient, expected.gradient)]:
            torch.testing.assert_close(one[1:], other[1:], rtol=1e-3, atol=1e-4 * float(other[1:].abs().max()))
            torch.testing.assert_close(one[0], other[0], rtol=1e-3, atol=1e-4 * float(other[0].abs().max()))


@pytest.mark.parametrize(
    ("source", "target"),
    [({}, {}), ({"hook": "middle"}, {"hook": "mlp", "activation": "gated"}), ({"centred": True}, {"centred": True})],
)
def test_removing_a_little_of_a_source_moves_the_target_as_its_contribution_says(tmp_path, source, target):
    model = families.opened(tiny.save_network(tmp_path, families.network("llama", initializer_range=0.2)), layer=2)
    source, target = block(model, 0, **source), block(model, 2, **target)
    target.dictionary.weights["b_enc"][0] = 100  # so that it fires
    firing = some_firings(1, 1)
    tokens, position = torch.from_numpy(firing.context(0)).long()[None], torch.arange(len(firing.context(0)))
    expected = by_lag(contributions(model, [source], target, firing, int)[0, 0])
    lag, feature = divmod(int(expected[1:].abs().argmax()) + N, N)

    def level(share):
        def change(hidden):
            z = source.dictionary.encode(source.read(model, hidden, tokens, position)[0])[..., feature, None]
            return share * z * (position == position[-1] - lag)[:, None] * source.decoder[feature]

        seen = model.run(tokens, read=[target.site.point], edits={source.site.point: change}).activations
        return target.dictionary.encode(target.read(model, seen[target.site.point], tokens, position)[0])[0, -1, 0]

    assert float(level(0.003) - level(-0.003)) / 0.006 == pytest.approx(float(expected[lag, feature]), rel=0.02)


def edges_among(z, slopes):
    """For [firings, tokens, sources] activations, and the target's gradient along each source at each token."""
    n = z.shape[2]
    source = Block(replace(SITE, layer=0), Dictionary("relu", 0, {"W_dec": torch.eye(n)}), np.inf, z.mean((0, 1)), n)
    firing, position = np.indices(z.shape[:2]).reshape(2, -1)
    sources, gradient = np.tile(np.arange(n), (len(firing), 1)), torch.from_numpy(slopes.sum(0)).float().flip(0)
    found = Contributions(firing, z.shape[1] - 1 - position, sources, (z * slopes).reshape(-1, n), gradient)
    return edges_of(found, source, (1, 0), len(z), 1.0)[0]


def test_a_source_that_is_always_on_is_no_source():
    z = np.random.default_rng(0).uniform(0.9, 1.1, (32, 40, 2))
    z[:, :, 1] = 0
    z[np.arange(32), -1 - np.arange(32) % 3 - 4, 1] = 1
    assert edges_among(z, np.full(z.shape, 0.5))[["source", "lag_low", "lag_high"]].tolist() == [(1, 4, 6)]


def test_few_edges_come_from_gradients_that_are_noise():
    generator = np.random.default_rng(0)
    z = (generator.random((32, 40, 1000)) < 0.2).astype(float)
    assert len(edges_among(z, generator.normal(size=z.shape))) < 0.005 * 3 * 1000


def test_firings_are_as_strong_in_a_short_text_as_in_a_long_one():
    generator = np.random.default_rng(0)
    z = generator.random((4000, 200)) * (generator.random((4000, 200)) < 0.05)
    strength = firings.strengths([codes(z, 10)], 200)
    assert strength.mean() == pytest.approx(0.7 * 3 / 4, abs=0.01)  # for a uniform activation
    for own in (z, z[:400]):
        drawn = firings.draw([codes(own, 10)], strength, np.arange(200), 32, 0).table
        assert drawn["activation"].mean() == pytest.approx(0.665, abs=0.02)  # by min(1, (a / strength)^2)
        assert len(np.unique(drawn[["feature", "document"]])) == len(drawn)
        assert (own[drawn["start"] + drawn["position"], drawn["feature"]].astype("f") == drawn["activation"]).all()


def test_a_feature_that_fires_faintly_everywhere_is_weighed_where_it_is_strong():
    z = np.full((2000, 50), 0.2)
    z[::5, 10:20] = 1  # in a fifth of the documents, where it has half of its sum of squares
    text = [codes(z.reshape(-1, 1), 50)]
    drawn = firings.draw(text, firings.strengths(text, 1), np.arange(1), 200, 0).table
    assert (drawn["activation"] == 1).mean() > 0.35


def test_a_targets_firings_do_not_depend_on_the_other_targets_and_avoid_repeats():
    whole = codes(np.random.default_rng(0).random((2000, 6)), 10)
    pieces = list(replace(whole, repeated=whole.position > 4).pieces(300))
    among_all, alone = (firings.draw(pieces, np.ones(6), features, 32, 0) for features in (np.arange(6), [4]))
    assert len(alone) == 32 and (among_all.only([4]).table == alone.table).all()
    assert set(among_all.table["position"]) == {1, 2, 3, 4}


def test_a_test_takes_further_firings_only_where_documents_are_few():
    text = [codes(np.random.default_rng(0).random((2000, 3)), 100)]  # in 20 documents
    few, many = (firings.draw_repeatedly(text, np.ones(3), np.arange(3), count, 0) for count in (10, 500))
    assert len(np.unique(few.table[["feature", "document"]])) == len(few) == 30
    assert len(np.unique(many.table[["feature", "start", "position"]])) == len(many) > 200
    assert np.unique(many.table[["feature", "document"]], return_counts=True)[1].max() == 4
    assert (firings.draw_repeatedly(text, np.ones(3), [1], 500, 0).table == many.only([1]).table).all()


def test_pieces_hold_every_firing_once_within_their_memory(monkeypatch):
    drawn, source = some_firings(40, 8), Block(replace(SITE, width=32), None, np.inf, None, 3)
    monkeypatch.setattr(weighing, "PIECE_BYTES", 10_000)
    found = [piece.table for piece in weighing.pieces(drawn, [source])]
    assert max(len(set(table["feature"])) for table in found) <= 6
    assert (np.sort(np.concatenate(found)) == np.sort(drawn.table)).all()


def documents_of(*chunks):
    return {ids.tobytes() for chunk in chunks for ids in chunk.by_sequence("tokens")[0]}


def test_text_that_any_run_trained_on_is_not_held_out(planted_runs, tmp_path):
    late, folder = Run(planted_runs[2]), planted_runs[2].parent.parent
    lines = (folder / "text.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "other.jsonl").write_text("".join(lines[250:50:-1]))
    other = Run(planted.run(tmp_path, folder / "model", tmp_path / "other.jsonl", 0))
    own, trained = documents_of(*late.held_out_codes), documents_of(*other.training_codes, *late.training_codes)
    assert len(own & trained) >= 10 and len(own - trained) >= 10
    found = text.held_out([other, late])
    assert documents_of(found) == own - trained and found.document[-1] + 1 == len(own - trained)

    # A run that keeps the codes of only some of its text.
    some = Run(planted_runs[0])
    some.training_codes = some.training_codes.in_documents(np.arange(100))
    some.held_out_codes = some.held_out_codes.in_documents(np.arange(200))
    some.manifest.plan = {}
    assert documents_of(text.held_out([some, late])) == documents_of(*some.held_out_codes)
    some.manifest.data = other.manifest.data
    with pytest.raises(InputError, match="keeps only part"):
        text.held_out([some, late])


def test_a_short_document_that_was_trained_on_is_not_held_out(planted_runs, tmp_path):
    texts = [" cat dog river"] * 40 + [f" cat {one} {two} hill" for one in planted.WORDS for two in planted.WORDS]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts))
    run = Run(planted.run(tmp_path, planted_runs[0].parent.parent / "model", tmp_path / "text.jsonl", 0))
    own, trained = documents_of(*run.held_out_codes), documents_of(*run.training_codes)
    assert own & trained and documents_of(text.held_out([run])) == own - trained


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokenizer": "another"}, "different tokenizers"),
        ({"revision": "another"}, "different weights"),
        ({"details": "another"}, "different weights"),
        ({"model": "org/name", "revision": "another"}, "different models"),
        ({"layer": 0, "hook": "mlp"}, "both read block 0"),
        (None, "trained on an array"),
    ],
)
def test_runs_that_cannot_be_joined_are_refused_with_the_cause(planted_runs, change, cause):
    first, _, last = map(Run, planted_runs)
    assert members.in_order([last, first]) == [first, last]
    last.site = change and replace(last.site, **change)
    with pytest.raises(InputError, match=cause):
        members.in_order([first, last])
