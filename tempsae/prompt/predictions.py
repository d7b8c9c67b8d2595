"""What a trace on a circuit adds: the predicted words, the paths that lead to them, and each edge's heads.

Firings and contributions here still have the circuit's numbers for nodes.
"""

from collections import defaultdict

import numpy as np
import torch

from tempsae.circuits.ablation import to_usual
from tempsae.editing.engine import Engine
from tempsae.editing.heads import Case, Heads
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.lm.vocabulary import Vocabulary
from tempsae.prompt.records import Contribution, Firing, Predicted
from tempsae.runs.folder import Run

WORDS = 3
SOURCES = 3  # of each word
LEAST_PART = 0.1  # of its target's activation, for a contribution to be on a path


@torch.enable_grad()
def predictions(
    circuit: Run, model: LanguageModel, tokens: np.ndarray, firings: list[Firing], vocabulary: Vocabulary
) -> list[Predicted]:
    """A firing adds (activation - usual level) x (decoder . gradient) to a logit, taken from the mean logit."""
    block = circuit.block(list(circuit.blocks)[-1], model.device)
    probe = torch.zeros(1, len(tokens), block.site.width, device=model.device, requires_grad=True)
    edits = {block.site.point: lambda _: probe}
    logits = model.tracer(whole=True).run(padded([tokens]), (), edits, "last", gradients=True).logits[0].float()
    model.require_finite(logits.detach().cpu().numpy())

    first = circuit.nodes.first(block.layer)
    own = [firing for firing in firings if firing.id >= first]
    features, positions = [firing.id - first for firing in own], [firing.position for firing in own]
    excess = np.array([firing.activation for firing in own]) - block.usual[features]
    found = []
    chances, ids = logits.detach().softmax(0).topk(WORDS)
    for chance, token in zip(chances.tolist(), ids.tolist(), strict=True):
        (gradient,) = torch.autograd.grad(logits[token] - logits.mean(), probe, retain_graph=True)
        adds = excess * (block.decoder[features] * gradient[0, positions]).sum(1).cpu().numpy()
        sources = [(own[one], float(adds[one])) for one in np.argsort(-adds)[:SOURCES] if adds[one] > 0]
        found.append(Predicted(token, vocabulary.spelled(token), chance, sources))
    return found


def paths(predicted: list[Predicted], largest: list[Contribution]) -> list[Contribution]:
    """Back from the predictions' sources. `largest` has the few into each firing, from the first block to the last."""
    reached = {(firing.position, firing.id) for word in predicted for firing, _ in word.sources}
    found = []
    for one in reversed(largest):
        if (one.target_position, one.target) in reached and one.contribution >= LEAST_PART * one.target_activation:
            reached.add((one.source_position, one.source))
            found.append(one)
    return found


def add_heads(circuit: Run, model: LanguageModel, tokens: np.ndarray, edges: list[Contribution]) -> None:
    """As `intervene` finds them, by setting the source to its usual level at its one token."""
    by_blocks = defaultdict(list)
    for edge in (edge for edge in edges if edge.lag):
        by_blocks[circuit.nodes.place(edge.source)[0], circuit.nodes.place(edge.target)[0]].append(edge)
    engine = Engine(model)
    for layers, own in by_blocks.items():
        source, target = (circuit.block(layer, model.device) for layer in layers)
        cases = []
        for number, edge in enumerate(own):
            edit = to_usual(source, circuit.nodes.place(edge.source)[1], np.array([edge.source_position]))
            cases.append(Case(number, tokens, edit, np.array([edge.target_position])))
        slopes = target.slopes([circuit.nodes.place(edge.target)[1] for edge in own])
        found = Heads(engine, source.site.point, target.site.point).carrying(cases, slopes)
        for edge, heads in zip(own, found, strict=True):
            edge.heads = heads
