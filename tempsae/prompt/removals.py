"""Really removing each part of a prompt, one at a time, and reading the words and all the later firings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from tempsae.base import progress
from tempsae.base.chunks import chunked
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import Activation, LogOdds, Reading
from tempsae.lm.site import HookPoint
from tempsae.prompt.state import Layer, PromptState

_ARMS = 256  # at a time, since each has a row of logits
_ROUNDING = 1e-4  # of a firing's activation. A smaller change is not kept


@dataclass
class Removals:
    """The first axis of each is `prompt.parts`. A part that was not tried has zeros."""

    prompt: PromptState
    is_tried: np.ndarray
    on_words: np.ndarray  # [parts, words] the log odds that are lost
    on_firings: sparse.csc_array  # [parts, firings] the activation that is lost

    def into(self, firing: int) -> list[tuple[int, float]]:
        """The parts that add to a firing or take from it, from the one that adds most."""
        own = slice(*self.on_firings.indptr[firing : firing + 2])
        parts, amounts = self.on_firings.indices[own].tolist(), self.on_firings.data[own].tolist()
        return sorted(zip(parts, amounts, strict=True), key=lambda one: -one[1])


def remove_each(prompt: PromptState, tried: Sequence[int], words: LogOdds, with_firings: bool = True) -> Removals:
    parts, targets = prompt.parts, _Targets(prompt)
    on_words = np.zeros((len(parts), len(words.tokens)))
    by_point = defaultdict(list)
    for number in tried:
        by_point[prompt.point(parts[number])].append(number)
    batches = [(point, some) for point, own in by_point.items() for some in chunked(own, lambda _: 1, _ARMS)]

    for point, some in progress.counted("Removing", batches, len(tried), lambda batch: len(batch[1])):
        later = targets.after(point) if with_firings else []
        edited = [layer for layer in later if any(place[0] == layer for place in prompt.edits)]
        unedited = [layer for layer in later if layer not in edited]
        on_words[some] = targets.measure(prompt.engine, some, unedited, words)
        for layer in edited:
            targets.measure(prompt.engine_before(prompt.blocks[layer].site.point), some, [layer], words)
    return Removals(prompt, np.isin(np.arange(len(parts)), tried), on_words, targets.matrix())


class _Targets:
    """The firings that a removal can change, which are all but those that the user has set, and what they lose."""

    def __init__(self, prompt: PromptState) -> None:
        self._prompt, firings = prompt, prompt.firings
        self._ids = np.array([one.id for one in firings], np.int64)
        self._positions = np.array([one.position for one in firings], np.int64)
        self._least = _ROUNDING * np.abs([one.activation for one in firings])
        free = [number for number, one in enumerate(firings) if one.place not in prompt.edits]
        self._of_block = {
            layer: np.array([number for number in free if firings[number].layer == layer], np.int64)
            for layer in prompt.blocks
        }
        self._entries = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))]

    def after(self, point: HookPoint) -> list[Layer]:
        return [layer for layer, block in self._prompt.blocks.items() if block.site.point.order() > point.order()]

    def measure(self, engine: Engine, numbers: list[int], layers: list[Layer], words: LogOdds) -> np.ndarray:
        """Keeps what each part's removal takes from these blocks' firings, and returns what it takes from the words."""
        prompt, arms, reached = self._prompt, [], []
        for part in (prompt.parts[number] for number in numbers):
            readings: list[Reading] = [words]
            own = [np.zeros(0, np.int64)]
            for layer in layers:
                firings = self._of_block[layer][self._positions[self._of_block[layer]] >= part.position]
                if len(firings):
                    readings.append(Activation(prompt.blocks[layer], self._ids[firings], self._positions[firings]))
                    own.append(firings)
            arms.append(Arm(prompt.tokens, [prompt.removal(part)], readings))
            reached.append(np.concatenate(own))

        on_words = []
        for number, firings, effects in zip(numbers, reached, engine.run(arms), strict=True):
            lost = torch.cat([(effect.clean - effect.edited).flatten() for effect in effects]).cpu().numpy()
            of_words, amounts = np.split(lost, [len(words.tokens)])
            kept = abs(amounts) > self._least[firings]
            self._entries.append((np.full(kept.sum(), number), firings[kept], amounts[kept]))
            on_words.append(of_words)
        return np.array(on_words)

    def matrix(self) -> sparse.csc_array:
        parts, firings, amounts = map(np.concatenate, zip(*self._entries, strict=True))
        return sparse.csc_array((amounts, (parts, firings)), shape=(len(self._prompt.parts), len(self._ids)))
