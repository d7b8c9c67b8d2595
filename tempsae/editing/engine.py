"""Running edits of the model, with the text fixed. Every causal measurement goes through here.

    arm = Arm(sequence, [SetFeature(early, 12, [3], 0.0)], [Activation(late, 34, [7]), NextToken([7])])
    ((target, prediction),) = engine.run([arm])      # each has `clean` and `edited`

The engine puts arms into batches, runs the unedited start of a sequence once for all its arms (`branches.py`), and
chooses the precision. `heads.py`, `routes.py` and `sampling.py` take the same edits.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tempsae.base import devices, progress
from tempsae.editing.attention import AttentionTap, OnOutputs, OnStates
from tempsae.editing.branches import Branches, Fork, Pack
from tempsae.editing.changes import Edit, SetFeature, additions
from tempsae.editing.readings import Attention, Logit, LogOdds, NextToken, OfOutput, Reading
from tempsae.editing.states import Places
from tempsae.kernels.sparse_backward import SparseBackward
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import HookPoint
from tempsae.lm.tracing import Addition
from tempsae.sequences.codes import Codes


class Arm(NamedTuple):
    """One sequence under one edit. With an empty edit, it is only read."""

    sequence: np.ndarray  # token ids, from its start
    edit: Edit
    readings: Sequence[Reading]

    @property
    def fork(self) -> Fork:
        """The tokens that must be run again."""
        changed = [position for change in self.edit for position in np.asarray(change.positions).tolist()]
        read = [position for reading in self.readings for position in np.asarray(reading.positions).tolist()]
        stop = 1 + max(changed + read, default=0)
        if not self.readings or min(changed + read, default=0) < 0 or stop > len(self.sequence):
            raise ValueError(f"An arm needs a reading, and positions from 0 to {len(self.sequence) - 1}.")
        return Fork(self.sequence, min(changed, default=stop), stop)


class Effect(NamedTuple):
    """One reading, without the edit and with it. The tensors are on the model's device."""

    clean: Tensor
    edited: Tensor


