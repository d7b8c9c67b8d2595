"""`trace` beside plain hooks, in real models. They need the network, and about ten minutes each."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tempsae
from tempsae.base import devices
from tempsae.prompt.records import Firing
from tempsae.runs.folder import Run

PROMPTS = [
    "The keys near the old door",
    "Mary went home because",
    "The capital of France is",
    "One, two, three, four,",
    "def add(x, y",
    'He said, "Stop now!',
    "Neither the cat nor",
    "Both the teacher and",
    "<b>bold words</",
    "It is not only cheap but",
    "On Monday, Tuesday and",
    "The bigger they are, the",
    "import numpy as",
    "The boys hurt",
    "She is as tall",
    "items = [1, 2, 3",
    "From 1914 to",
    "If it rains tomorrow",
    "Dr. Okafor met Dr.",
    "The court of appeals has",
]


class PlainHooks:
    """One prompt in the Hub's own model, with one part removed at a time."""

    def __init__(self, network, blocks, tokens):
        self.network, self.blocks, self.tokens = network, blocks, torch.tensor([tokens])
        self.layers = network.transformer.h if hasattr(network, "transformer") else network.gpt_neox.layers
        self.odds, self.codes = self.without(None)

    @torch.no_grad()
    def without(self, part):
        """The log odds of each next token, and each block's activations."""
        codes = {}

        def at_block(block, hidden):
            x, dictionary = block.centred(hidden[0]), block.dictionary
            codes[block.layer] = z = dictionary.encode(x)
            if isinstance(part, Firing) and part.layer == block.layer:
                hidden[0, part.position] -= z[part.position, part.id] * block.decoder[part.id]
            elif part and part.layer == block.layer:
                hidden[0, part.position] -= (x - dictionary.decode(z))[part.position]

        embeddings = self.network.get_input_embeddings()(self.tokens)
        if part and part.layer is None:
            embeddings[0, part.position] = 0
        with ExitStack() as hooks:
            for block in self.blocks:
                hook = self.layers[block.layer].register_forward_hook(lambda _, __, x, own=block: at_block(own, x))
                hooks.enter_context(hook)
            logits = self.network(inputs_embeds=embeddings, logits_to_keep=1).logits[0, -1]
        return logits.double().softmax(0).logit(), codes

    def effect(self, part, word):
        return float((self.odds - self.without(part)[0])[word])

    def contribution(self, part, target):
        lost = self.codes[target.layer] - self.without(part)[1][target.layer]
        return float(lost[target.position, target.id])


def small_circuit(model, layers, folder):
    runs = []
    for layer in layers:
        store = tempsae.extract(model=model, layer=layer, tokens="40k", out=folder / f"store-{layer}").path
        shape = {"latents": 512, "topk": 12, "tokens": "300k", "tau": 1, "alpha": 0, "refit": False}
        runs.append(tempsae.train(store, **shape, out=folder / f"run-{layer}").path)
    target = f"{layers[-1]}/{Run(runs[-1]).count.argmax()}"  # `trace` reads none of the weights
    return tempsae.circuit(runs, target=target, firings=8, context_tokens=256, out=folder / "circuit").path


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layers"), [("pythia-70m-deduped", [1, 3]), ("gpt2", [3, 6])])
def test_the_first_source_and_every_size_are_those_of_plain_hooks(model, layers, tmp_path):
    run = Run(small_circuit(model, layers, tmp_path))
    blocks = [run.block(layer, devices.CPU) for layer in layers]
    site = blocks[-1].site
    network = AutoModelForCausalLM.from_pretrained(site.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(site.model)
    errors = []
    for prompt in PROMPTS:
        found = tempsae.trace(run.path, prompt)
        plain = PlainHooks(network, blocks, tokenizer(found.text)["input_ids"])
        word, firings = found.predictions[0], {one.place: one for one in found.features}
        effects = [plain.effect(one, word.id) for one in found.features]
        assert word.id == plain.odds.argmax() and word.sources[0][0] is found.features[np.argmax(effects)], prompt

        errors += [one.answer_effect - effect for one, effect in zip(found.features, effects, strict=True)]
        errors += [size - plain.effect(part, word.id) for part, size in word.errors + word.embeddings]
        errors += [one.contribution - plain.contribution(one.source, one.target) for one in found.inflows]
        for edge in found.paths + found.edges:
            source, target = firings[edge.source_place], firings[edge.target_place]
            errors.append(edge.contribution - plain.contribution(source, target))
    print(f"{model}: {len(errors):,} sizes, within {np.abs(errors).max():.2g}")
    assert np.abs(errors).max() < 0.02
