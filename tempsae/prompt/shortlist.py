"""Which parts to remove, where a prompt or a model is too large to try them all.

A gradient misses what a saturated head reads. So a part is also credited with what the words lose when all the parts
of its kind are really removed from its stretch of the text:

    score = |vector . gradient| + |the stretch's loss| x its length / the greatest length in the stretch
"""

from collections import defaultdict

import numpy as np
import torch

from tempsae.editing.changes import Shift
from tempsae.editing.engine import Arm
from tempsae.editing.readings import LogOdds
from tempsae.prompt.records import Firing
from tempsae.prompt.state import PromptState

WORK = {"cpu": 5e12, "gpu": 2e14}  # operations, which take about a minute
_FEWEST = 100  # removals, however long they take
_STRETCHES = 32


def to_try(prompt: PromptState, words: LogOdds, most: int | None) -> list[int]:
    """Numbers in `prompt.parts`."""
    if most == 0:
        return []
    costs = np.ones(len(prompt.parts)) if most else _operations(prompt)
    allowed = most or WORK["cpu" if prompt.engine.model.network.device.type == "cpu" else "gpu"]
    if costs.sum() <= allowed or len(costs) <= (most or _FEWEST):
        return list(range(len(costs)))
    order = np.argsort(-(_by_gradient(prompt, words) + _by_stretch(prompt, words)), kind="stable")
    return sorted(order[: most or max(_FEWEST, int((costs[order].cumsum() <= allowed).sum()))].tolist())


def _operations(prompt: PromptState) -> np.ndarray:
    """For each part. Its removal runs the later tokens through the later blocks, and one through the output matrix."""
    tracer = prompt.engine.model.tracer(whole=True)
    blocks, depth = tracer.network.get_submodule(tracer.layout.blocks), tracer.layout.depth
    per_block = sum(weight.numel() for weight in blocks.parameters()) / depth
    tokens = np.array([len(prompt.tokens) - part.position for part in prompt.parts])
    later = np.array([depth - 1 - prompt.point(part).stream_before.layer for part in prompt.parts])
    return 2 * (tokens * later * per_block + tracer.network.get_output_embeddings().weight.numel())


def _by_gradient(prompt: PromptState, words: LogOdds) -> np.ndarray:
    every = np.arange(len(prompt.tokens))
    examples = {prompt.point(part): part for part in prompt.parts}
    probes = {
        point: torch.zeros_like(prompt.vector(part)).repeat(len(every), 1).requires_grad_()
        for point, part in examples.items()
    }
    arm = Arm(prompt.tokens, [Shift(point, every, probe) for point, probe in probes.items()], [words])
    with torch.enable_grad():
        (batch,) = prompt.engine.batches([arm], gradients=True)
        by_word = [
            torch.autograd.grad(odds, list(probes.values()), retain_graph=True, materialize_grads=True)
            for odds in batch[0][0].edited[0]
        ]
    slopes = dict(zip(probes, map(torch.stack, zip(*by_word, strict=True)), strict=True))  # [words, T, d]
    estimates = [slopes[prompt.point(part)][:, part.position] @ prompt.vector(part) for part in prompt.parts]
    return torch.stack(estimates).abs().amax(1).cpu().numpy()


def _by_stretch(prompt: PromptState, words: LogOdds) -> np.ndarray:
    stretches = defaultdict(list)
    for number, part in enumerate(prompt.parts):
        stretch = part.position * _STRETCHES // len(prompt.tokens)
        stretches[prompt.point(part), isinstance(part, Firing), stretch].append(number)
    edits = [[prompt.removal(prompt.parts[number]) for number in own] for own in stretches.values()]
    effects = prompt.engine.run([Arm(prompt.tokens, edit, [words]) for edit in edits], "Shortlisting")
    scores = np.zeros(len(prompt.parts))
    for own, edit, (effect,) in zip(stretches.values(), edits, effects, strict=True):
        lengths = torch.cat([change.vectors for change in edit]).norm(dim=1)
        loss = (effect.clean - effect.edited).abs().max()
        scores[own] = (loss * lengths / lengths.max().clamp(min=1e-30)).cpu().numpy()
    return scores
