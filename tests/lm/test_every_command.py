"""Each family goes through every command that runs it, at its first block and its last, beside plain hooks."""

import json
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.auto import tokenization_auto

import tempsae
from tempsae import InputError
from tempsae.attribution.task import prepare
from tempsae.base import devices
from tempsae.causal.upstream import Upstream
from tempsae.editing.engine import Engine
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.layout import Layout
from tempsae.runs.folder import Run
from tempsae.text.pairs import read_pairs
from tests.lm import families
from tests.lm.test_families import BLOCKS

FIRST, LAST = 0, 3
CONTEXT = 8  # so short that a test's passage is its whole sequence
WORDS = [f"w{number}" for number in range(40)]
IN_THE_DEFAULT_SUITE = ("gptj", "deepseek_v3", "gemma4_text")  # blocks that give tuples, latent keys, and shared keys
NO_CACHE = ("mamba", "rwkv")
WITHOUT_HEADS = (*NO_CACHE, "qwen3_5_text")  # in some blocks at least
CHANGES = {
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": len(WORDS),
    },
    "mistral": {"sliding_window": 4},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "cohere": {"logit_scale": 0.5},
}


def close(expected):
    return pytest.approx(float(expected), rel=1e-3, abs=1e-3)


class Plain:
    """A family's tiny network, read and edited by PyTorch's own hooks."""

    def __init__(self, family, folder):
        changes = {"vocab_size": len(WORDS), "initializer_range": 0.2} | CHANGES.get(family, {})
        self.family, self.network = family, families.network(family, **changes).requires_grad_(False)
        if family == "rwkv":  # it starts with weights too small to give any pair a gap
            self.network.head.weight *= 4
        backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, WORDS[0]))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def block(self, layer):
        return self.network.get_submodule(f"{BLOCKS.get(self.family, 'model.layers')}.{layer}")

    def run(self, text, after=None, before=None):
        """Each block's [T, d] output, and the next token's log probabilities.

        `after` and `before` map a module to a function of its [T, d] output or input.
        """
        seen = {}

        def edit(change, _, *sides):
            value = sides[-1]
            if isinstance(value, torch.Tensor):
                return change(value[0])[None]
            return type(value)([change(value[0][0])[None], *value[1:]])

        def note(layer, hidden):
            seen[layer] = hidden.clone()
            return hidden

        with ExitStack() as hooks:
            for module, change in (before or {}).items():
                hooks.enter_context(module.register_forward_pre_hook(partial(edit, change)))
            notes = [(self.block(layer), partial(note, layer)) for layer in (FIRST, LAST)]
            for module, change in (*(after or {}).items(), *notes):
                hooks.enter_context(module.register_forward_hook(partial(edit, change)))
            logits = self.network(torch.tensor([list(map(WORDS.index, text.split()))]), use_cache=False).logits
        return seen, logits[0, -1].log_softmax(-1)

    def codes(self, block, text, **edits):
        return codes_of(block, self.run(text, **edits)[0][block.layer])


def codes_of(block, hidden):
    """The first token is masked."""
    return block.dictionary.encode(hidden) * (torch.arange(len(hidden)) > 0)[:, None]


def sentences(count, length, seed):
    return [" ".join(row) for row in np.random.default_rng(seed).choice(WORDS[1:], (count, length))]


