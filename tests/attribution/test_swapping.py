"""Margins, swaps and integrated gradients beside plain passes, and the statistics on data with nothing in it."""

import numpy as np
import pytest
import torch

from tempsae.attribution.swapping import EMBEDDING, Swaps
from tempsae.attribution.tally import Tally
from tempsae.attribution.task import PairRow, counterparts, prepare, with_partners
from tempsae.base import devices
from tempsae.editing.engine import Engine
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint, Wanted, resolve
from tempsae.text.pairs import MinimalPair
from tests import tiny

WORDS = ["cat", "dog", "river", "hill"]


def pairs(answers, changed="red"):
    endings = [(one, other) for one in WORDS for other in WORDS]
    return [MinimalPair("", f" to {changed} {a} {b}", f" to blue {a} {b}", *answers) for a, b in endings]


def plain_margin(network, prompt, answers):
    def log_p(answer):
        start, ids = (tiny.tokenizer()(text)["input_ids"] for text in (prompt, prompt + answer))
        scores = network(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(scores[at - 1, ids[at]].item() for at in range(len(start), len(ids)))

    return log_p(answers[0]) - log_p(answers[1])


def lost(swaps, point):
    return swaps.run([swaps.shift(point, swaps.difference(point))])[0].lost


# GPT-J's blocks return tuples and its head has a bias. Gemma 2 caps its logits.
@pytest.mark.parametrize("family", ["gpt2", "gptj", "gemma2"])
def test_margins_are_the_models_and_attributions_add_up_to_the_gap(tmp_path, monkeypatch, family):
    network = tiny.scrambled(tiny.network(family, initializer_range=0.1))
    site, tokenizer = resolve(Wanted(str(tiny.save_network(tmp_path, network)), 1), 32, "float32", False)
    model, points = LanguageModel(site, devices.CPU), [EMBEDDING, HookPoint(1), HookPoint(2, "z")]
    for answers in [(" runs", " over"), (" runs over hill", " ad hoc")]:
        given = pairs(answers)
        rows = prepare(given, tokenizer, site).rows
        swaps, owner = Swaps(Engine(model), rows, points), [row.pair for row in rows]
        for margins, prompt in ((swaps.margin, "clean"), (swaps.corrupt_margin, "corrupt")):
            expected = [plain_margin(network, getattr(pair, prompt), answers) for pair in given[:3]]
            np.testing.assert_allclose(np.bincount(owner, margins)[:3], expected, atol=1e-4)
        assert model.tracer().can_resume(1, 2) and model.tracer().can_resume(2, 3)

        gap = (swaps.margin - swaps.corrupt_margin).numpy()
        for point in points[:2]:
            np.testing.assert_allclose(lost(swaps, point), gap, atol=1e-4)
        attributed = (swaps.slopes(HookPoint(1), [HookPoint(1)])[HookPoint(1)] * swaps.difference(HookPoint(1))).sum(
            (1, 2)
        )
        np.testing.assert_allclose(attributed, gap, atol=0.05 * abs(gap).max())
        resumed = lost(swaps, points[2])
        with monkeypatch.context() as patched:
            patched.setattr(model.tracer(), "can_resume", lambda *blocks: False)
            np.testing.assert_allclose(lost(swaps, points[2]), resumed, atol=1e-5)


@pytest.mark.parametrize(
    ("clean", "corrupt", "expected"),
    [
        ("a b c", "a x c", [0, 1, 2]),
        ("a b1 b2 c", "a x c", [0, 1, 1, 2]),
        ("a b c", "a x1 x2 c", [0, 2, 3]),
        ("a b s c", "a b c", [0, 1, 1, 2]),
        ("a b c", "a b s c", [0, 2, 3]),
    ],
)
def test_a_words_last_token_meets_the_others(clean, corrupt, expected):
    assert counterparts(*([hash(word) for word in text.split()] for text in (clean, corrupt))).tolist() == expected


def test_a_pair_and_its_mirror_are_one_observation_and_never_in_both_halves(tiny_model):
    site, tokenizer = resolve(Wanted(str(tiny_model), 1), 32, "float32", False)
    given = pairs((" runs", " over"))
    given += [MinimalPair("", one.corrupt, one.clean, one.corrupt_answer, one.clean_answer) for one in given]
    choosing, held_out = prepare(given, tokenizer, site).halves(0)
    assert len(choosing) == len(held_out) == 16
    assert not {row.clean.tobytes() for row in choosing} & {row.corrupt.tobytes() for row in held_out}


def test_a_single_prompt_meets_one_with_its_answers_reversed():
    given = [
        "aa is are",
        "bbb is are",
        "ccc are is",
        "dddd are is",
        "e go goes",
        "e eat eats",
        "f runs run",
        "ggggg go went",
    ]
    pairs = [MinimalPair("", prompt, "", *answers) for prompt, *answers in map(str.split, given)]
    assert [pair.corrupt for pair in with_partners(pairs, len)] == ["dddd", "ccc", "bbb", "aa", "", "f", "e", ""]


def test_an_interval_covers_the_true_share_though_every_pair_is_there_twice():
    generator = np.random.default_rng(0)
    rows = [PairRow(pair, pair // 2, *[None] * 5) for pair in range(40)]
    covered = 0
    for _ in range(1000):
        tally, gap = Tally(rows), generator.normal(3, 1, 20).repeat(2)
        tally.add("gap", rows, gap)
        tally.add("part", rows, 0.3 * gap + generator.normal(0, 0.5, 20).repeat(2))
        _, low, high = tally.share("part")
        covered += low < 0.3 < high
    assert 930 < covered < 970
