"""The user's own edits of a prompt: checking them, and comparing the model without them and with them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.editing.readings import Attention
from tempsae.lm.vocabulary import Vocabulary
from tempsae.prompt.options import AskedEdit
from tempsae.prompt.predictions import likeliest
from tempsae.prompt.records import AttentionChange, FeatureChange, TokenChange
from tempsae.prompt.state import Layer, Place, PromptState
from tempsae.runs.folder import Run

_TOKENS = 5  # the likeliest, before and after
_ROUNDING = 1e-4


def feature_of(edit: AskedEdit, run: Run) -> tuple[Layer, int]:
    """A run's feature may have its block before it, as `attribute` writes it."""
    own_block = f"{run.require_site('trace').layer}/" if len(run.blocks) == 1 else ""
    return run.nodes.place(run.nodes.number(edit.feature.removeprefix(own_block)))


def edited(prompt: PromptState, asked: Sequence[AskedEdit], run: Run, tokens: list[str]) -> PromptState:
    """An edit that names a position overrides a removal from every token. That is how a feature is moved."""
    everywhere: dict[Place, float] = {}
    named: dict[Place, float] = {}
    for edit in asked:
        layer, feature = feature_of(edit, run)
        if edit.position is None:
            positions = np.flatnonzero(prompt.is_read).tolist()
            everywhere |= {(layer, position, feature): 0.0 for position in positions}
        else:
            positions = [_position(edit, edit.position, prompt, tokens)]
            if named.setdefault((layer, positions[0], feature), edit.value) != edit.value:
                raise InputError(f"{edit.spelled} gives a feature a second value at one token. Give only one.")
        fires_at = np.flatnonzero(prompt.codes[layer][:, feature]).tolist()
        if not edit.value and not set(positions) & set(fires_at):
            elsewhere = f"there. It fires at {', '.join(map(str, fires_at))}" if fires_at else "in this text"
            progress.warn(f"{edit.spelled}: the feature does not fire {elsewhere}.")
    return replace(prompt, edits=everywhere | named)


def _position(edit: AskedEdit, position: int, prompt: PromptState, tokens: list[str]) -> int:
    count = len(tokens)
    if not -count <= position < count:
        raise InputError(
            f"{edit.spelled}: the text has {count} tokens, so a position is 0 to {count - 1}, or -1 to {-count}."
        )
    if not prompt.is_read[position]:
        raise InputError(
            f"{edit.spelled}: the dictionary cannot read {tokens[position]!r}, which is a first token, a special one "
            "or an attention sink. Edit another token, or put a short sentence before this text."
        )
    return position % count


def made(before: PromptState, after: PromptState) -> list[FeatureChange]:
    """The edits, without those of a token where the feature was 0 and stays so."""
    return [one for one in (_change(before, after, place) for place in after.edits) if one.before or one.after]


def next_tokens(
    before: PromptState, after: PromptState, answers: Sequence[int], vocabulary: Vocabulary
) -> list[TokenChange]:
    """The answers, and then the likeliest on either side."""
    chances = np.stack([before.probabilities, after.probabilities], 1)
    others = sorted({*likeliest(before, _TOKENS), *likeliest(after, _TOKENS)}, key=lambda token: -chances[token].max())
    return [
        TokenChange(one, vocabulary.spelled(one), *chances[one].tolist()) for one in dict.fromkeys([*answers, *others])
    ]


def changed_features(before: PromptState, after: PromptState, count: int) -> list[FeatureChange]:
    places = dict.fromkeys(one.place for one in before.firings + after.firings if one.place not in after.edits)
    changes = [_change(before, after, place) for place in places]
    changes = [one for one in changes if abs(one.after - one.before) > _ROUNDING * abs(one.before)]
    return sorted(changes, key=lambda one: -abs(one.after - one.before))[:count]


def changed_heads(before: PromptState, after: PromptState, layers: range) -> list[AttentionChange]:
    readings = [Attention(layer, before.last) for layer in before.engine.attention.heads(layers)]
    if not readings:
        return []
    found = []
    for reading, *both in zip(readings, before.read(*readings), after.read(*readings), strict=True):
        was, now = (weights[0, :, : len(before.tokens)].cpu().numpy() for weights in both)
        for head, moved in enumerate((abs(now - was).sum(1) / 2).tolist()):
            found.append(AttentionChange(reading.layer, head, moved, was[head].tolist(), now[head].tolist()))
    return sorted((one for one in found if one.moved > _ROUNDING), key=lambda one: -one.moved)


def _change(before: PromptState, after: PromptState, place: Place) -> FeatureChange:
    layer, position, feature = place
    was, now = (float(prompt.codes[layer][position, feature]) for prompt in (before, after))
    return FeatureChange(position, feature, before.label(layer, feature), was, now, layer=layer)