def position(example, span):
    return len(example.text[: span[1]].split()) - 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in IN_THE_DEFAULT_SUITE else pytest.mark.slow)
        for family in (*BLOCKS, "gemma4_text")
    ],
)
def test_every_command_gives_the_figures_of_plain_hooks(tmp_path, monkeypatch, family):
    # Otherwise transformers rebuilds a Qwen 2 model's tokenizer as Qwen's own, whatever was saved.
    monkeypatch.setattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", set())
    plain, data = Plain(family, tmp_path / "model"), tmp_path / "text.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences(200, CONTEXT, seed=0)))
    request = {"model": tmp_path / "model", "data": data, "context": CONTEXT}
    stores = tempsae.extract(**request, layer=[FIRST, LAST], out=tmp_path / "stores").stores
    blocks, runs = [], []
    for layer, store in zip((FIRST, LAST), stores, strict=True):
        stored = next(iter(tempsae.open_store(store)))
        hooked = plain.run(" ".join(WORDS[id] for id in stored.tokens))[0][layer]
        torch.testing.assert_close(stored.activations.float(), hooked, rtol=2e-3, atol=2e-3)
        training = {"latents": 8, "topk": 3, "tau": 2, "tokens": 1500, "alpha": 0}
        runs.append(Run(tempsae.train(store, **training, out=tmp_path / f"run-{layer}").path))
        blocks.append(runs[-1].block(None, devices.CPU))
        check_patching(plain, runs[-1], blocks[-1])
        check_ablation_and_writing(plain, runs[-1], blocks[-1])

    target = f"{LAST}/{runs[-1].count.argmax()}"
    circuit = tempsae.circuit([run.path for run in runs], target=target, firings=8, out=tmp_path / "circuit").path
    check_a_circuits_test(plain, circuit, f"{FIRST}/{runs[0].count.argmax()}:{target}:1-5", *blocks)
    check_trace(plain, circuit, *blocks)
    check_attribute(plain, runs, blocks, tmp_path)


def busiest_pair(run):
    source, target = np.argsort(-run.count)[:2]
    return f"{source}:{target}:1-2"


def check_patching(plain, run, block):
    (edge,) = tempsae.intervene(run.path, mode="patch", edge=busiest_pair(run), samples=6).edges
    before, after = edge.edited.before, edge.edited.after
    source, target = position(before, before.source_span), position(before, before.target_span)
    upstream = Upstream(run, Engine(LanguageModel(run.site, devices.CPU)), block)
    upstream.learn([edge.source])

    def lowered(plane, usual, hidden):
        hidden = hidden.clone()
        hidden[source] -= ((hidden[source] - usual) @ plane.T).relu() @ plane
        return hidden

    each = zip(upstream.planes[edge.source], upstream.usual, strict=True)
    edits = {plain.block(layer): partial(lowered, *own) for layer, own in enumerate(each)}
    for example, hooks in ((before, {}), (after, edits)):
        codes = plain.codes(block, example.text, before=hooks)
        assert example.source_activation == close(codes[source, edge.source])
        assert example.target_activation == close(codes[target, edge.target])


def check_ablation_and_writing(plain, run, block):
    """The edit reaches the site at no later token, so a plain pass over what was written gives the target."""
    ablate = partial(tempsae.intervene, run.path, mode="ablate", edge=busiest_pair(run), samples=6)
    if plain.family in NO_CACHE:
        with pytest.raises(InputError, match="keeps no key-value cache"):
            ablate()
        return
    (edge,) = ablate().edges
    for example in (edge.edited.before, edge.edited.after):
        at = position(example, example.target_span)
        assert example.target_activation == close(plain.codes(block, example.text)[at, edge.target])


def check_a_circuits_test(plain, circuit, key, first, last):
    (edge,) = tempsae.intervene(circuit, edge=key, samples=10).edges
    before, after = edge.edited.before, edge.edited.after
    at = position(before, before.target_span)
    lags = at - torch.arange(at + 1)
    is_edited = (edge.lag_low <= lags) & (lags <= edge.lag_high) & (lags < at)

    def to_usual(hidden):
        change = float(first.usual[edge.source]) - codes_of(first, hidden)[:, edge.source]
        return hidden + (change * is_edited)[:, None] * first.decoder[edge.source]

    assert before.target_activation == close(plain.codes(last, before.text)[at, edge.target])
    edited = plain.codes(last, before.text, after={plain.block(FIRST): to_usual})
    assert after.target_activation == close(edited[at, edge.target])
    assert bool(edge.why_no_heads) == (plain.family in WITHOUT_HEADS)


