"""The heads that bring a firing to the predicted words, or to a firing at a later token."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tempsae.editing.readings import Activation, LogOdds
from tempsae.editing.routes import Carried, Route, Routes
from tempsae.lm.site import HookPoint
from tempsae.prompt.records import Contribution, Predicted, SwappedHead
from tempsae.prompt.state import Place, PromptState


def end_of(prompt: PromptState) -> HookPoint:
    """The model's last output."""
    return HookPoint(prompt.engine.model.tracer(whole=True).layout.depth - 1)


def add_to_words(prompt: PromptState, predictions: Sequence[Predicted], words: LogOdds) -> None:
    firings = {firing.place: firing for word in predictions for firing, _ in word.sources}
    lost: Mapping[Place, np.ndarray] = defaultdict(lambda: np.zeros(len(predictions)))
    for column, word in enumerate(predictions):
        for firing, effect in word.sources:
            lost[firing.place][column] = effect

    found: dict[Place, list[list[Carried]]] = {}
    for layer, block in prompt.blocks.items():
        own = [place for place in firings if place[0] == layer]
        routes = [Route([prompt.removal(firings[place])], words, lost[place]) for place in own]
        through = Routes(prompt.engine, prompt.tokens, block.site.point.attention_until(end_of(prompt)))
        found |= zip(own, through.carrying(routes), strict=True)
    for column, word in enumerate(predictions):
        word.heads = [_shares(found[firing.place][column], effect) for firing, effect in word.sources]


def add_to_edges(prompt: PromptState, edges: Sequence[Contribution]) -> None:
    firings, by_blocks = {firing.place: firing for firing in prompt.firings}, defaultdict(list)
    for edge in (edge for edge in edges if edge.lag):
        by_blocks[edge.source_layer, edge.target_layer].append(edge)
    for layers, own in by_blocks.items():
        source, target = (prompt.blocks[layer] for layer in layers)
        routes = [
            Route(
                edit=[prompt.removal(firings[edge.source_place])],
                reading=Activation(target, edge.target, np.array([edge.target_position])),
                lost=np.array([edge.contribution]),
            )
            for edge in own
        ]
        between = source.site.point.attention_until(target.site.point)
        found = Routes(prompt.engine_before(target.site.point), prompt.tokens, between).carrying(routes)
        for edge, (heads,) in zip(own, found, strict=True):
            edge.heads = _shares(heads, edge.contribution)


def _shares(heads: list[Carried], lost: float) -> list[SwappedHead]:
    found = []
    for one in heads:
        inputs: dict[Any, float] = {"query": one.query, "key": one.key, "value": one.value}
        found.append(
            SwappedHead(
                layer=one.layer,
                head=one.head,
                via=max(inputs, key=lambda via: inputs[via] / lost),
                share=one.whole / lost,
                swapped_share=one.whole / lost,
                effect=one.whole,
                by_query=one.query,
                by_key=one.key,
                by_value=one.value,
            )
        )
    return found
