"""A mechanism as boxes in rows, from the words up to the answer. `trace` and `attribute` both describe theirs so.

Every piece of text lies in a box, and the boxes of a row lie side by side, so no label can cover another. An arrow
that passes a row is given a lane of its own there.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

Kind = Literal["word", "feature", "error", "head", "answer"]

_BESIDE, _BETWEEN_ROWS, _LANE = 7.0, 19.0, 1.0  # points
_SWEEPS = 12


class Tier(NamedTuple):
    height: float  # only its order counts
    name: str


class Box(NamedTuple):
    kind: Kind
    row: Tier
    order: float  # in its row, such as its token's position
    title: str
    lines: list[str]


class Arrow(NamedTuple):
    source: Hashable  # in a lower row
    target: Hashable
    size: float  # -1 to 1


@dataclass
class Diagram:
    text: str  # under the words
    caption: str
    boxes: dict[Hashable, Box] = field(default_factory=dict)
    arrows: list[Arrow] = field(default_factory=list)

    def keep_what_leads_to(self, answer: Hashable) -> None:
        leading = {answer}
        for arrow in sorted(self.arrows, key=lambda arrow: self.boxes[arrow.target].row, reverse=True):
            if arrow.target in leading:
                leading.add(arrow.source)
        self.boxes = {name: box for name, box in self.boxes.items() if name in leading}
        self.arrows = [arrow for arrow in self.arrows if arrow.target in leading]


class Placement(NamedTuple):
    """In points, from the lower left."""

    width: float
    rows: dict[Tier, tuple[float, float]]  # each one's bottom and top
    middles: dict[Hashable, float]  # of the boxes
    lanes: list[list[tuple[Tier, float]]]  # for each arrow, where it passes each row between its ends


def lay_out(diagram: Diagram, sizes: dict[Hashable, tuple[float, float]], least_width: float) -> Placement:
    """`sizes` has each box's width and height."""
    boxes = diagram.boxes
    rows = sorted({box.row for box in boxes.values()})
    members: dict[Tier, list[Hashable]] = {row: [name for name in boxes if boxes[name].row == row] for row in rows}
    order = {name: box.order for name, box in boxes.items()}
    widths = {name: width for name, (width, _) in sizes.items()}
    neighbours, passed = defaultdict(list), []
    for arrow in diagram.arrows:
        passed.append(rows[rows.index(boxes[arrow.source].row) + 1 : rows.index(boxes[arrow.target].row)])
        for row in passed[-1]:
            members[row].append((arrow, row))
            order[arrow, row], widths[arrow, row] = order[arrow.source], _LANE
        for one, other in pairwise([arrow.source, *((arrow, row) for row in passed[-1]), arrow.target]):
            neighbours[one].append(other)
            neighbours[other].append(one)

    width = max(least_width, *(sum(widths[name] + _BESIDE for name in own) for own in members.values()))
    x = dict.fromkeys(order, width / 2)
    for row in (rows + rows[::-1]) * _SWEEPS:
        wanted = {name: np.mean([x[other] for other in neighbours[name] or [name]]) for name in members[row]}
        own = sorted(members[row], key=lambda name: (order[name], wanted[name]))
        found = _side_by_side(np.array([wanted[name] for name in own]), np.array([widths[name] for name in own]), width)
        x |= zip(own, found.tolist(), strict=True)

    left, right = min(x[name] - widths[name] / 2 for name in x), max(x[name] + widths[name] / 2 for name in x)
    x = {name: middle + (width - left - right) / 2 for name, middle in x.items()}

    spans, bottom = {}, 0.0
    for row in rows:
        spans[row] = bottom, bottom + max(sizes[name][1] for name in members[row] if name in boxes)
        bottom = spans[row][1] + _BETWEEN_ROWS
    lanes = [[(row, x[arrow, row]) for row in own] for arrow, own in zip(diagram.arrows, passed, strict=True)]
    return Placement(width, spans, {name: x[name] for name in boxes}, lanes)


def _side_by_side(wanted: np.ndarray, widths: np.ndarray, room: float) -> np.ndarray:
    """The middles that are nearest to those wanted, in this order and without overlap."""
    taken = widths + _BESIDE
    packed = taken.cumsum() - taken / 2
    return packed + isotonic_regression(wanted - packed).x.clip(0, max(0, room - taken.sum()))
