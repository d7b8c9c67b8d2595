"""A tiny GPT-2 whose weights are set by hand, so that one head copies one word over one range of lags.

Its stream has a dimension for each word and each position. Head 2 of block 1 attends evenly to the tokens 3 to 6 back,
and writes how often it saw the third word to a dimension of its own. Nothing else in the model does anything.
"""

import json

import numpy as np
import torch

import tempsae
from tests import tiny

WORDS = ["cat", "dog", "river", "hill", "over", "runs", "red", "blue"]
WORD, COPIED = 2, len(WORDS)  # the source's feature, and the target's
RAISED = 40  # a token's id
LAYER, HEAD, LAGS = 1, 2, (3, 6)
CONTEXT, WIDTH, HEADS = 24, 96, 4
_POSITIONS, _BLANK, _BALLAST = 16, 90, [92, 93]  # dimensions


def ids():
    return tiny.tokenizer()("".join(f" {word}" for word in WORDS))["input_ids"]


def network():
    shape = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "max_position_embeddings": CONTEXT, "n_inner": 8}
    model = tiny.network("gpt2", **shape)
    model.requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(float("ln_" in name and name.endswith("weight")))
    body = model.transformer
    body.wte.weight[ids(), range(len(WORDS))] = 1
    body.wpe.weight[range(CONTEXT), range(_POSITIONS, _POSITIONS + CONTEXT)] = 0.5
    body.wpe.weight[:, _BALLAST] = torch.tensor([200.0, -200.0])  # so that a norm scales every token alike
    body.h[LAYER].ln_1.weight.fill_(float(body.wpe.weight[0].std(correction=0)))
    body.ln_f.weight[COPIED] = 100  # the output matrix is the embedding, so this raises a token that the text never has
    body.wte.weight[RAISED, COPIED] = 1
    body.ln_f.weight[_BALLAST] = 0
    attention, size = body.h[LAYER].attn, WIDTH // HEADS
    query, key, value = (attention.c_attn.weight[:, WIDTH * part + HEAD * size :][:, :size] for part in range(3))
    for position in range(CONTEXT):
        key[_POSITIONS + position, position] = 4
        query[_POSITIONS + position, 0] = 50  # with nothing in range, it rests on the first token
        for lag in range(LAGS[0], min(LAGS[1], position) + 1):
            query[_POSITIONS + position, position - lag] = 100
    value[WORD, 0] = 1
    attention.c_attn.weight[_BLANK] = -attention.c_attn.weight.sum(0)  # which undoes the norm's centring
    attention.c_proj.weight[HEAD * size, COPIED] = 4
    return model


def sae(folder, features):
    """In Gemma Scope's format: feature i is dimension i of the stream, where that is above a half."""
    folder.mkdir(parents=True)
    rows, zeros = np.eye(features, WIDTH, dtype=np.float32), np.zeros(features, np.float32)
    weights = {"W_enc": rows.T, "W_dec": rows, "b_enc": zeros, "b_dec": np.zeros(WIDTH, np.float32)}
    weights["b_dec"][_BALLAST] = 200, -200
    np.savez(folder / "params.npz", threshold=zeros + 0.5, **weights)
    return folder


def text(path, documents=400, seed=0):
    generator = np.random.default_rng(seed)
    words = generator.choice(WORDS, (documents, CONTEXT))
    words[:, 0] = WORDS[0]  # the first token is masked, so it must not be a source
    path.write_text("".join(json.dumps({"text": "".join(f" {word}" for word in row)}) + "\n" for row in words))
    return path


def run(folder, model, data, layer, **options):
    store = tempsae.extract(model=model, layer=layer, data=data, context=CONTEXT, out=folder / "store", **options)
    dictionary = sae(folder / "sae", len(WORDS) + (layer >= LAYER))
    return tempsae.train(store.path, sae=dictionary, tau=LAGS[1] if layer else 1, out=folder / "run").path


def runs(folder):
    """At each of the three blocks."""
    model, data = tiny.save_network(folder / "model", network()), text(folder / "text.jsonl")
    return [run(folder / f"block-{layer}", model, data, layer) for layer in range(3)]


MARKER, CONTENT, ASKER = (WORDS.index(word) for word in ("river", "hill", "red"))  # features of `saturated`


def saturated():
    """Another model, in which the head attends so fully to one token that no gradient passes through its attention.

    From `red` it attends to `river`, or failing that to `dog`. `river` holds both its own feature, which is the key,
    and that of `hill`, which is the value. The value of `dog` is the opposite.
    """
    model, decoy = network(), WORDS.index("dog")
    model.transformer.wte.weight[ids()[MARKER], CONTENT] = 1
    weights = model.transformer.h[LAYER].attn.c_attn.weight.zero_()
    query, key, value = (WIDTH * part + HEAD * WIDTH // HEADS for part in range(3))
    weights[ASKER, query] = 100
    weights[MARKER, key], weights[decoy, key] = 4, 2
    weights[CONTENT, value], weights[decoy, value] = 1, -1
    weights[_BLANK] = -weights.sum(0)
    return model


def saturated_run(folder):
    """At the block before the head."""
    model = tiny.save_network(folder / "model", saturated())
    return run(folder, model, text(folder / "text.jsonl", 40), 0)
