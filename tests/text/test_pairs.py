"""Pairs as people have them."""

import gzip
import json

import pandas as pd
import pytest

from tempsae import InputError
from tempsae.text.pairs import read_pairs

OURS = ("clean", "corrupt", "clean_answer", "corrupt_answer")
PAIR = ("The keys, too,", "The key, too,", " are", " is")


def lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.mark.parametrize(
    "names",
    [
        OURS,
        ("clean_prefix", "patch_prefix", "clean_answer", "patch_answer"),
        ("Clean", "Corrupt", "Clean Answer", "Corrupt Answer"),
    ],
)
def test_every_format_gives_the_same_pairs(tmp_path, names):
    table = pd.DataFrame([PAIR] * 3, columns=names).assign(case=1)
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_csv(tmp_path / "b.txt", sep="\t", index=False)
    table.to_parquet(tmp_path / "c.parquet")
    table.to_json(tmp_path / "d.json", orient="records", indent=1)
    (tmp_path / "e.jsonl.gz").write_bytes(gzip.compress(table.to_json(orient="records", lines=True).encode()))
    for path in tmp_path.iterdir():
        assert [pair[1:] for pair in read_pairs(str(path))] == [PAIR] * 3, path
    assert read_pairs(str(tmp_path / "a.csv"))[1].where.endswith("a.csv, line 3")


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (("The keys", "The key", "are", "is"), ("The keys", "The key", " are", " is")),
        (("1 + 1 = ", "1 + 2 = ", "2", "3"), ("1 + 1 =", "1 + 2 =", " 2", " 3")),
        (("from 1732 to 17", "from 1701 to 17", "40", "20"), None),
        (("She said (", "He said (", "her", "his"), None),
        (("find the <gui>new folder</", "find the <code>new folder</", "gui", "code"), None),
        (("1+1=", "1+2=", "2", "3"), None),
        (("It costs $", "It cost $", "5", "9"), None),
        (("Il voit l'", "Elle voit l'", "homme", "eau"), None),
        (('He said "', 'She said "', "yes", "no"), None),
        (("彼はiPhone", "彼女はiPhone", "を", "が"), None),
        (("The cat", "The cats", "'s", "."), None),
        (("two cat", "one cat", " is", ","), None),
        (("猫が ", "犬が", " 鳴く", "\u3000吠える"), ("猫が", "犬が", "鳴く", "吠える")),
        (("if x:\n    ", "if y:\n    ", "return", "pass"), ("if x:\n   ", "if y:\n   ", " return", " pass")),
        (("The\xa0keys\xa0", " The  key", "are\n", "\tis "), ("The keys", "The key", " are", " is")),
        (("Le cafe\u0301", "Les cafe\u0301s", "est", "sont"), ("Le café", "Les cafés", " est", " sont")),
        (("Two and two is", "Two and one is", 4, 3.0), ("Two and two is", "Two and one is", " 4", " 3")),
        (("猫が", "犬が", "鳴く", "吠える"), None),
    ],
)
def test_a_word_gets_its_space_and_nothing_else_does(tmp_path, given, read):
    (pair,) = read_pairs(lines(tmp_path / "a.jsonl", dict(zip(OURS, given, strict=True))))
    assert pair[1:] == (read or given)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("הילדים ליד הבית", "יושבים"),
        ("الأولاد في البيت،", "يلعبون"),
        ("लड़के घर में", "हैं"),
        ("아이들이 집에서", "논다"),
        ("The Chinese for cat is", "猫"),
        ("1 + 1 =", "2"),
        ("1, 2, 3,", "4"),
        ("1 2 3", "4"),
        ("It costs", "$5"),
        ("The dogs'", "bowls"),
        ('The word "keys"', "is"),
        ("The U.S.", "is"),
        ("The value of `x`", "is"),
        ("It rose by 5%", "in"),
    ],
)
def test_a_space_is_added_whatever_the_other_rows_have(tmp_path, prompt, answer):
    row = {"clean": prompt, "clean_answer": answer, "corrupt_answer": answer}
    pair, _ = read_pairs(lines(tmp_path / "a.jsonl", row, row | {"clean_answer": f" {answer}"}))
    assert pair[3:] == (f" {answer}",) * 2


