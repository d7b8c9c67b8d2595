"""An edge's example on one line, with its source and target marked."""

from rich.cells import cell_len
from rich.text import Text

from tempsae.results import Example

from .escaping import literal

SOURCE, TARGET = "cyan", "magenta"


def passage(example: Example, width: int, coloured: bool) -> Text:
    """As much of the text around the two spans as fits. Without colour, they are put in «guillemets»."""
    (start, source_end), (target_start, end) = example.source_span, example.target_span
    whole = example.text

    def marked(piece: str, colour: str) -> Text:
        return Text(literal(piece), f"bold underline {colour}") if coloured else Text(f"«{literal(piece)}»")

    if target_start < source_end:  # one token, or two that share a character
        start, end = min(start, target_start), max(end, source_end)
        middle = marked(whole[start:end], TARGET)
    else:
        source, target = marked(whole[start:source_end], SOURCE), marked(whole[target_start:end], TARGET)
        between = literal(whole[source_end:target_start])
        room = width - source.cell_len - target.cell_len - 2
        if cell_len(between) > room:
            between = _head(between, room // 2) + _tail(between, room // 2).removeprefix("…")
        middle = Text.assemble(source, (between, "dim"), target)
    room = width - middle.cell_len
    before, after = literal(whole[:start]), literal(whole[end:])
    before = _tail(before, max(room * 2 // 3, room - cell_len(after)))
    return Text.assemble((before, "dim"), middle, (_head(after, room - cell_len(before)), "dim"))


def _head(text: str, cells: int) -> str:
    if cell_len(text) <= cells:
        return text
    text = text[: max(cells, 0)]
    while text and cell_len(text) >= cells:
        text = text[:-1]
    return text + "…" if cells > 0 else ""


def _tail(text: str, cells: int) -> str:
    return _head(text[::-1], cells)[::-1]
