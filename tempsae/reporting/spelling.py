"""A model's text where there is one line for it, and no way to draw some characters."""

from collections.abc import Callable


def visible(text: str, drawable: Callable[[str], bool] = str.isprintable) -> str:
    """Each character that cannot be drawn is spelled out as in a Python string."""
    return "".join(character if drawable(character) else ascii(character)[1:-1] for character in text)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
