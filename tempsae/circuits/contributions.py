"""What each source contributes to each firing of a target, at each lag.

With g(s) the gradient of the target's activation with respect to the source block's output at token s,

    contribution of source j at s = z_j(s) (decoder_j . g(s))

Masked tokens contribute nothing. We run each sequence forward once, and reuse that pass for every firing in it. Each
backward pass serves one firing in each of several sequences, and only the sources that are active are multiplied out.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tempsae.base import devices
from tempsae.circuits.firings import Firings
from tempsae.circuits.gradients import Gradients
from tempsae.editing.branches import Branches
from tempsae.kernels import topk
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.model.block import Block

_GATHERED = 1 << 26  # entries of decoder rows at a time, on a GPU


class Contributions(NamedTuple):
    """From one source block to one target. There is a row for each firing and each token up to it."""

    firing: np.ndarray  # [rows], from 0
    lag: np.ndarray  # [rows]
    sources: np.ndarray  # [rows, most active at one token]
    values: np.ndarray  # the same shape, padded with zeros
    gradient: Tensor  # [lags, d], summed over the firings


Found = dict[tuple[int, int], Contributions]  # by the source's layer and the target


def contributions(
    model: LanguageModel, sources: Sequence[Block], target: Block, firings: Firings, advance: Callable[[int], None]
) -> Found:
    """`advance` is told how many more firings are done."""
    tallies, points = [_Tally(model, source, firings) for source in sources], [source.site.point for source in sources]
    branches, position = Branches(model, devices.batch_tokens(model.device)), firings.table["position"]
    for sequences in _batches(firings, devices.batch_tokens(model.device)):
        tokens = padded([firings.context(indices[-1]) for indices in sequences])
        read = np.concatenate([row * tokens.shape[1] + position[own] for row, own in enumerate(sequences)])
        gradients = Gradients(
            model, tokens, points, target.site.point, read if branches.can_cut_short(target.layer) else None
        )
        for tally, point in zip(tallies, points, strict=True):
            tally.read(gradients.activations[point], tokens)
        for turn in range(max(map(len, sequences))):
            rows = np.array([row for row, indices in enumerate(sequences) if turn < len(indices)])
            chosen = np.array([sequences[row][turn] for row in rows])
            row, at = devices.send(torch.from_numpy(np.array([rows, position[chosen]])), model.device)
            at_sources = gradients.back_from(row, at, target.slopes(firings.table["feature"][chosen]))
            for tally, point in zip(tallies, points, strict=True):
                tally.add(chosen, rows, at_sources[point])
            advance(len(chosen))
    return {key: found for tally in tallies for key, found in tally.by_target()}


def contributions_plain(
    model: LanguageModel, sources: Sequence[Block], target: Block, firings: Firings, advance: Callable[[int], None]
) -> Found:
    """One forward and one backward pass for each firing, and every source multiplied out."""
    tallies = [_Tally(model, source, firings) for source in sources]
    for index, firing in enumerate(firings.table):
        tokens = devices.send(padded([firings.context(index)]), model.device)
        position = torch.arange(tokens.shape[1], device=model.device)
        gradients = Gradients(model, tokens, [source.site.point for source in sources], target.site.point, plain=True)
        at_sources = gradients.back_from(position[:1], position[-1:], target.slopes([firing["feature"]]))
        for source, tally in zip(sources, tallies, strict=True):
            x, used = source.read(model, gradients.activations[source.site.point][0], tokens[0], position)
            gradient = at_sources[source.site.point][0] * used[:, None]
            z = source.dictionary.encode(x) * used[:, None]
            active = z.topk(int(z.count_nonzero(1).max())).indices
            tally.store(np.array([index]), active, (z * (gradient @ source.decoder.T)).gather(1, active), gradient)
        advance(1)
    return {key: found for tally in tallies for key, found in tally.by_target()}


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


class _Tally:
    """The contributions of one source block to some firings. They stay on the device until all are in."""

    def __init__(self, model: LanguageModel, source: Block, firings: Firings) -> None:
        self._model, self._source = model, source
        self._lengths = firings.table["position"].astype(np.int64) + 1
        self._targets, self._first, self._target_of = np.unique(
            firings.table["feature"], return_index=True, return_inverse=True
        )
        self._rows = np.r_[0, np.cumsum(self._lengths)]  # where each firing's begin
        self._lags = np.r_[0, np.cumsum(np.maximum.reduceat(self._lengths, self._first))]  # and each target's
        self._sources = torch.zeros(self._rows[-1], 0, dtype=torch.int32, device=model.device)
        self._values = torch.zeros(self._rows[-1], 0, device=model.device)
        self._gradient = torch.zeros(self._lags[-1], source.site.width, device=model.device)

    def read(self, hidden: Tensor, tokens: Tensor) -> None:
        """Find the active sources at each token of a new batch, padded with zeros."""
        device = self._model.device
        x, used = self._source.read(
            self._model, hidden, devices.send(tokens, device), torch.arange(tokens.shape[1], device=device)
        )
        token, feature, value = self._source.dictionary.active(x.flatten(0, 1))
        slot = torch.arange(len(token), device=device) - torch.searchsorted(token, token)
        shape = (tokens.numel(), int(slot.max()) + 1 if len(slot) else 1)
        self._active = feature.new_zeros(shape).index_put_((token, slot), feature)
        self._z, self._used = value.new_zeros(shape).index_put_((token, slot), value), used.flatten()

    def add(self, firings: np.ndarray, rows: np.ndarray, gradient: Tensor) -> None:
        """From the batch's [rows, T, d] gradient, in which each of these rows is for one firing."""
        owner, position = self._tokens(firings)
        token = self._send(rows[owner] * gradient.shape[1] + position)
        gradient, active = gradient.flatten(0, 1)[token] * self._used[token, None], self._active[token]
        self.store(firings, active, self._z[token] * _products(active, gradient, self._source.decoder), gradient)

    def store(self, firings: np.ndarray, sources: Tensor, values: Tensor, gradient: Tensor) -> None:
        """Each has a row for every token up to each firing."""
        if (wider := sources.shape[1] - self._sources.shape[1]) > 0:
            self._sources, self._values = pad(self._sources, (0, wider)), pad(self._values, (0, wider))
        owner, position = self._tokens(firings)
        lag = self._lengths[firings][owner] - 1 - position
        row, of_target = self._send(
            [self._rows[firings][owner] + lag, self._lags[self._target_of[firings]][owner] + lag]
        )
        self._sources[row, : sources.shape[1]], self._values[row, : sources.shape[1]] = sources.int(), values
        self._gradient.index_add_(0, of_target, gradient)

    def by_target(self) -> Iterator[tuple[tuple[int, int], Contributions]]:
        sources, values = self._sources.cpu().numpy(), self._values.cpu().numpy()
        firings = np.split(np.arange(len(self._lengths)), self._first[1:])
        for number, (target, own) in enumerate(zip(self._targets.tolist(), firings, strict=True)):
            rows, lags = slice(self._rows[own[0]], self._rows[own[-1] + 1]), slice(*self._lags[number : number + 2])
            found = Contributions(*self._tokens(own), sources[rows], values[rows], self._gradient[lags])
            yield (self._source.layer, target), found

    def _tokens(self, firings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each token up to each firing: which of these firings it belongs to, and its count from 0."""
        lengths = self._lengths[firings]
        owner = np.arange(len(firings)).repeat(lengths)
        return owner, np.arange(len(owner)) - (np.cumsum(lengths) - lengths)[owner]

    def _send(self, values: np.ndarray | list[np.ndarray]) -> Tensor:
        return devices.send(torch.from_numpy(np.array(values, np.int64)), self._model.device)


def _products(sources: Tensor, gradient: Tensor, decoder: Tensor) -> Tensor:
    """Of each token's gradient with the decoder rows of its sources, in float32."""
    if gradient.is_cpu:
        return topk.sample(sources, gradient, decoder)
    size = max(1, _GATHERED // (sources.shape[1] * decoder.shape[1]))
    pieces = zip(sources.split(size), gradient.split(size), strict=True)
    return torch.cat([(decoder[own] * slope[:, None]).sum(2) for own, slope in pieces])
