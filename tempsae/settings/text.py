"""The options of every command that reads text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from tempsae.settings.base import About, Settings
from tempsae.settings.common import Locations

if TYPE_CHECKING:
    from tempsae.text.sources import Text


@dataclass(kw_only=True)
class TextOptions(Settings):
    data: Annotated[
        Locations,
        About(
            "Text, JSON Lines, CSV or Parquet (plain, .gz or .zst), a folder, a glob, a save_to_disk folder, "
            "- for standard input, hf:NAME[:CONFIG[:SPLIT]] or pile. May be repeated."
        ),
    ] = ()
    text_field: Annotated[
        str | None, About("The field or column that holds the text, chat messages or token ids. By default text.")
    ] = None
    encoding: Annotated[str | None, About("The files' encoding, such as cp1252. By default UTF-8.")] = None

    def open_text(self, group_field: str | None = None) -> "Text":
        from tempsae.text.sources import open_text

        return open_text(self.data, self.text_field, self.encoding, group_field)  # type: ignore[arg-type]


@dataclass(kw_only=True)
class GroupedTextOptions(TextOptions):
    """For text that is stored."""

    group_field: Annotated[
        str | None, About("Keep this field, such as domain or meta.pile_set_name, as each document's group.")
    ] = None
