"""What of a trace is drawn: its first word's largest sources, what leads to them, and the heads between."""

from collections import Counter
from collections.abc import Hashable

from tempsae.prompt.records import Contribution, Firing, Remainder, Trace
from tempsae.reporting.diagram import Arrow, Box, Diagram, Tier
from tempsae.reporting.spelling import quoted

_LEAST_SOURCE = 0.15  # of the largest source's effect
_LEAST_ON_A_PATH = 0.05  # likewise
_LEAST_HEAD = 0.1  # of its source's effect
_SOURCES, _IN_A_BLOCK = 3, 4  # firings of a block: those drawn for their effect, and with those on their paths
_HEADS = 4  # that lead to the word
_ANSWER = "answer"
_CAPTION = (
    "An effect is what the word's log odds lose when that part is really removed. An arrow into a feature is as thick "
    "as the share of it that is lost so. A head's figure is what is lost when only that head sees the removal. An "
    "arrow that passes the heads by stands for a whole effect, of which those drawn do not carry most."
)


def diagram(trace: Trace) -> Diagram:
    drawing = _Drawing(trace)
    drawing.add_sources()
    drawing.add_remainders()
    drawing.diagram.keep_what_leads_to(_ANSWER)
    return drawing.diagram


class _Drawing:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._word = trace, trace.predictions[0]
        self._firings = {firing.place: firing for firing in trace.features}
        self._remainders = dict(self._word.errors + self._word.embeddings)
        effects = [effect for _, effect in self._word.sources] or [abs(one) for one in self._remainders.values()]
        self._largest = max(effects, default=0) or 1.0
        edits = [f"Edited: {one.name} at {one.position} is set to {one.after:.3g}." for one in trace.edits]
        self.diagram = Diagram(trace.text, " ".join([*edits, _CAPTION, *trace.caveats]))
        lines = [f"probability {self._word.probability:.1%}"]
        self.diagram.boxes[_ANSWER] = Box("answer", Tier(1e9, "Answer"), 0, quoted(self._word.token), lines)

    def add_sources(self) -> None:
        """A source that leads to no later firing in the figure goes to the word itself, through its heads."""
        word = self._word
        shown, in_block = [], Counter[int | None]()
        for number, (firing, effect) in enumerate(word.sources):
            in_block[firing.layer] += 1
            if effect >= _LEAST_SOURCE * self._largest and in_block[firing.layer] <= _SOURCES:
                shown.append(number)
                self._add_firing(firing)
        self._add_paths()
        leading_on = {arrow.source for arrow in self.diagram.arrows}
        ends = [number for number in shown if word.sources[number][0].place not in leading_on]

        carried = [(number, head) for number in ends for head in word.heads[number] if head.share >= _LEAST_HEAD]
        carried.sort(key=lambda one: -one[1].effect)
        kept = [*dict.fromkeys((head.layer, head.head) for _, head in carried)][:_HEADS]
        carried = [(number, head) for number, head in carried if (head.layer, head.head) in kept]
        for name in kept:
            own = [(word.sources[number][0], head) for number, head in carried if (head.layer, head.head) == name]
            lines = [f"{firing.name} by {head.via}: {head.effect:.2f}" for firing, head in own]
            order = sum(firing.position for firing, _ in own) / len(own)
            self.diagram.boxes[name] = Box("head", Tier(1e8, "Heads"), order, "head {}.{}".format(*name), lines)
            for firing, head in own:
                self._join(firing.place, name, head.effect / self._largest)
            self._join(name, _ANSWER, own[0][1].effect / self._largest)
        for number in ends:
            firing, effect = word.sources[number]
            if number not in dict(carried) or sum(head.share for head in word.heads[number]) < 0.5:
                self._join(firing.place, _ANSWER, effect / self._largest)

    def _add_paths(self) -> None:
        boxes = self.diagram.boxes
        in_block = Counter(firing.layer for place, firing in self._firings.items() if place in boxes)

        def later_and_larger(edge: Contribution) -> tuple[float, float]:
            return -(edge.target_layer or 0), -(self._firings[edge.source_place].answer_effect or 0)

        for edge in sorted(self._trace.paths, key=later_and_larger):
            source = self._firings[edge.source_place]
            matters = (source.answer_effect or 0) >= _LEAST_ON_A_PATH * self._largest
            if edge.target_place not in boxes:
                continue
            if source.place not in boxes and matters and in_block[source.layer] < _IN_A_BLOCK:
                in_block[source.layer] += 1
                self._add_firing(source)
            if source.place in boxes:
                self._add_edge(edge)

    def _add_edge(self, edge: Contribution) -> None:
        start: Hashable = edge.source_place
        share = edge.contribution / edge.target_activation
        for head in edge.heads[:1]:
            name, row = (edge.source_place, edge.target_place), Tier((edge.target_layer or 0) - 0.5, "Heads")
            lines = [f"by {head.via}: {head.effect / edge.target_activation:.0%} of {edge.target_name}"]
            order = (edge.source_position + edge.target_position) / 2
            self.diagram.boxes[name] = Box("head", row, order, f"head {head.layer}.{head.head}", lines)
            self._join(start, name, share)
            start = name
        self._join(start, edge.target_place, share)

    def add_remainders(self) -> None:
        """The words under the first block's firings, the errors that feed a firing most, and what else is large."""
        boxes, inflows = self.diagram.boxes, sorted(self._trace.inflows, key=lambda one: -one.contribution)
        for inflow in (inflow for inflow in inflows if inflow.target.place in boxes):
            part, share = inflow.source, inflow.contribution / inflow.target.activation
            others = [edge.contribution for edge in self._trace.paths if edge.target_place == inflow.target.place]
            is_main = inflow.contribution > max(others, default=0) and not self._has_error(part.layer, besides=part)
            if (part.kind == "embedding" or is_main) and self._remainders[part] >= _LEAST_ON_A_PATH * self._largest:
                self._add_remainder(part)
                self._join(part, inflow.target.place, share)

        last = max((part.layer or 0 for part, _ in self._word.errors), default=0)
        errors = [one for one in self._word.errors if (one[0].layer or 0) == last]
        unread = [one for one in self._word.embeddings if one[0].position in self._trace.masked]
        for part, effect in errors[:1] + unread[:1]:
            if part not in boxes and effect >= _LEAST_SOURCE * self._largest:
                self._add_remainder(part)
                self._join(part, _ANSWER, effect / self._largest)

    def _has_error(self, layer: int | None, besides: Remainder) -> bool:
        others = (part for part in self.diagram.boxes if isinstance(part, Remainder) and part != besides)
        return any(part.kind == "error" and part.layer == layer for part in others)

    def _add_firing(self, firing: Firing) -> None:
        lines = [f"{firing.name} on {self._token(firing.position)}", f"effect {firing.answer_effect:z.2f}"]
        box = Box("feature", _block(firing.layer), firing.position, firing.label or f"Feature {firing.name}", lines)
        self.diagram.boxes[firing.place] = box

    def _add_remainder(self, part: Remainder) -> None:
        effect, token = f"effect {self._remainders[part]:z.2f}", self._token(part.position)
        if part.kind == "error":
            box = Box("error", _block(part.layer), part.position, "dictionary's error", [f"on {token}", effect])
        else:
            box = Box("word", Tier(-1, "Words"), part.position, token, [f"position {part.position}", effect])
        self.diagram.boxes[part] = box

    def _token(self, position: int) -> str:
        return quoted(self._trace.token(position))

    def _join(self, source: Hashable, target: Hashable, size: float) -> None:
        self.diagram.arrows.append(Arrow(source, target, size))


def _block(layer: int | None) -> Tier:
    return Tier(layer or 0, "Features" if layer is None else f"Block {layer}")