def check_trace(plain, circuit, first, last):
    (text,) = sentences(1, 6, seed=1)
    result, (seen, scores) = tempsae.trace(circuit, text, top=3), plain.run(text)
    for block in (first, last):
        codes = torch.zeros(6, block.dictionary.features)
        for firing in (one for one in result.features if one.layer == block.layer):
            codes[firing.position, firing.id] = firing.activation
        torch.testing.assert_close(codes, codes_of(block, seen[block.layer]), rtol=1e-3, atol=1e-3)
    assert any("No heads" in caveat for caveat in result.caveats) == (plain.family in WITHOUT_HEADS)
    assert result.predictions[0].id == scores.argmax()
    assert [word.probability for word in result.predictions] == [
        close(scores[word.id].exp()) for word in result.predictions
    ]
    word = result.predictions[0]
    assert word.sources
    for firing, effect in word.sources:
        block = first if firing.layer == first.layer else last
        removed = torch.eye(6)[firing.position, :, None] * firing.activation * block.decoder[firing.id]
        _, without = plain.run(text, after={plain.block(block.layer): partial(torch.add, -removed)})
        assert effect == close(scores[word.id].exp().logit() - without[word.id].exp().logit())


def check_attribute(plain, runs, blocks, folder):
    pairs = []
    for clean, other in zip(sentences(12, 4, seed=2), sentences(12, 2, seed=3), strict=True):
        words = clean.split()
        corrupt = " ".join([words[0], *other.split(), words[3]])
        preferred = plain.run(clean)[1] - plain.run(corrupt)[1]
        answers = {
            "clean_answer": WORDS[1 + preferred[1:].argmax()],
            "corrupt_answer": WORDS[1 + preferred[1:].argmin()],
        }
        pairs.append({"clean": clean, "corrupt": corrupt, **answers})
    (path := folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    result = tempsae.attribute([run.path for run in runs], pairs=path, top=1, seed=0, out=folder / "attribution")

    def margin(pair, prompt="clean", **edits):
        scores = plain.run(pair[prompt], **edits)[1]
        return float(scores[WORDS.index(pair["clean_answer"])] - scores[WORDS.index(pair["corrupt_answer"])])

    gaps = np.array([margin(pair) - margin(pair, "corrupt") for pair in pairs])
    assert result.behaviour and result.gap == close(gaps.mean())
    _, held_out = prepare(read_pairs(str(path), None, False), plain.tokenizer, runs[0].site).halves(0)
    held_out = sorted({row.pair for row in held_out})

    def share(module, side, swap):
        """Of the held-out gap, when `swap(clean, corrupt)` stands in at that side of the module."""
        lost, corrupt = 0, []
        for pair in (pairs[index] for index in held_out):
            plain.run(pair["corrupt"], **{side: {module: lambda hidden: corrupt.append(hidden.clone()) or hidden}})
            lost += margin(pair) - margin(pair, **{side: {module: lambda hidden: swap(hidden, corrupt[-1])}})
        return lost / gaps[held_out].sum()

    def swap_feature(block, feature, clean, corrupt):
        return clean + (codes_of(block, corrupt) - codes_of(block, clean))[:, feature, None] * block.decoder[feature]

    for block, feature in zip(blocks, result.features, strict=True):
        assert feature.swapped == close(
            share(plain.block(block.layer), "after", partial(swap_feature, block, feature.id))
        )

    assert bool(result.heads) == (plain.family not in NO_CACHE)
    for head in result.heads:
        projection = plain.network.get_submodule(Layout(plain.network, "").locate(head.layer, "z").module)
        heads = plain.network.config.num_attention_heads

        def swap_head(clean, corrupt, head=head, heads=heads):
            is_swapped = torch.arange(heads).repeat_interleave(clean.shape[1] // heads) == head.head
            return corrupt.where(is_swapped, clean)

        assert head.swapped == close(share(projection, "before", swap_head))
