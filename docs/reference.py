"""Writes the end of commands.md, which is a copy of the code: each command's flags, and the columns of an edge."""

from dataclasses import MISSING
from pathlib import Path
from textwrap import fill

from tempsae.reporting.columns import header
from tempsae.settings.base import Option, options
from tempsae.settings.registry import COMMANDS

PAGE = Path(__file__).with_name("commands.md")
MARK = "<!-- reference.py writes the rest. -->\n"


def spelling(option: Option) -> str:
    if option.kind is bool:
        return f"--no-{option.flag[2:]}" if option.default else option.flag
    return option.flag if option.default in (MISSING, None, ()) else f"{option.flag}={option.default}"


def listing(words: list[str]) -> str:
    return fill(" ".join(f"`{word}`" for word in words), 120, break_on_hyphens=False)


def current() -> str:
    parts = ["## Flags", "`--help` explains each flag, and gives examples. Defaults follow the `=`."]
    for name, command in COMMANDS.items():
        flags = [spelling(option) for option in options(command.settings)]
        parts.append(f"**{name}**: {command.function.__doc__}\n{listing(flags)}")
    parts += [
        "## Columns",
        "The CSV, GraphML and data frames have these. [Testing an edge](evidence.md) and [Circuits](circuits.md) "
        "explain them, and groups add more.",
        listing(header([])),
    ]
    return PAGE.read_text().split(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current())
