"""A trace on a circuit as a graph by token and block: drawn for a page or a paper, or as Neuronpedia's JSON."""

import io
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tempsae.artifacts import files
from tempsae.base.errors import InputError
from tempsae.prompt.records import Contribution, Firing, Predicted
from tempsae.version import __version__

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SIGNATURES = (b"/Creator (tempsae ", b'"name": "tempsae"')
_NODE, _CHARACTER, _ROW, _STAIR, _BETWEEN = 1.0, 0.075, 0.28, 0.1, 0.55  # inches
_BEHIND_TEXT = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_KEY = (
    "An arrow is what one firing adds to a later one, by this text's gradients: blue adds, and dashed red takes away. "
    "Its tag is the attention head that carries the most."
)


class _Node(NamedTuple):
    layer: int  # for a predicted word, one above the last block
    position: int
    id: int


class _Arrow(NamedTuple):
    weight: float
    part: float  # of the target's activation, or of the most that is added to a word
    head: str


def require_replaceable(out: Path) -> None:
    if out.is_dir() or (
        out.is_file() and out.stat().st_size and not any(one in out.read_bytes() for one in _SIGNATURES)
    ):
        raise InputError(f"{out} was not written by tempsae, so it is not replaced. Choose another --out.")


class TraceGraph:
    def __init__(
        self, tokens: list[str], firings: list[Firing], edges: list[Contribution], predictions: list[Predicted]
    ) -> None:
        self._tokens, self._arrows = tokens, dict[tuple[_Node, _Node], _Arrow]()
        self._top = 1 + max((firing.layer or 0 for firing in firings), default=0)
        self._words = {_Node(self._top, len(tokens) - 1, word.id): word for word in predictions}
        most = max((amount for word in predictions for _, amount in word.sources), default=1)
        for node, word in self._words.items():
            for firing, amount in word.sources:
                self._arrows[_node(firing), node] = _Arrow(amount, amount / most, "")
        for edge in edges:
            source = _Node(edge.source_layer or 0, edge.source_position, edge.source)
            target = _Node(edge.target_layer or 0, edge.target_position, edge.target)
            head = "".join(f"{one.layer}.{one.head}" for one in edge.heads[:1])
            self._arrows[source, target] = _Arrow(edge.contribution, edge.contribution / edge.target_activation, head)
        ends = {node for pair in self._arrows for node in pair}
        self._firings = {_node(firing): firing for firing in firings if _node(firing) in ends}

    def write(self, out: Path, model: str) -> None:
        from tempsae.reporting import figures

        if out.suffix.lower() == ".json":
            files.write_json(out, self._for_neuronpedia(out.stem, Path(model).name))
        else:
            with figures.styled():
                files.write_bytes(out, figures.pdf(self._figure()))

    def section(self) -> str:
        """Of a page."""
        from tempsae.reporting import figures

        with figures.styled():
            self._figure().savefig(text := io.StringIO(), format="svg", bbox_inches="tight", metadata=_NO_METADATA)
        drawing = "<svg" + text.getvalue().split("<svg", 1)[1]
        return f'<p>{_KEY}</p><div class="wide graph">{drawing}</div><h2>By token</h2>'

    def _figure(self) -> "Figure":
        from matplotlib.figure import Figure

        from tempsae.reporting.figures import BLUE, RED, drawable

        figure = Figure()
        axes = figure.add_axes((0, 0, 1, 1))
        places = self._lay_out(axes, [drawable(token, 16) for token in self._tokens])
        for node, (x, y) in places.items():
            if word := self._words.get(node):
                text = f"“{drawable(word.token, 16)}”\n{word.probability:.1%}"
            else:
                text = f"{drawable(self._firings[node].label or '', 19)}\n{node.layer}/{node.id}".strip()
            axes.plot(x, y, "s" if word else "o", color="black", ms=3.5, zorder=4)
            axes.text(x + 0.08, y, text, va="center", size=7 if word else 6, bbox=_BEHIND_TEXT | {"alpha": 0.75})
        for number, ((source, target), arrow) in enumerate(self._arrows.items()):
            (x0, y0), (x1, y1) = places[source], places[target]
            colour, dashes = (BLUE, "-") if arrow.weight > 0 else (RED, "--")
            line = {"color": colour, "ls": dashes, "lw": 0.4 + 1.2 * min(abs(arrow.part), 1), "alpha": 0.7}
            axes.annotate("", (x1, y1), (x0, y0), arrowprops=line | {"arrowstyle": "-|>", "shrinkA": 0}, zorder=2)
            if arrow.head:
                along = (0.5, 0.4, 0.6)[number % 3]  # so that neighbouring tags seldom meet
                x, y = x0 + along * (x1 - x0), y0 + along * (y1 - y0)
                axes.text(x, y, f"head {arrow.head}", ha="center", size=5.5, color=colour, bbox=_BEHIND_TEXT, zorder=5)
        figure.set_size_inches(axes.get_xlim()[1], axes.get_ylim()[1])
        return figure

    def _lay_out(self, axes: "Axes", names: list[str]) -> dict[_Node, tuple[float, float]]:
        """Draw the tokens and blocks, and place each node, in inches. Those that share both form a staircase."""
        cells = defaultdict(list)
        for node in self._firings:
            cells[node.layer, node.position].append(node)
        widths = [0.1 + _CHARACTER * len(name) for name in names]
        for (_, position), own in cells.items():
            widths[position] = max(widths[position], _NODE + _STAIR * len(own))
        left = list(accumulate(widths, initial=0.15))
        for x, name in zip(left, names, strict=False):
            axes.text(x - 0.08, 0.1, name, va="center", size=8, weight="bold")

        places, bottom, width = {}, 0.3, max(left[-1], _NODE * len(self._words) + 0.15)
        for layer in sorted({layer for layer, _ in cells}):
            height = _ROW * max(len(own) for (at, _), own in cells.items() if at == layer)
            axes.axhspan(bottom, bottom + height, color="#f2f3f5", linewidth=0)
            axes.text(-0.05, bottom + height / 2, f"Block {layer}", ha="right", va="center")
            for position in range(len(names)):
                for row, node in enumerate(cells.get((layer, position), ())):
                    places[node] = left[position] + _STAIR * row, bottom + _ROW * (row + 0.5)
            bottom += height + _BETWEEN
        for number, node in enumerate(reversed(self._words), 1):
            places[node] = width - _NODE * number, bottom + _ROW / 2
        axes.text(-0.05, bottom + _ROW / 2, "Next token", ha="right", va="center")
        axes.set(xlim=(0, width), ylim=(0, bottom + _ROW))
        axes.set_axis_off()
        return places

    def _for_neuronpedia(self, slug: str, model: str) -> dict[str, Any]:
        """Its viewers know a feature by the Cantor pairing of block and id, and read a word's chance from `clerp`."""

        def name(node: _Node) -> str:
            return f"{'E' if node.layer < 0 else node.layer}_{node.id}_{node.position}"

        def described(node: _Node, **values: Any) -> dict[str, Any]:
            place = {"layer": str(node.layer), "ctx_idx": node.position}
            return {"node_id": name(node), "jsNodeId": name(node), **place, **values}

        nodes = [  # which only label the columns
            described(_Node(-1, position, 0), layer="E", feature=position, feature_type="embedding", clerp="")
            for position in range(len(self._tokens))
        ]
        for node, firing in self._firings.items():
            paired = (node.layer + node.id) * (node.layer + node.id + 1) // 2 + node.id
            about = {"clerp": firing.label or firing.name, "activation": firing.activation}
            nodes.append(described(node, feature=paired, feature_type="cross layer transcoder", **about))
        for number, (node, word) in enumerate(self._words.items()):
            about = {"clerp": f'Output "{word.token}" (p={word.probability:.3f})', "token_prob": word.probability}
            nodes.append(described(node, feature=node.id, feature_type="logit", is_target_logit=not number, **about))
        links = [
            {"source": name(source), "target": name(target), "weight": arrow.weight, "head": arrow.head or None}
            for (source, target), arrow in self._arrows.items()
        ]
        pinned = [name(node) for node in (*self._firings, *self._words)]
        prompt = {"prompt_tokens": self._tokens, "prompt": "".join(self._tokens)}
        info = {"generator": {"name": "tempsae", "version": __version__}}
        return {
            "metadata": {"slug": slug, "scan": model, **prompt, "schema_version": 1, "info": info},
            "qParams": {"pinnedIds": pinned, "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""},
            "nodes": nodes,
            "links": links,
        }


def _node(firing: Firing) -> _Node:
    return _Node(firing.layer or 0, firing.position, firing.id)
