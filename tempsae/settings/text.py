"""The options of every command that reads text."""

from dataclasses import dataclass
from typing import Annotated

from tempsae.settings.base import About, Settings
from tempsae.settings.common import Locations


@dataclass(kw_only=True)
class TextOptions(Settings):
    data: Annotated[
        Locations,
        About(
            "Text, JSON Lines, CSV or Parquet (plain, .gz or .zst), a folder, a glob, - for standard input, "
            "hf:NAME[:CONFIG[:SPLIT]] or pile. May be repeated."
        ),
    ] = ()
    text_field: Annotated[str | None, About("The field or column that holds the text. By default text.")] = None
