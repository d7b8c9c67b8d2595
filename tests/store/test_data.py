"""What a store keeps of its documents, whatever form they came in, and what it says about them."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tempsae
from tempsae import InputError, TempsaeError
from tempsae.store import from_text, writer
from tests import tiny

TEXTS = [text.replace("日本語 🙂", "€").replace("\x1b", "") for text in tiny.documents(40)]
DOMAINS = [("wiki", "code", "légal")[index * index % 7 % 3] for index in range(len(TEXTS))]
TEMPLATE = "{% for m in messages %}[{{ m['role'] }}] {{ m['content'] }}\n{% endfor %}"


def save(path, **columns):
    rows = zip(*columns.values(), strict=True)
    path.write_text("".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows))
    return path


def stored(result):
    return [(one.document, one.tokens.tolist()) for one in tempsae.open_store(result.path)]


def named_groups(path):
    groups = tempsae.open_store(path).groups
    assert groups.names == sorted(set(DOMAINS)) and groups.of_document.dtype == np.int32
    return [groups.names[index] for index in groups.of_document]


@pytest.fixture
def grouped(tmp_path, tiny_model):
    """Blank records come between the others, and have no document number."""
    texts = [text for real in TEXTS for text in (real, " ")]
    data = save(tmp_path / "a.jsonl", text=texts, meta=[{"set": d} for real in DOMAINS for d in (real, "blank")])
    return {"model": tiny_model, "layer": 0, "data": data, "context": 16, "group_field": "meta.set"}


def test_groups_survive_shares_and_kills(tmp_path, grouped, monkeypatch):
    monkeypatch.setattr(from_text, "SHARD_TOKENS", 100)
    write_json, written = writer.files.write_json, []

    def killed(path, value):
        written.append(path)
        if len(written) == 5:
            raise KeyboardInterrupt
        return write_json(path, value)

    monkeypatch.setattr(writer.files, "write_json", killed)
    with pytest.raises(KeyboardInterrupt):
        tempsae.extract(**grouped, shard="1/2", out=tmp_path / "store")
    assert written[-1].name == "part-00001.json"
    for share in ("0/2", "1/2"):
        result = tempsae.extract(**grouped, shard=share, out=tmp_path / "store")
    assert named_groups(result.path) == DOMAINS and result.documents == len(TEXTS)
    assert tempsae.info(result.path).details["documents_by_group"] == Counter(DOMAINS)

    without = grouped | {"group_field": None}
    with pytest.raises(InputError, match=r"group.field"):
        tempsae.extract(**without, out=tmp_path / "store")
    plain = tempsae.extract(**without, out=tmp_path / "plain")
    assert stored(plain) == stored(result) and plain.masked == result.masked
    assert tempsae.open_store(plain.path).groups is None


def test_training_on_a_stream_keeps_the_groups(tmp_path, grouped):
    run = tempsae.train(**grouped, latents=32, topk=2, tau=2, tokens=3000, refit=False, out=tmp_path / "run").path
    assert named_groups(run / "text") == DOMAINS
    assert "masked" not in tempsae.info(run / "text").details


def test_every_form_of_the_text_gives_its_tokens(tmp_path, tiny_model):
    import datasets

    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    texts = [f"[user] {text}\n" for text in TEXTS]
    data = save(tmp_path / "a.jsonl", text=texts, messages=chats, input_ids=tiny.tokenizer()(texts)["input_ids"])
    datasets.Dataset.from_dict({"messages": chats}).save_to_disk(tmp_path / "saved")
    with (tmp_path / "a.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])

    def extract(name, **options):
        return stored(tempsae.extract(**{"model": model, "layer": 0, "data": data, "out": tmp_path / name} | options))

    expected = extract("text")
    assert extract("chat", text_field="messages") == expected
    assert extract("ids", text_field="input_ids") == expected
    assert extract("arrow", data=tmp_path / "saved", text_field="messages") == expected
    assert extract("csv", data=tmp_path / "a.csv", encoding="cp1252") == expected
    assert extract("csv", data=tmp_path / "a.csv", encoding="Windows-1252") == expected
    with pytest.raises(InputError, match="encoding"):
        extract("csv", data=tmp_path / "a.csv", encoding="latin-1")
    (model / "chat_template.jinja").write_text("Now: " + TEMPLATE)
    with pytest.raises(InputError, match=r"chat.template"):
        extract("chat", text_field="messages")


def test_probe_reads_the_same_forms(tmp_path, text_run):
    data = save(tmp_path / "a.jsonl", text=TEXTS, input_ids=tiny.tokenizer()(TEXTS)["input_ids"])
    (tmp_path / "wide.jsonl").write_text(data.read_text(), encoding="utf-16-le")
    expected = tempsae.probe(text_run, data=data, top=3).features
    other = tempsae.probe(text_run, data=tmp_path / "wide.jsonl", text_field="input_ids", encoding="utf-16-le", top=3)
    assert expected and other.features == expected


def model_with(folder, value):
    """The embedding of " hill" is multiplied by `value`."""
    network = tiny.network("gpt_neox")
    network.get_input_embeddings().weight.data[tiny.tokenizer()(" hill")["input_ids"][0]] *= value
    return tiny.save_network(folder / "model", network)


def test_masked_tokens_are_counted_by_their_reason(tmp_path):
    texts = [" cat dog runs over cat"] * 9 + [f" hill cat hill{tiny.END} hill dog"] * 2 + [f"{tiny.END} hill"]
    data, expected = save(tmp_path / "a.jsonl", text=texts), {"position_0": 12, "special": 2, "outliers": 5}
    result = tempsae.extract(model=model_with(tmp_path, 1e4), layer=0, data=data, out=tmp_path / "store")
    assert result.masked == tempsae.info(result.path).details["masked"] == expected
    assert "masked: 12 at position 0, 2 special, 5 outliers" in result.summary()

    part = json.loads((result.path / "part-00000.json").read_text())
    del part["groups"], part["shards"][0]["masked"]
    (result.path / "part-00000.json").write_text(json.dumps(part))
    assert tempsae.info(result.path).details["masked"] == expected


def test_a_store_of_the_first_release_says_what_is_masked():
    folder = Path(__file__).parents[1] / "fixtures/format-1/store"
    sequences, masked = list(tempsae.open_store(folder)), tempsae.info(folder).details["masked"]
    assert masked["position_0"] == len(sequences)
    assert sum(masked.values()) == sum(int((~one.mask).sum()) for one in sequences)


@pytest.mark.parametrize(
    ("before", "value", "options", "remedy"),
    [
        (40, torch.nan, {"layer": 2}, "weight .*embed.* is not finite"),
        (2, torch.inf, {"layer": 0, "hook": "input"}, "weight .*embed.* is not finite"),
        (40, 1e8, {"layer": 1, "dtype": "float16"}, "use --dtype float32"),
        (40, 1e38, {"layer": 1}, "finite, so read an earlier --layer"),
    ],
)
def test_a_nan_is_traced_to_its_token(tmp_path, before, value, options, remedy):
    data = save(tmp_path / "a.jsonl", text=[None, *[" cat dog"] * before, " cat" * 19 + " hill dog dog", " hill"])
    place = rf"document {before} \(.*a.jsonl, line {before + 2}\), position 19, .*cat hill'"
    with pytest.raises(TempsaeError, match=f"{place}.*{remedy}"):
        tempsae.extract(model=model_with(tmp_path, value), data=data, context=16, out=tmp_path / "store", **options)


def test_a_nan_in_a_stream_is_traced_too(tmp_path):
    data = save(tmp_path / "a.jsonl", text=[" cat dog runs"] * 40 + [" cat" * 19 + " hill dog"])
    with pytest.raises(TempsaeError, match="document 40, position 19"):
        tempsae.train(model=model_with(tmp_path, torch.nan), data=data, context=16, tau=2, out=tmp_path / "run")


VALUES = torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0))
BITS = VALUES.bfloat16().view(torch.int16)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (BITS.numpy(), r"\(int16\).*bfloat16"),
        (BITS.numpy().view("uint16"), r"\(uint16\).*bfloat16"),
        (BITS.numpy().astype(">i2"), r"\(int16\)"),
        (BITS.numpy().astype("int64"), r"\(int64\)"),
        (BITS.numpy().view("V2"), "how NumPy saves bfloat16"),
        (VALUES.numpy().view("int32"), r"\(int32\)"),
        (BITS, r"\(int16\)"),
        (VALUES.to(torch.float8_e4m3fn).view(torch.uint8), r"\(uint8\)"),
    ],
    ids=range(8),
)
def test_bit_patterns_are_not_stored_as_numbers(tmp_path, array, message):
    if isinstance(array, np.ndarray):
        np.save(path := tmp_path / "x.npy", array)
    else:
        safetensors.torch.save_file({"x": array}, path := tmp_path / "x.safetensors")
    with pytest.raises(InputError, match=message):
        tempsae.extract(from_array=path, out=tmp_path / "store")


def test_true_bfloat16_and_small_counts_are_stored(tmp_path):
    for name, array in {"half": VALUES.bfloat16(), "counts": (10 * VALUES).long()}.items():
        safetensors.torch.save_file({"x": array}, tmp_path / "x.safetensors")
        store = tempsae.open_store(tempsae.extract(from_array=tmp_path / "x.safetensors", out=tmp_path / name).path)
        assert torch.equal(torch.stack([one.activations for one in store]), array.float())