class Engine:
    def __init__(self, model: LanguageModel, batch_size: int | None = None, text: Iterable[Codes] = ()) -> None:
        """With some `text` to check it on, a GPU may use a faster precision than float32."""
        self.model = model
        self.batch_size = batch_size or 2 * devices.batch_tokens(model.device)
        self.branches = Branches(model, self.batch_size)
        self.attention = AttentionTap(model)
        self._standing: Sequence[SetFeature] = ()
        if model.precisions and (codes := next(iter(text), None)):
            _ = self.branches.can_pack  # which must be judged in float32
            model.speed_up(codes.by_sequence("tokens")[0])

    @property
    def precision(self) -> str:
        return self.model.precision

    def under(self, standing: Sequence[SetFeature]) -> Self:
        """The engine of a model in which these changes, of one position each, always hold: in `clean` too."""
        other = copy(self)
        other._standing = standing
        return other

    def send(self, values: ArrayLike) -> Tensor:
        return devices.send(torch.from_numpy(np.array(values, np.int64)), self.model.device)

    def run(self, arms: Sequence[Arm], stage: str | None = None, together: int = 1) -> list[list[Effect]]:
        """For each arm, the effect on each of its readings. `stage` names the work, for a progress bar."""
        found = {
            index: effects for batch in self.batches(arms, stage, together=together) for index, effects in batch.items()
        }
        return [found[index] for index in range(len(arms))]

    def values(self, arms: Sequence[Arm], stage: str | None = None, together: int = 1) -> list[np.ndarray]:
        """For arms with one reading each, [clean or edited, positions] on the host."""
        effects = [torch.stack(effect) for (effect,) in self.run(arms, stage, together)]
        if not effects:
            return []
        ends = np.cumsum([effect.shape[1] for effect in effects])
        return np.split(torch.cat(effects, 1).cpu().numpy(), ends[:-1], axis=1)

    def batches(
        self, arms: Sequence[Arm], stage: str | None = None, gradients: bool = False, together: int = 1
    ) -> Iterator[dict[int, list[Effect]]]:
        """The same as `run`, a pass at a time and by the arms' indices, so that large readings need not be kept.

        With `gradients`, the effects can be differentiated with respect to the vectors of any `Shift`. Each `together`
        arms in a row have the same tokens to run, and are kept in one pass, so that one's changes may follow another's.
        """
        forks = [arm.fork for arm in arms]
        packs = self.branches.packs(forks[::together], arms=together * any(arm.edit for arm in arms))
        packs = map(Pack.by_arm, packs)
        for pack in progress.counted(stage, packs, len(arms), lambda pack: len(pack.forks)) if stage else packs:
            starts = np.array([forks[index].start for index in pack.forks])
            with torch.set_grad_enabled(gradients):
                effects = self._pass(pack, [arms[index] for index in pack.forks], starts, gradients)
            yield dict(zip(pack.forks, effects, strict=True))

    def tapped(
        self,
        pack: Pack,
        edits: Sequence[Edit],
        arms: Sequence[int],
        tap: tuple[Iterable[int], OnStates, OnOutputs],
        last: HookPoint,
        gradients: bool = False,
    ) -> Tensor:
        """One pass, with each fork's edit in these arms, and `tap` handed to `AttentionTap.editing`.

        Returns the point `last`, with the pass's rows laid end to end.
        """
        added = self._additions(pack, edits, arms)
        after = self.branches.head_start(pack, list(added), last.layer)
        with self.attention.editing(*tap) as inputs:
            inputs |= self.branches.inputs(pack)
            done = self.model.tracer().run(pack.tokens, [last], added, inputs=inputs, gradients=gradients, after=after)
        return done.activations[last].flatten(0, 1)

    def _additions(self, pack: Pack, edits: Sequence[Edit], arms: Sequence[int]) -> dict[HookPoint, Addition]:
        every = [*edits] * len(arms)
        origins, twins = [pack.origins[:, arm] for arm in arms], [pack.origins[:, 0]] * len(arms)
        for change in self._standing:
            (position,) = change.positions
            copies = np.flatnonzero(pack.positions == position) - position
            every += [[change]] * len(copies)
            origins.append(copies)
            twins.append(copies)
        return additions(self.model, pack.tokens, every, np.concatenate(origins), np.concatenate(twins))

    def _pass(self, pack: Pack, arms: list[Arm], starts: np.ndarray, gradients: bool) -> list[list[Effect]]:
        members: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)  # of each kind: an arm, and its reading
        for number, arm in enumerate(arms):
            for slot, reading in enumerate(arm.readings):
                members[reading.kind].append((number, slot))
        kinds = []
        for own in members.values():
            forks, readings = [number for number, _ in own], [arms[number].readings[slot] for number, slot in own]
            kinds.append((readings, self._places(pack, forks, starts[forks], readings)))

        found: list[list[Any]] = [[None] * len(arm.readings) for arm in arms]
        values = self._read(pack, [arm.edit for arm in arms], kinds, gradients)
        for own, (_, places), both in zip(members.values(), kinds, values, strict=True):
            parts = both.split(places.counts)
            for (number, slot), clean, edited in zip(own, parts, parts[len(own) :], strict=False):
                found[number][slot] = Effect(clean, edited)
        return found

    def _places(self, pack: Pack, forks: list[int], starts: np.ndarray, readings: list[Any]) -> Places:
        """The readings in the trunks, and then again in their branches. Before a branch starts, it is its trunk."""
        trunks, branches = pack.origins[forks, 0], pack.origins[forks, -1]
        found = Places(self.model, pack.tokens, readings * 2, np.r_[trunks, branches])
        is_shared = found.positions < np.tile(starts, 2).repeat(found.counts)
        found.places = np.where(is_shared, np.tile(trunks, 2).repeat(found.counts) + found.positions, found.places)
        return found

    def _read(
        self, pack: Pack, edits: list[Edit], kinds: list[tuple[list[Any], Places]], gradients: bool
    ) -> list[Tensor]:
        """For each kind of reading, its values at its places."""
        added = self._additions(pack, edits, [-1])
        of_output = [(own, places) for own, places in kinds if isinstance(own[0], OfOutput)]
        layers = [own[0].layer for own, _ in kinds if isinstance(own[0], Attention)]
        points = [own[0].point for own, _ in kinds if hasattr(own[0], "point")]
        points += [HookPoint(layer, "z") for layer in layers]
        self.model.tracer(whole=bool(of_output) or any(point.layer > self.model.site.layer for point in points))
        output = _Output(self, of_output) if of_output else None
        weights: dict[int, Tensor] = {}
        within: list[Any] = [SparseBackward()] if gradients else []
        within += [output.hooked()] if output else []
        within += [self.attention.weights(layers, weights)] if layers else []
        wanted = None if gradients else np.concatenate([places.places for _, places in kinds])
        done = self.branches.run(pack, points, added, "all" if output else "none", wanted, gradients, within)

        values = []
        for own, places in kinds:
            if isinstance(own[0], Attention):
                values.append(self._by_position(weights[own[0].layer], pack, places))
            elif output and isinstance(own[0], OfOutput):
                values.append(output.read(done.logits[0].float(), own, places))
            else:
                values.append(own[0].read(own * 2, places.states(done.activations[own[0].point])))
        self.model.require_finite(torch.stack([one.detach().sum() for one in values]).cpu().numpy())
        return values

    def _by_position(self, weights: Tensor, pack: Pack, places: Places) -> Tensor:
        """From [rows, heads, T, T] attention between the places of a pass."""
        row, column = self.send(np.divmod(places.places, pack.tokens.shape[1]))
        seen = weights.to(self.model.device, torch.float32)[row, :, column]
        position = self.send(pack.positions)[row, None].expand_as(seen)
        return seen.new_zeros(*seen.shape[:2], self.model.site.context).scatter_add(2, position, seen)


