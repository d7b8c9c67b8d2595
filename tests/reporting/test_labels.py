"""Labels files, as people and spreadsheets save them."""

import pytest

from tempsae.errors import InputError
from tempsae.reporting.labels import read_labels


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_labels(tmp_path / name, features=20)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"3": "no", "10": "naïve, 1.10", "4": null}'),
        ("a.JSON", '\ufeff{"3": "no", "10": "na\\u00efve, 1.10"}'),
        ("a.yaml", "3: no\n'010': naïve, 1.10\n4:\n"),
        ("a.csv", 'id,label\n3,no\n10,"naïve, 1.10"\n4,\n'),
        ("a.csv", "\ufeffMy labels\r\n\r\nNote; Label; ID\r\nx;no;3\r\n;;\r\n;naïve, 1.10;10.0\r\n"),
        ("a.tsv", "id\tlabel\n3\tno\n10\tnaïve, 1.10\n".encode("utf-16")),
    ],
)
def test_every_form_gives_the_same_labels(tmp_path, name, content):
    assert read(tmp_path, name, content) == {3: "no", 10: "naïve, 1.10"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"20": "x"}', "'20' is not a feature.*0 to 19"),
        ("a.json", '{"3": "x", "3": "y"}', "labelled twice"),
        ("a.json", '{"3": ["x"]}', "not text"),
        ("a.json", '["x"]', "does not map"),
        ("a.json", '{"3": ', "not valid JSON"),
        ("a.yaml", "1: x\n-3: y", "line 2: '-3' is not a feature"),
        ("a.yaml", "3: x\n03: y", "line 2: feature 3 is labelled twice"),
        ("a.yaml", "3: a: b", "not valid YAML.*line 1"),
        ("a.csv", "3,x\n", "Begin it with `id,label`"),
        ("a.csv", "id,label\n3,x,y\n", "line 2: the header has 2 columns, but this row has 3"),
        ("a.csv", 'id,label\n3,"x\n4,y\n', "not valid CSV"),
        ("a.csv", "id,label\n3,naïve\n".encode("cp1252"), "line 2.*not valid UTF-8"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_missing_file_is_refused_and_an_empty_one_warns(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_labels(tmp_path / "a.csv", 20)
    with pytest.warns(UserWarning, match="holds no labels"):
        assert read(tmp_path, "a.yaml", "") == {}
