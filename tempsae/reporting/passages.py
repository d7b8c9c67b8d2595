"""Which stored passages to show. An earlier version stored some twice, and some that speak against their edge."""

from collections.abc import Iterable
from typing import TypeVar

from tempsae.edges import Context, Edge, Example

P = TypeVar("P", Context, Example)


def distinct(passages: Iterable[P]) -> list[P]:
    first: dict[str, P] = {}
    for passage in passages:
        first.setdefault(" ".join(passage.text.split()), passage)
    return list(first.values())


def examples(edge: Edge) -> list[Example]:
    """A negative edge is shown only where its target is absent."""
    return distinct(example for example in edge.examples if edge.sign > 0 or example.target_activation <= 0)
