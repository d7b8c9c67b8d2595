"""How much of the model's use of context a circuit explains, on held-out text.

gain from context = the loss of the cut model - the loss of the whole one
share             = the part of that gain which returns when some features are given back (`cut.py`)
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from tempsae.causal.verdicts import LEAST_DOCUMENTS
from tempsae.circuits.ablation import to_usual
from tempsae.circuits.cut import CutBatch, CutModel, by_block
from tempsae.circuits.shortlist import Shortlist
from tempsae.editing.engine import Arm, Engine
from tempsae.editing.readings import Activation
from tempsae.graph.context_figures import ContextFigures, CurvePoint
from tempsae.graph.keys import Link, Nodes
from tempsae.model.block import Block
from tempsae.sequences.codes import Codes

NO_GAIN = 0.01  # nats a token, under which there is nothing to explain
_CURVE = (16, 4, 1)  # the curve has the first sixteenth of the targets, the first quarter, and all
_AT_RANDOM = (4, 1)
_MORE_TEXT = "Add held-out text with `circuit --data`, or raise its --context-tokens"

Feature = tuple[int, int]  # a block, and an id there


def explained(model: CutModel, text: Codes, targets: list[Feature], live: list[Feature], seed: int) -> ContextFigures:
    """`targets` are the weighed ones, those that depend most on context first."""
    present = np.unique(text.document)
    documents = len(present)
    if documents < LEAST_DOCUMENTS:
        reason = (
            f"not enough evidence: {documents} held-out documents, where {LEAST_DOCUMENTS} are needed. {_MORE_TEXT}"
        )
        return ContextFigures(documents=documents, reason=reason)
    counts = {part: -(-len(targets) // part) for part in _CURVE}
    generator = np.random.default_rng(seed)
    drawn = [live[one] for one in generator.permutation(len(live))]
    sets: dict[Any, list[Feature]] = {"dictionary": live}
    sets |= {("targets", count): targets[:count] for count in counts.values()}
    sets |= {("random", counts[part]): drawn[: counts[part]] for part in _AT_RANDOM}
    chosen = {name: by_block(own, model.model.device) for name, own in sets.items()}

    sums: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(1 + text.document.max()))
    for batch in model.batches(text, "Measuring the gain from context"):
        for name, by_row in _measured(model, batch, chosen, generator.random()).items():
            np.add.at(sums[name], batch.documents, by_row)
    sums = {name: own[present] for name, own in sums.items()}

    gain, tokens = sums["gain"], sums["tokens"]
    found = ContextFigures(documents=documents, tokens=int(tokens.sum()))
    found.gain, found.gain_low, found.gain_high = _ratio(gain, tokens)
    found.cut_loss = float(sums["cut loss"].sum() / tokens.sum())
    if found.gain < NO_GAIN:
        found.reason = "there is no gain from context to explain"
    elif found.gain_low <= 0:
        found.reason = f"not enough evidence of any gain from context. {_MORE_TEXT}"
    else:
        shares = {name: _ratio(sums[name], gain) for name in sets}
        found.explained, found.explained_low, found.explained_high = shares["targets", len(targets)]
        found.dictionary = shares["dictionary"][0]
        for count in sorted(set(counts.values())):
            at_random = shares.get(("random", count))
            found.curve.append(CurvePoint(count, shares["targets", count][0], at_random[0] if at_random else None))
    return found


def _measured(
    model: CutModel, batch: CutBatch, chosen: dict[Any, dict[int, Tensor]], start: float
) -> dict[Any, np.ndarray]:
    """For each row: its tokens, its gain, its loss when cut, and the gain that each set of features gives back."""
    whole, cut = batch.whole(), batch.cut()
    found: dict[Any, np.ndarray] = {"tokens": batch.predictions, "cut loss": batch.loss(cut)}
    found["gain"] = found["cut loss"] - batch.loss(whole)
    shortlist = Shortlist([whole, cut], batch.following, start)
    before = batch.loss(cut[..., shortlist.ids], shortlist)
    with shortlist.only(model.model.network.get_output_embeddings()):
        for name, features in chosen.items():
            found[name] = before - batch.loss(batch.given_back(batch.codes, features), shortlist)
    return found


def of_listed(
    model: CutModel, engine: Engine, text: Codes, figures: ContextFigures, nodes: Nodes, links: Sequence[Link]
) -> dict[str, float]:
    """The shares of some edges' targets, and of the edges themselves. `text` is that of the `figures`.

    An edge gives back what its target loses when its source is really removed. A target gets the sum of its edges, but
    never more than the cut took from it.
    """
    assert figures.gain and figures.cut_loss
    blocks = {block.layer: block for block in model.blocks}
    targets = by_block((nodes.place(link.target) for link in links), model.model.device)  # type: ignore[misc]
    losses, start = np.zeros(2), 0
    for batch in model.batches(text, "Measuring what the edges explain"):
        batch.whole(logits="none")
        batch.cut(logits="none")
        own = text.take(slice(start, start := start + sum(map(len, batch.sequences))))
        wanted = batch.encoded(batch.cut_hidden)
        taken = {layer: (batch.codes[layer] - cut).cpu().numpy() for layer, cut in wanted.items()}
        supplied = _supplied(engine, batch, own, nodes, blocks, links, taken)
        for layer, cut in wanted.items():
            whole = batch.codes[layer]
            wanted[layer] = (cut + supplied[layer]).clamp(torch.minimum(cut, whole), torch.maximum(cut, whole))
        losses += [batch.loss(batch.given_back(values, targets)).sum() for values in (batch.codes, wanted)]
    shares = (figures.cut_loss - losses / figures.tokens) / figures.gain
    return dict(zip(("listed_targets", "listed_edges"), shares.tolist(), strict=True))


def _supplied(
    engine: Engine,
    batch: CutBatch,
    text: Codes,
    nodes: Nodes,
    blocks: dict[Any, Block],
    links: Sequence[Link],
    taken: dict[Any, np.ndarray],
) -> dict[int, Tensor]:
    """[rows, T, n] by block: what the edges' sources add to their targets, where the cut has `taken` that way."""
    trials = defaultdict(list)  # by their two blocks, so that they share their passes
    for row, start in enumerate(text.offsets[:-1]):
        z = text.z[start : text.offsets[row + 1]].tocsc()
        for link in links:
            (layer, source), (later, target) = nodes.place(link.source), nodes.place(link.target)
            fired = z.indices[z.indptr[link.source] : z.indptr[link.source + 1]]
            at = np.flatnonzero(link.sign * taken[later][row, :, target] > 0)
            is_within = (at[:, None] - fired >= link.lag_low) & (at[:, None] - fired <= link.lag_high)
            if is_within.any():
                edit, at = to_usual(blocks[layer], source, fired[is_within.any(0)]), at[is_within.any(1)]
                arm = Arm(batch.sequences[row], edit, [Activation(blocks[later], target, at)])
                trials[layer, later].append((arm, (row, at, target)))
    supplied = {layer: np.zeros_like(own) for layer, own in taken.items()}
    for (_, later), own in trials.items():
        for (_, places), (clean, edited) in zip(own, engine.values([arm for arm, _ in own]), strict=True):
            supplied[later][places] += clean - edited
    return {layer: torch.from_numpy(own).to(engine.model.device) for layer, own in supplied.items()}


def _ratio(part: np.ndarray, whole: np.ndarray) -> tuple[float, float, float]:
    """Of two sums over documents, with a 95% interval by the delta method."""
    ratio, count = part.sum() / whole.sum(), len(part)
    margin = -stdtrit(count - 1, 0.025) * (part - ratio * whole).std(ddof=1) / count**0.5 / abs(whole.mean())
    return float(ratio), float(ratio - margin), float(ratio + margin)