@pytest.mark.parametrize(
    "row",
    [
        ("two cat", "one cat", "s", " is"),
        ("고양이", "사람", "가", "이"),
        ("Dursley met Durs", "Dursban met Durs", "ley", "ban"),
        ("It was in 19", "It is in 20", "84", "24"),
        ("import os.", "import sys.", "path", "argv"),
        ("The <b>keys</b>", "The **key**", "are", "is"),
        ("x = print", "x = items", "(", "["),
        ("<b>a</", "<i>a</", "b", " i"),
        ("Il voit l'", "Il voit le", "homme", "chat"),
    ],
)
def test_an_unclear_join_is_refused_with_its_row_unless_taken_as_written(tmp_path, row):
    path = lines(tmp_path / "a.jsonl", *(dict(zip(OURS, one, strict=True)) for one in (PAIR, row)))
    with pytest.raises(InputError, match=r"line 2: it is unclear whether a space belongs.*--as-written"):
        read_pairs(path)
    assert [pair[1:] for pair in read_pairs(path, as_written=True)] == [PAIR, row]


@pytest.mark.parametrize("names", ["correct_idx,incorrect_idx", "clean_answer_idx,corrupted_answer_idx"])
def test_token_ids_stay_ids(tmp_path, names):
    (tmp_path / "a.csv").write_text(f",clean,corrupted,corrupted_hard,{names}\n7,The keys ,The key,A key,0,318.0\n")
    assert read_pairs(str(tmp_path / "a.csv"))[0][1:] == ("The keys", "The key", 0, 318)


def test_blimps_two_prompts_have_one_answer(tmp_path):
    row = {"two_prefix_prefix_good": "The keys", "two_prefix_prefix_bad": "The key", "two_prefix_word": "are"}
    assert read_pairs(lines(tmp_path / "a.jsonl", row))[0][1:] == ("The keys", "The key", " are", "")


def test_blimp_has_one_prompt_and_a_gap_in_another_file_is_no_such_thing(tmp_path):
    blimp = {"one_prefix_prefix": "A niece", "one_prefix_word_good": "hasn't", "one_prefix_word_bad": "haven't"}
    assert read_pairs(lines(tmp_path / "a.jsonl", blimp))[0][1:] == ("A niece", "", " hasn't", " haven't")
    whole = dict(zip(OURS, PAIR, strict=True))
    _, blank, number = read_pairs(lines(tmp_path / "b.jsonl", whole, whole | {"corrupt": " "}, whole | {"clean": 3}))
    assert blank.corrupt is None and number.clean is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "empty or blank. Give --pairs"),
        ("a.csv", "clean,corrupt,clean_answer,corrupt_answer\n", "empty or blank"),
        (
            "a.jsonl",
            '{"clean": "a", "corrupt": "b", "clean_answer": "c"}',
            "line 1: there is no field 'corrupt_answer'",
        ),
        ("a.csv", "prompt,clean_answer,corrupt_answer\na,b,c\n", "no field 'clean'. The fields are: 'prompt'"),
        ("a.csv", "clean,corupt,clean_answer,corrupt_answer\na,b,c,d\n", "If 'corupt' is that prompt"),
        ("a.csv", "clean,corrupted,correct_idx\na,b,32\n", "no field 'incorrect_idx'"),
        ("a.csv", 'clean,corrupted,correct_idx,incorrect_idx\na,b,"[3, 4]",5\n', "line 2: .* is not one token id"),
        ("a.txt", "The keys are here.\n", "plain text"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_pairs(str(tmp_path / name))