class _Output:
    """The readings of the prediction in one pass. Only their tokens reach the output matrix, and only once."""

    def __init__(self, engine: Engine, kinds: list[tuple[list[Any], Places]]) -> None:
        self._send, self._network = engine.send, engine.model.network
        self._places = np.unique(np.concatenate([places.places for _, places in kinds]))
        readings = [reading for own, _ in kinds for reading in own]
        self._tokens = None  # the rows of the output matrix that are needed, unless all are
        if all(isinstance(reading, Logit) for reading in readings):
            self._tokens = np.unique(np.concatenate([reading.tokens for reading in readings]))

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Within it, a pass's logits are [1, these places, these tokens]."""
        head, device = self._network.get_output_embeddings(), self._network.device
        chosen: list[Tensor] = []

        def choose(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            chosen[:] = [inputs[0].flatten(0, 1)[devices.send(torch.from_numpy(self._places[None]), device)]]
            return chosen[0] if self._tokens is None else chosen[0][:0]

        def score(*_: Any) -> Tensor | None:
            if self._tokens is None:
                return None
            rows = devices.send(torch.from_numpy(self._tokens), device)
            logits = chosen[0].float() @ head.weight[rows].float().T
            return logits if getattr(head, "bias", None) is None else logits + head.bias[rows]

        with head.register_forward_pre_hook(choose), head.register_forward_hook(score):
            yield

    def read(self, logits: Tensor, readings: list[Any], places: Places) -> Tensor:
        rows = self._send(np.searchsorted(self._places, places.places))
        if isinstance(readings[0], NextToken):
            return logits.log_softmax(-1)[rows]
        if isinstance(readings[0], LogOdds):
            return readings[0].from_logits(logits)[rows]
        tokens = np.concatenate([reading.tokens for reading in readings * 2])
        return logits[rows, self._send(tokens if self._tokens is None else np.searchsorted(self._tokens, tokens))]
