"""Groups, conversations and token ids, in each record format."""

import json

import pytest

from tempsae import InputError
from tempsae.text.fields import MOST_GROUPS, NO_GROUP
from tempsae.text.sources import open_text
from tests.text.test_formats import parquet

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def read(tmp_path):
    def read(name, content, group=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(open_text([str(tmp_path / name)], group_field=group).documents())

    return read


def jsonl(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


TEXTS, NESTED = ["a", None, "b"], [{"set": "x"}, {"set": "skipped"}, {"set": "y"}]
GROUPED = {
    "nested.jsonl": jsonl(text=TEXTS, meta=NESTED),
    "nested.parquet": parquet(meta=NESTED, text=TEXTS),
    "flat.jsonl": jsonl(**{"text": TEXTS, "meta.set": "xzy", "meta": NESTED[::-1]}),
    "flat.csv": "Meta.Set;text\nx ;a\nz;\ny;b\n",
}


@pytest.mark.parametrize("name", GROUPED)
def test_each_document_keeps_its_group(read, name):
    assert [(one.content, one.group) for one in read(name, GROUPED[name], "meta.set")] == [("a", "x"), ("b", "y")]


def test_values_become_strings_and_empty_ones_a_group_of_their_own(read):
    values = [7, 7.0, 0, True, False, 0.5, None, float("nan"), " "]
    with pytest.warns(UserWarning, match="line 7: 'kind' is empty") as warnings:
        found = read("a.jsonl", jsonl(text="a" * 9, kind=values), "kind")
    assert [one.group for one in found] == ["7", "7", "0", "true", "false", "0.5", *[NO_GROUP] * 3]
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.jsonl", '{"text": "a", "kind": 1}\n{"text": "b"}', "kind", "line 2: there is no field 'kind'.*--group-f"),
        ("a.csv", "id,text\n1,a\n", "kind", "no field 'kind'. The fields are: 'id', 'text'.*--group-field"),
        ("a.parquet", GROUPED["nested.parquet"], "kind", "no field 'kind'. The fields are: 'meta', 'text'"),
        ("a.parquet", GROUPED["nested.parquet"], "meta.kind", "no field 'meta.kind'. The fields are: 'set'"),
        ("a.jsonl", GROUPED["nested.jsonl"], "meta", "does not name a group.*such as meta.set"),
        ("a.jsonl", jsonl(text="a", tags=[["x"]]), "tags", "does not name a group"),
        ("a.jsonl", jsonl(text=["long " * 99]), "text", "does not name a group"),
        ("a.csv", "kind,text,kind\nx,a,y\n", "kind", "'kind' and 'kind'"),
        ("a.txt", "Prose.", "kind", "is plain text, so it has no field 'kind'"),
        ("a.jsonl", jsonl(text="a" * (MOST_GROUPS + 1), id=range(MOST_GROUPS + 1)), "id", "over 1,000 different"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_field_that_gives_no_groups_is_refused(read, name, content, field, message):
    with pytest.raises(InputError, match=message):
        read(name, content, field)


def test_the_built_in_text_has_no_groups():
    with pytest.raises(InputError, match="built-in text has no fields"):
        open_text([], group_field="kind")


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
PARTS = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
CHATS = {
    "plain.jsonl": jsonl(text=[CHAT, []]),
    "sharegpt.jsonl": jsonl(text=[[{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]]),
    "parts.jsonl": jsonl(text=[[CHAT[0], {"role": "assistant", "content": PARTS}]]),
    "gaps.parquet": parquet(text=[[message | {"tool_calls": None} for message in CHAT]]),
}


@pytest.mark.parametrize("name", CHATS)
def test_conversations_come_as_roles_and_strings(read, name):
    assert [one.content for one in read(name, CHATS[name])] == [CHAT]


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", jsonl), ("a.parquet", parquet)])
def test_token_ids_lose_their_padding(read, name, write):
    content = write(text=[[0, 5, 6], [5, 0, 9], [9, 9, 9]], attention_mask=[[0, 1, 1], [1, 1, 0], [0, 0, 0]])
    assert [one.content for one in read(name, content)] == [[5, 6], [5, 0]]


@pytest.mark.parametrize("value", ["[5, 6, 7, 8]", "[ 5  6  7  8]", str(CHAT), json.dumps(CHAT)])
def test_a_list_that_was_saved_as_a_string_draws_a_warning(read, value):
    with pytest.warns(UserWarning, match="line 1: this looks like a list"):
        assert read("a.jsonl", jsonl(text=[value]))[0].content == value
