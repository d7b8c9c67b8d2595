"""In one sequence, what each firing at an earlier block adds to each at a later one, by that text's gradients."""

import heapq
from collections.abc import Callable

import numpy as np

from tempsae.base import progress
from tempsae.circuits.contributions import each_firing
from tempsae.circuits.firings import every_firing
from tempsae.lm.language_model import LanguageModel
from tempsae.prompt.records import Contribution, Firing
from tempsae.runs.folder import Run
from tempsae.sequences.codes import Codes


def contributions(
    circuit: Run, model: LanguageModel, codes: Codes, min_lag: int, top: int, label: Callable[[int], str | None]
) -> tuple[list[Firing], list[Contribution], list[Contribution]]:
    """Every firing, the `top` contributions by size, and each firing's largest from its own token and from before.

    Those last, and the sum `from_earlier`, are from the nearest earlier block.
    """
    blocks, z = [circuit.block(layer, model.device) for layer in circuit.blocks], codes.z.toarray()
    totals, found, done = np.zeros_like(z), list[Contribution](), 0
    largest: list[Contribution] = []
    later = int(np.count_nonzero(z[:, blocks[0].dictionary.features :]))
    for index, target in enumerate(blocks[1:], 1):
        first = circuit.nodes.first(target.layer)
        firings = every_firing(codes.only(first + np.arange(target.dictionary.features)))
        for firing, source, (ids, values, _) in each_firing(model, blocks[:index], target, firings):
            at, node = int(firing["position"]), first + int(firing["feature"])
            position, slot = values.cpu().numpy().nonzero()
            nodes = circuit.nodes.first(source.layer) + ids.cpu().numpy()[position, slot]
            earlier = z[position, nodes]  # 0 at a token that another block masks
            above_usual = np.divide(
                earlier - source.usual[nodes - circuit.nodes.first(source.layer)],
                earlier,
                where=earlier > 0,
                out=0 * earlier,
            )
            amounts = values.cpu().numpy()[position, slot] * above_usual
            kept = np.flatnonzero((amounts != 0) & (at - position >= min_lag))
            chosen = [(found, one) for one in kept[np.argsort(-np.abs(amounts[kept]), kind="stable")[:top]]]
            if source is blocks[index - 1]:
                adding = (amounts * side for side in (position == at, position < at))
                chosen += [(largest, side.argmax()) for side in adding if (side > 0).any()]
                totals[at, node] = amounts[position < at].sum()
                progress.step("Tracing", done := done + 1, later)
            for own, one in chosen:
                origin, start = int(nodes[one]), int(position[one])
                own.append(
                    Contribution(
                        source=origin,
                        target=node,
                        lag=at - start,
                        source_position=start,
                        target_position=at,
                        contribution=float(amounts[one]),
                        weight=float(amounts[one] / earlier[one]),
                        source_activation=float(earlier[one]),
                        target_activation=float(z[at, node]),
                        source_label=label(origin),
                        target_label=label(node),
                    )
                )
            found = heapq.nlargest(top, found, key=lambda one: abs(one.contribution))
    active = sorted(np.argwhere(z).tolist(), key=lambda place: (place[0], -z[*place]))
    every = [Firing(at, node, label(node), float(z[at, node]), float(totals[at, node])) for at, node in active]
    return every, found, largest
