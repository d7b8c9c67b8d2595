"""What each source contributes to each firing of a target, at each lag.

With g(s) the gradient of the target's activation with respect to the source block's output at token s,

    contribution of source j at s = z_j(s) (decoder_j . g(s))

Masked tokens contribute nothing. A sequence's forward pass serves all its firings, each backward pass serves one firing
in each of several sequences, and only the sources that are active are multiplied out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.circuits.firings import Firings
from tempsae.circuits.gradients import Gradients
from tempsae.kernels import topk
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.model.block import Block


@dataclass
class Contributions:
    """From one source block to one target. Each firing has a row for each token up to it."""

    gradient: Tensor  # [lags, d], summed over the firings
    sources: list[Tensor] = field(default_factory=list)  # for each firing, [tokens, most active at one]
    values: list[Tensor] = field(default_factory=list)

    def add(self, sources: Tensor, values: Tensor, gradient: Tensor) -> None:
        self.sources.append(sources)
        self.values.append(values)
        self.gradient[: len(gradient)] += gradient.flip(0)


Found = dict[tuple[int, int], Contributions]  # by the source's layer and the target


def contributions(
    model: LanguageModel, sources: Sequence[Block], target: Block, firings: Firings, advance: Callable[[int], None]
) -> Found:
    """`advance` is told how many more firings are done."""
    found = _empty(model, sources, firings)
    for firing, source, weighed in each_firing(model, sources, target, firings):
        found[source.layer, int(firing["feature"])].add(*weighed)
        advance(source is sources[0])
    return found


def each_firing(
    model: LanguageModel, sources: Sequence[Block], target: Block, firings: Firings
) -> Iterator[tuple[np.void, Block, tuple[Tensor, Tensor, Tensor]]]:
    """For each firing in any order, and each source block: the arguments of `Contributions.add`."""
    for sequences in _batches(firings, devices.batch_tokens(model.device)) if len(firings) else ():
        tokens = padded([firings.context(indices[-1]) for indices in sequences])
        gradients = Gradients(model, tokens, [source.site.point for source in sources], target.site.point)
        codes = [_Codes(model, source, gradients.activations[source.site.point], tokens) for source in sources]
        for turn in range(max(map(len, sequences))):
            rows = [row for row, indices in enumerate(sequences) if turn < len(indices)]
            chosen = firings.table[[sequences[row][turn] for row in rows]]
            row, position = devices.send(torch.from_numpy(np.array([rows, chosen["position"]])), model.device)
            at_sources = gradients.of(row, position, target.slopes(chosen["feature"]))
            for source, active in zip(sources, codes, strict=True):
                for index, firing in zip(rows, chosen, strict=True):
                    gradient = at_sources[source.site.point][index, : firing["position"] + 1]
                    yield firing, source, active.weighed(index, gradient)


def contributions_plain(
    model: LanguageModel, sources: Sequence[Block], target: Block, firings: Firings, advance: Callable[[int], None]
) -> Found:
    """One forward and one backward pass for each firing."""
    found = _empty(model, sources, firings)
    for index, firing in enumerate(firings.table):
        tokens = devices.send(padded([firings.context(index)]), model.device)
        position = torch.arange(tokens.shape[1], device=model.device)
        gradients = Gradients(model, tokens, [source.site.point for source in sources], target.site.point, plain=True)
        at_sources = gradients.of(position[:1], position[-1:], target.slopes([firing["feature"]]))
        for source in sources:
            x, used = source.read(model, gradients.activations[source.site.point][0], tokens[0], position)
            gradient = at_sources[source.site.point][0] * used[:, None]
            z = source.dictionary.encode(x) * used[:, None]
            values = z * (gradient @ source.decoder.T)
            active = z.topk(int(z.count_nonzero(1).max())).indices
            found[source.layer, int(firing["feature"])].add(active, values.gather(1, active), gradient)
        advance(1)
    return found


def _empty(model: LanguageModel, sources: Sequence[Block], firings: Firings) -> Found:
    features, first = np.unique(firings.table["feature"], return_index=True)
    lags = np.maximum.reduceat(firings.table["position"], first) + 1
    return {
        (source.layer, feature): Contributions(torch.zeros(length, source.site.width, device=model.device))
        for source in sources
        for feature, length in zip(features.tolist(), lags.tolist(), strict=True)
    }


def _batches(firings: Firings, tokens: int) -> Iterator[list[np.ndarray]]:
    """Batches of sequences that are alike in their length and their number of firings.

    A sequence is given as the indices of its firings, in the order of the text.
    """
    start, position = firings.table["start"], firings.table["position"]
    order = np.lexsort((position, start))
    sequences = np.split(order, np.flatnonzero(np.diff(start[order])) + 1)
    sequences.sort(key=lambda indices: (len(indices), position[indices[-1]]))
    batch: list[np.ndarray] = []
    longest = 0
    for indices in sequences:
        length = int(position[indices[-1]]) + 1
        if batch and (len(batch) + 1) * max(longest, length) > tokens:
            yield batch
            batch, longest = [], 0
        batch.append(indices)
        longest = max(longest, length)
    yield batch


class _Codes:
    """The active sources in a batch of sequences, as [rows, T, most active at one token], padded with zeros."""

    def __init__(self, model: LanguageModel, source: Block, hidden: Tensor, tokens: Tensor) -> None:
        position = torch.arange(tokens.shape[1], device=model.device)
        x, self._used = source.read(model, hidden, devices.send(tokens, model.device), position)
        token, feature, value = source.dictionary.active(x[self._used])
        slot = torch.arange(len(token), device=model.device) - torch.searchsorted(token, token)
        places = (*self._used.nonzero()[token].T, slot)
        shape = (*tokens.shape, int(slot.max()) + 1 if len(slot) else 1)
        self._sources = feature.new_zeros(shape).index_put_(places, feature)
        self._z = value.new_zeros(shape).index_put_(places, value)
        self._decoder, self._kept = source.decoder, self._sources.int()

    def weighed(self, row: int, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the gradient at a row's first tokens: the sources, their contributions, and the gradient where used."""
        first = (row, slice(len(gradient)))
        gradient = gradient * self._used[first][:, None]
        values = self._z[first] * topk.sample(self._sources[first], gradient, self._decoder)
        return self._kept[first], values, gradient
