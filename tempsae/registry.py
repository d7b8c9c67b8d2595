"""Each command is declared once, with `@command`.

The Python function, the flags, a recipe's keys, the saved results and what `info` says of them all follow from that.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from tempsae.runs.folder import Run

P = ParamSpec("P")
S = TypeVar("S")
R = TypeVar("R")


@dataclass(frozen=True)
class Saves:
    """How an analysis keeps its result in a run."""

    stems: tuple[str, ...] = ()  # of its JSON files
    evidence: tuple[type, ...] = ()  # the records that it adds to each edge
    what: str = ""  # those records, as a phrase
    suits: Callable[["Run"], bool] = lambda run: True
    stem_for: Callable[[Any], str] | None = None  # chooses among several files, by the settings


@dataclass(frozen=True)
class Command:
    settings: Any  # the class of its options
    result: type
    body: Callable[[Any], Any]  # from settings to a result
    function: Callable[..., Any]  # the same from keyword arguments, as users call it
    examples: Sequence[str]  # for its help, without `tempsae NAME`
    saves: Saves
    in_recipes: bool


COMMANDS: dict[str, Command] = {}  # in the order of `tempsae/__init__.py`, which is also a recipe's


def analyses() -> dict[str, Command]:
    """The commands that save a result in a run."""
    return {name: command for name, command in COMMANDS.items() if command.saves.stems}


def command(
    name: str,
    settings: Callable[P, S],
    *examples: str,
    saves: Saves | None = None,
    in_recipes: bool = True,
    uses_torch: bool = True,
) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Declare a command. Its body imports what is heavy, so that importing tempsae stays instant."""

    def declare(body: Callable[[S], R]) -> Callable[P, R]:
        def function(*args: P.args, **kwargs: P.kwargs) -> R:
            checked = settings(*args, **kwargs)
            if not uses_torch:
                return body(checked)
            from tempsae.kernels.defaults import torch_defaults

            with torch_defaults():
                return body(checked)

        signature = inspect.signature(settings).replace(return_annotation=body.__annotations__["return"])
        function.__signature__ = signature  # type: ignore[attr-defined]
        function.__annotations__ = {key: parameter.annotation for key, parameter in signature.parameters.items()}
        function.__annotations__["return"] = result = signature.return_annotation
        function.__name__ = function.__qualname__ = body.__name__
        function.__doc__, function.__module__ = body.__doc__, body.__module__
        COMMANDS[name] = Command(settings, result, body, function, examples, saves or Saves(), in_recipes)
        return function

    return declare
