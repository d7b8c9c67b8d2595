"""Records as dataclasses, rebuilt from JSON by their annotations. It trusts what it reads."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

structs = SimpleNamespace(asdict=vars)
to_builtins = asdict


class ValidationError(ValueError):
    pass


class Struct:
    def __init_subclass__(cls, kw_only: bool = False, frozen: bool = False) -> None:
        for name in cls.__annotations__:
            if isinstance(default := vars(cls).get(name), list | dict):
                setattr(cls, name, field(default_factory=default.copy))
        dataclass(cls, kw_only=kw_only, frozen=frozen)


def convert(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin in (Union, UnionType):
        return convert(value, next(part for part in parts if part is not NoneType))
    if origin is list:
        return [convert(one, parts[0]) for one in value]
    if origin is tuple:
        return tuple(map(convert, value, parts[:1] * len(value) if ... in parts else parts))
    if origin is dict:
        return {convert(key, parts[0]): convert(one, parts[1]) for key, one in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: convert(value[name], hint) for name, hint in _hints(kind).items() if name in value})
    return kind(value) if kind in (Path, int, float) else value


@cache
def _hints(record: Any) -> dict[str, Any]:
    hints = get_type_hints(record)
    return {one.name: hints[one.name] for one in fields(record)}
