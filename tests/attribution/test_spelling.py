"""However carelessly a file spells its pairs, their gap is that of the sentences as they would be written."""

import json
import random
import unicodedata

import numpy as np
import pytest
import torch

from tempsae.attribution.swapping import Swaps
from tempsae.attribution.task import prepare
from tempsae.base import devices
from tempsae.editing.engine import Engine
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import Wanted, resolve
from tempsae.text.pairs import read_pairs
from tests import tiny

FIELDS = ("clean", "corrupt", "clean_answer", "corrupt_answer")
# Two prompts, two answers, and what stands between a prompt and an answer.
SENTENCES = [
    ("The cats", "The cat", "are", "is", " "),
    ("Dogs, too,", "A dog, too,", "run", "runs", " "),
    ("Le café", "Les cafés", "était", "étaient", " "),
    ("Cô bé", "Cậu bé", "ăn", "ở", " "),
    ("Дети", "Он", "спят", "спит", " "),
    ("הילד", "הילדים", "בא", "באו", " "),
    ("الولد", "البنت", "نام", "نامت", " "),
    ("वह", "वे", "है", "हैं", " "),
    ("개가", "새가", "짖다", "날다", " "),
    ("2 and 2 is", "2 and 1 is", "4", "3", " "),
    ("5 + 5 =", "5 + 6 =", "10", "11", " "),
    ("猫が", "犬が", "鳴く", "吠える", ""),
    ("他在", "她在", "跑", "吃", ""),
    ("แมว", "หมา", "กิน", "นอน", ""),
]


def careless(cell, chance):
    if cell.isdecimal() and chance.random() < 0.5:
        return int(cell)
    before, after = chance.choices(["", "", " ", " ", "  ", "\t", "\xa0", "\u200f"], k=2)
    return before + unicodedata.normalize(chance.choice(["NFC", "NFD"]), cell) + after


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    network = tiny.scrambled(tiny.network("gpt2", initializer_range=0.1))
    site, _ = resolve(Wanted(str(tiny.save_network(tmp_path_factory.mktemp("m"), network)), 1), 32, "float32", False)
    return network, LanguageModel(site, devices.CPU)


def gaps(model, path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    task = prepare(read_pairs(str(path)), model.tokenizer, model.site)
    swaps = Swaps(Engine(model), task.rows)
    return np.bincount([row.pair for row in task.rows], swaps.margin - swaps.corrupt_margin)


def plain_gain(network, clean, corrupt, ending):
    """How much likelier the ending is after the clean prompt."""

    def log_p(prompt):
        start, ids = (tiny.tokenizer().encode(tiny.END + text) for text in (prompt, prompt + ending))
        scores = network(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(scores[at - 1, ids[at]].item() for at in range(len(start), len(ids)))

    return log_p(clean) - log_p(corrupt)


def test_every_spelling_gives_the_gap_of_the_written_sentences(model, tmp_path):
    network, loaded = model
    expected = [
        plain_gain(network, clean, corrupt, join + right) - plain_gain(network, clean, corrupt, join + wrong)
        for clean, corrupt, right, wrong, join in SENTENCES
    ]
    clean = [dict(zip(FIELDS, row, strict=False)) for row in SENTENCES]
    np.testing.assert_allclose(gaps(loaded, tmp_path / "a.jsonl", clean), expected, atol=1e-3)
    for seed in range(20):
        chance = random.Random(seed)
        records = [{name: careless(cell, chance) for name, cell in row.items()} for row in clean]
        np.testing.assert_allclose(gaps(loaded, tmp_path / "a.jsonl", records), expected, atol=1e-3, err_msg=str(seed))


def test_with_one_answer_the_gap_is_its_gain_in_log_probability(model, tmp_path):
    network, loaded = model
    names = ("two_prefix_prefix_good", "two_prefix_prefix_bad", "two_prefix_word")
    records = [dict(zip(names, row, strict=False)) for row in SENTENCES]
    expected = [plain_gain(network, clean, corrupt, join + right) for clean, corrupt, right, _, join in SENTENCES]
    np.testing.assert_allclose(gaps(loaded, tmp_path / "a.jsonl", records), expected, atol=1e-3)
