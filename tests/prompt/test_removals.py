"""Every size beside a plain hook's, in a random model with dictionaries at two blocks."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from tempsae.base import devices
from tempsae.editing.engine import Engine
from tempsae.editing.readings import LogOdds
from tempsae.lm.language_model import LanguageModel
from tempsae.prompt.records import Firing
from tempsae.prompt.removals import remove_each
from tempsae.prompt.state import PromptState
from tempsae.runs.folder import Run
from tests import tiny

TOKENS = np.array(tiny.tokenizer()("cat United States red and")["input_ids"])
WORDS = LogOdds((40, 7), np.array([len(TOKENS) - 1]))


def plain_pass(network, dictionary, edits, removed=None):
    """The words' log odds, and each block's activations."""
    codes = {}

    def at_block(layer, x):
        z = dictionary.encode(x[0])
        error, wanted = x[0] - dictionary.decode(z), z.clone()
        for (at, position, feature), value in edits.items():
            if at == layer:
                wanted[position, feature] = value
        codes[layer] = wanted.clone()
        if isinstance(removed, Firing) and removed.layer == layer:
            wanted[removed.position, removed.id] = 0
        elif removed and removed.layer == layer:
            error[removed.position] = 0
        return (dictionary.decode(wanted) + error)[None]

    embeddings = network.get_input_embeddings()(torch.from_numpy(TOKENS[None])).detach()
    if removed and removed.layer is None:
        embeddings[0, removed.position] = 0
    with ExitStack() as hooks, torch.no_grad():
        for layer in (0, 1):
            block = network.gpt_neox.layers[layer]
            hooks.enter_context(block.register_forward_hook(lambda _, __, x, layer=layer: at_block(layer, x)))
        logits = network(inputs_embeds=embeddings).logits[0, -1]
    return logits.double().softmax(0)[list(WORDS.tokens)].logit().numpy(), codes


@pytest.mark.parametrize("edits", [{}, {(0, 1, 5): 0.3, (1, 2, 9): 0.2, (1, 4, 3): 0.1}], ids=["unedited", "edited"])
def test_each_removal_costs_what_it_does_under_a_plain_hook(trained_text_run, edits):
    run, network = Run(trained_text_run), tiny.network("gpt_neox")
    block = replace(run.block(None, devices.CPU), cutoff=np.inf)
    blocks = {layer: replace(block, site=replace(block.site, layer=layer)) for layer in (0, 1)}
    engine = Engine(LanguageModel(run.site, devices.CPU).loaded(whole=True))
    prompt = PromptState(engine, TOKENS, np.arange(len(TOKENS)) > 0, blocks, lambda *_: None, edits)
    removals = remove_each(prompt, range(len(prompt.parts)), WORDS)

    def activations(codes):
        return np.array([codes[one.layer][one.position, one.id] for one in prompt.firings])

    odds, codes = plain_pass(network, block.dictionary, edits)
    np.testing.assert_allclose([one.activation for one in prompt.firings], activations(codes), atol=1e-5)
    assert {one.place for one in prompt.firings} >= edits.keys() and removals.on_firings.nnz > len(prompt.parts)
    for part, on_words, on_firings in zip(prompt.parts, removals.on_words, removals.on_firings.toarray(), strict=True):
        odds_without, codes_without = plain_pass(network, block.dictionary, edits, part)
        np.testing.assert_allclose(on_words, odds - odds_without, atol=1e-5)
        np.testing.assert_allclose(on_firings, activations(codes) - activations(codes_without), atol=1e-4)


def test_log_odds_stay_exact_where_the_probability_rounds_to_one():
    logits = torch.tensor([[60.0, 0, 0, 0]])
    expected = [60 - np.log(3), -60]
    np.testing.assert_allclose(LogOdds((0, 2), np.array([0])).from_logits(logits)[0], expected, rtol=1e-6)
