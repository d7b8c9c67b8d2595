"""Running sequences from their start, together with copies of a few of their tokens that can be edited apart.

An edit at one token changes nothing before it. So a sequence is laid in a row once, as the *trunk*, and each arm of
each edit follows it as a *branch* that holds only the tokens from the edit onwards:

    tokens     a b c d e | c d | c d | d e | d e        two forks, at c and at d, with two arms each
    position   0 1 2 3 4 | 2 3 | 2 3 | 3 4 | 3 4

A mask lets a branch attend to itself and to the trunk before its start. One pass then gives every arm exactly what a
pass over its whole text would. Some models cannot take such a mask: those with a sliding window, ALiBi or a recurrent
state. For them, the plain twin gives each arm a row of its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempsae.base import devices
from tempsae.editing.shortcuts import shortcuts
from tempsae.lm.language_model import LanguageModel, padded
from tempsae.lm.site import HookPoint
from tempsae.lm.tracing import Addition, Logits, Pass, reproduces

_ROW = 4  # contexts, at most, in a packed row. Attention's cost grows with its square.


class Fork(NamedTuple):
    """The tokens `start` to `stop` of a sequence, which each arm runs again."""

    sequence: np.ndarray  # whole, as it was stored
    start: int
    stop: int


@dataclass(frozen=True)
class Pack:
    """The input of one pass. With its rows laid end to end, position p of an arm lies at `origins[fork, arm] + p`."""

    forks: list[int]  # places in the list that was packed
    origins: np.ndarray  # [forks, 1 + arms]. Arm 0 is the trunk, which is never edited.
    tokens: Tensor  # [rows, T]
    position: Tensor | None = None  # [rows, T]. These two are None where each row is one plain sequence.
    start: Tensor | None = None  # [rows, T] the place in its row at which each token's trunk or branch begins

    @property
    def positions(self) -> np.ndarray:
        """[rows, T] each token's, in its sequence."""
        return np.indices(self.tokens.shape)[1] if self.position is None else self.position.numpy()

    def places(self, arm: int, positions: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Given positions for each fork: where each lies in this arm, and the fork that it belongs to."""
        fork = np.arange(len(positions)).repeat([len(own) for own in positions])
        return self.origins[fork, arm] + np.concatenate(positions).astype(np.int64), fork

    def by_arm(self) -> "Pack":
        """The same pass, with each arm as a fork of its own."""
        if (arms := self.origins.shape[1] - 1) <= 1:
            return self
        origins = np.c_[self.origins[:, 0].repeat(arms), self.origins[:, 1:].ravel()]
        return replace(self, forks=[arms * fork + arm for fork in self.forks for arm in range(arms)], origins=origins)

    def visible(self, device: torch.device) -> Tensor:
        """[rows, T, T] whether the first token attends to the second."""
        assert self.position is not None and self.start is not None
        position, start = (devices.send(one, device)[:, :, None] for one in (self.position, self.start))
        key = torch.arange(self.tokens.shape[1], device=device)
        query = key[:, None]
        forks_at = position - (query - start)
        return (key < forks_at) | ((key >= start) & (key <= query))


class Branches:
    def __init__(self, model: LanguageModel, batch_size: int) -> None:
        # With longrope, a pass's width changes every position in it. So each sequence then runs whole, and alone.
        self._alone = model.length_class(model.site.context) > 0
        self._model, self._batch_size = model, 1 if self._alone else batch_size
        self.can_cut_short = cache(self._can_cut_short)

    def packs(self, forks: Sequence[Fork], arms: int) -> Iterator[Pack]:
        """Every fork once, with this many arms beside its trunk."""
        if self._alone:
            return self._plain([fork._replace(stop=len(fork.sequence)) for fork in forks], arms)
        return self._packed(forks, arms) if arms and self.can_pack else self._plain(forks, arms)

    def run(
        self,
        pack: Pack,
        read: Sequence[HookPoint],
        edits: Mapping[HookPoint, Addition] | None = None,
        logits: Logits = "none",
        wanted: np.ndarray | None = None,
        gradients: bool = False,
        within: Sequence[AbstractContextManager[Any]] = (),
    ) -> Pass:
        """With `wanted`, the last point or the logits are right only at those places in the pass.

        `within` are entered for the pass itself, and not for those that prepare it.
        """
        points = [*read, *(edits or ())]
        tracer = self._model.tracer(logits != "none" or any(point.layer > self._model.site.layer for point in points))
        between_blocks = all(point.hook in ("input", "output") for point in points)
        last = max(point.layer for point in points) if logits == "none" else tracer.layout.depth - 1
        after = self.head_start(pack, points, last + (logits != "none")) if edits else None
        with ExitStack() as hooks:
            if wanted is not None and wanted.size and between_blocks and self.can_cut_short(last):
                hooks.enter_context(shortcuts(tracer, pack.tokens, last, torch.from_numpy(wanted.ravel())))
            for one in within:
                hooks.enter_context(one)
            return tracer.run(
                pack.tokens, read, edits, logits, inputs=self.inputs(pack), gradients=gradients, after=after
            )

    def head_start(self, pack: Pack, points: Sequence[HookPoint], last: int) -> tuple[int, Tensor] | None:
        """The stream before the first of `points`, for a pass that ends at block `last`, or beyond the last one.

        No edit has happened there yet, so only the trunks are run, and each branch copies from its own.
        """
        stream = min(point.stream_before for point in points)
        if (
            pack.position is None
            or pack.start is None
            or stream.layer < 0
            or not self._model.tracer().can_resume(stream.layer, last)
        ):
            return None
        ids = pack.tokens.where(pack.start == 0, 0)[:, : int(pack.position.max()) + 1]
        ids, rows = ids.unique(dim=0, return_inverse=True)  # several rows may have one trunk
        hidden = self.run(Pack([], pack.origins, ids), [stream], wanted=np.arange(ids.numel())).activations[stream]
        return stream.layer, hidden[
            devices.send(rows[:, None], hidden.device), devices.send(pack.position, hidden.device)
        ]

    def _can_cut_short(self, last: int) -> bool:
        """Whether `shortcuts` change nothing. A GPU would have to wait to learn which rows they choose."""
        tracer = self._model.tracer()
        if tracer.network.device.type != "cpu" or not tracer.repeatable:
            return False
        tokens = torch.from_numpy(np.random.default_rng(0).integers(min(tracer.vocabulary, 9), size=(2, 12)))
        point, wanted = HookPoint(last), torch.tensor([5, 14, 23])

        def read() -> Tensor:
            return tracer.run(tokens, [point]).activations[point].flatten(0, 1)[wanted]

        def cut_short() -> Tensor:
            with shortcuts(tracer, tokens, last, wanted):
                return read()

        return reproduces(read(), cut_short)

    def inputs(self, pack: Pack) -> dict[str, Tensor]:
        """What the network needs besides the tokens."""
        if pack.position is None:
            return {}
        device, dtype = self._model.network.device, getattr(torch, self._model.site.dtype)
        hidden = ~pack.visible(device)[:, None]
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill(hidden, torch.finfo(dtype).min)
        return {"attention_mask": mask, "position_ids": devices.send(pack.position, device)}

    @cached_property
    def can_pack(self) -> bool:
        """Whether the widest packed row gives what a plain pass does."""
        site, tracer = self._model.site, self._model.tracer()
        window = getattr(tracer.network.config.get_text_config(), "sliding_window", None)
        if window and window < site.context:  # its effect could hide in the rounding of 16 bits
            return False
        sequence = np.random.default_rng(0).integers(min(tracer.vocabulary, 1000), size=site.context)
        fork = Fork(sequence, site.context // 2, site.context)
        (pack,) = self._packed([fork], 2 * (_ROW - 1))

        def last_arm() -> Tensor:
            return self.run(pack, [site.point]).activations[site.point][0, fork.start - fork.stop :]

        plain = self._model.read(padded([sequence]))[0, fork.start :]
        rounding = max(1e-4, 4 * torch.finfo(getattr(torch, site.dtype)).eps)
        return reproduces(plain, last_arm, rounding)

    def _packed(self, forks: Sequence[Fork], arms: int) -> Iterator[Pack]:
        def width(row: list[int]) -> int:
            return _trunk(forks, row) + arms * sum(forks[one].stop - forks[one].start for one in row)

        rows = []
        for sharing in _by_sequence(forks):
            rows.append([sharing[0]])
            for one in sharing[1:]:
                if width([*rows[-1], one]) > _ROW * self._model.site.context:
                    rows.append([])
                rows[-1].append(one)
        for batch in self._batches(rows, [width(row) for row in rows]):
            yield _pack(forks, batch, arms, width(batch[0]))

    def _plain(self, forks: Sequence[Fork], arms: int) -> Iterator[Pack]:
        """A row for each arm, after one for the trunk, which a few forks of a sequence share."""
        groups = []
        for sharing in _by_sequence(forks):
            rows = max(1, self._batch_size // _trunk(forks, sharing) - 1)
            size = max(1, rows // arms) if arms else len(sharing)
            groups += [sharing[start : start + size] for start in range(0, len(sharing), size)]
        for batch in self._batches(groups, [(1 + arms * len(group)) * _trunk(forks, group) for group in groups]):
            sequences, origins = list[np.ndarray](), []
            for group in batch:
                branches = len(sequences) + 1 + np.arange(len(group) * arms).reshape(len(group), arms)
                origins.append(np.c_[np.full(len(group), len(sequences)), branches])
                sequences += [forks[group[0]].sequence[: _trunk(forks, group)]] * (1 + branches.size)
            tokens = padded(sequences)
            yield Pack([one for group in batch for one in group], tokens.shape[1] * np.concatenate(origins), tokens)

    def _batches(self, rows: list[list[int]], widths: list[int]) -> Iterator[list[list[int]]]:
        """The widest rows go first, so that a batch needs little padding."""
        waiting = np.argsort(-np.array(widths), kind="stable").tolist()
        while waiting:
            count = max(1, self._batch_size // widths[waiting[0]])
            yield [rows[one] for one in waiting[:count]]
            waiting = waiting[count:]


def _by_sequence(forks: Sequence[Fork]) -> list[list[int]]:
    sharing = defaultdict(list)
    for number, fork in enumerate(forks):
        sharing[fork.sequence.tobytes()].append(number)
    return list(sharing.values())


def _trunk(forks: Sequence[Fork], row: list[int]) -> int:
    return max(forks[one].stop for one in row)


def _pack(forks: Sequence[Fork], rows: list[list[int]], arms: int, width: int) -> Pack:
    tokens, position = np.zeros((2, len(rows), width), np.int64)
    start = np.tile(np.arange(width), (len(rows), 1))  # so that padding attends only to itself
    origins = []
    for number, row in enumerate(rows):
        pieces = [np.arange(_trunk(forks, row))]
        pieces += [np.arange(forks[one].start, forks[one].stop) for one in row for _ in range(arms)]
        lengths = [len(piece) for piece in pieces]
        starts = np.cumsum(lengths) - lengths
        filled = slice(sum(lengths))
        position[number, filled] = np.concatenate(pieces)
        tokens[number, filled] = forks[row[0]].sequence[position[number, filled]]
        start[number, filled] = starts.repeat(lengths)
        branches = starts[1:].reshape(len(row), arms) - [[forks[one].start] for one in row]
        origins.append(number * width + np.pad(branches, ((0, 0), (1, 0))))
    inputs = map(torch.from_numpy, (tokens, position, start))
    return Pack([one for row in rows for one in row], np.concatenate(origins), *inputs)
