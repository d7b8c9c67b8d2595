"""A model's text where there is one line for it, and no way to draw some characters."""

from collections.abc import Callable, Sequence

from tempsae.graph.edge import Edge
from tempsae.graph.features import BY_A_MODEL


def visible(text: str, drawable: Callable[[str], bool] = str.isprintable) -> str:
    """Each character that cannot be drawn is spelled out as in a Python string."""
    return "".join(character if drawable(character) else ascii(character)[1:-1] for character in text)


def quoted(token: str) -> str:
    """So that its spaces show."""
    return f"«{token}»"


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def label_authors(edges: Sequence[Edge]) -> str:
    """What the mark means, or nothing if no label has it."""
    names = sorted({name for edge in edges for name in (edge.source_label_by, edge.target_label_by) if name})
    return f"{BY_A_MODEL} Written by a model: {', '.join(names)}." if names else ""
