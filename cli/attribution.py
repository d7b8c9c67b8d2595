"""What `attribute` prints."""

from collections.abc import Iterator
from dataclasses import replace

from rich.console import RenderableType
from rich.text import Text

from tempsae.reporting import attribution_tables
from tempsae.results import AttributeResult

from .lookup import captioned
from .terminal import text

_SHOWN = 10  # heads, edges, and features of each block
_SKIPPED = 5


def attributed(result: AttributeResult) -> Iterator[RenderableType]:
    by_block = ([one for one in result.features if one.layer == block.layer] for block in result.blocks)
    features = [one for own in by_block for one in own[:_SHOWN]]
    shown = replace(result, features=features, heads=result.heads[:_SHOWN], edges=result.edges[:_SHOWN])
    for short in attribution_tables.short(shown).values():
        if short.rows:
            yield from captioned(short)
    yield Text()
    if result.behaviour:
        yield text(attribution_tables.method(result))
    yield from (text(f"Skipped {one.where}: {one.reason}.", "dim") for one in result.skipped[:_SKIPPED])
    yield text(f"{result.summary()}.", "bold")
