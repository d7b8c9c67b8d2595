"""From records to documents: the text field holds a string, chat messages or token ids, and another the group."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.text.documents import CALLS, REASONING, Document, Messages
from tempsae.text.records import Records, choose, matches, missing

MOST_GROUPS = 1000
NO_GROUP = "(none)"

_GROUP_CHARACTERS = 200
_MASK = "attention_mask"
_BESIDE = (_MASK, "system", "tools")  # fields that belong with token ids or a conversation
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_LIST_AS_TEXT = re.compile(r"""\[\s*((\d+[,\s]+){3}[\d,\s.]*|\{\s*["'](role|content|from)["']\s*:.*)\]\s*""", re.DOTALL)
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.00?$")  # pandas saves 3 as 3.0 once its column has a gap


class Fields:
    """The fields to read. One serves all of a command's sources, and remembers what it has met in them."""

    def __init__(self, text: str | None, group: str | None) -> None:
        self.text, self.group = text or "text", group
        self.has_records = self.has_messages = False
        self._groups: set[str] = set()

    def are_among(self, names: Collection[str]) -> bool:
        return bool(matches(self.text, names))

    def missing(self, names: Collection[str], where: str) -> InputError:
        return missing(self.text, names, where)

    def columns(self, names: Collection[str], where: str) -> list[str]:
        """The columns of a table that `documents` needs."""
        wanted = [choose(self.text, names, where)]
        if self.group:
            wanted.append(_next_name(self.group, names, where)[0])
        return list(dict.fromkeys(wanted + [name for name in _BESIDE if name in names]))

    def documents(self, records: Records) -> Iterator[Document]:
        """One for each record whose text is not null or blank."""
        self._warned: set[str] = set()
        self.has_records = True
        holds_json = None  # whether the field's strings are lists, as its first value shows
        for where, record in records:
            value = record[choose(self.text, record, where)]
            if _is_null(value) or value == [] or (isinstance(value, str) and not value.strip()):
                continue
            if holds_json is None:
                holds_json = isinstance(value, str) and bool(_LIST_AS_TEXT.fullmatch(value))
            if content := self._content(_parsed(value, where) if holds_json else value, record, where):
                group = self._group(self.group, record, where) if self.group else None
                yield Document(content, where, group, _tools(record, where) if _is_chat(content) else None)

    def _content(self, value: Any, record: dict[str, Any], where: str) -> str | Messages | list[int]:
        if isinstance(value, str):
            return self._whole_characters(value, where)
        if isinstance(value, list) and all(type(item) is int for item in value):
            return _without_padding(value, record.get(_MASK), where)
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            self.has_messages = True
            messages = [self._message(item, where) for item in value]
            system = record.get("system")  # where ShareGPT keeps its system prompt
            if isinstance(system, str) and system.strip() and all(one["content"] != system for one in messages):
                messages.insert(0, self._message({"role": "system", "content": system}, where))
            return messages
        raise InputError(
            f"{where}: the field {self.text!r} holds {value!r:.60}, which is not a string, a list of chat messages or "
            "a list of token ids. Name another field with --text-field, or correct the record."
        )

    def _message(self, item: dict[str, Any], where: str) -> dict[str, Any]:
        """A role and a string, since a template prints anything else as Python would, or leaves it out."""
        message = {key: value for key, value in item.items() if value is not None}  # Arrow fills gaps with null
        if isinstance(speaker := message.get("from"), str) and "value" in message:
            del message["from"]
            message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.pop("value")}
        may_be_silent = "content" in item or message.keys() == {"role"} or message.keys() & {*CALLS, *REASONING}
        content = message.get("content", "" if may_be_silent else None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not (isinstance(message.get("role"), str) and isinstance(content, str)):
            raise InputError(
                f"{where}: {item!r:.80} is not a chat message of text. "
                'Write each as {"role": "user", "content": "..."}, or name another field with --text-field.'
            )
        return message | {"content": self._whole_characters(content, where)}

    def _whole_characters(self, text: str, where: str) -> str:
        text, halves = (text, 0) if text.isascii() else _SURROGATE.subn("\ufffd", text)
        if halves:
            self._warn(where, "half a character (a lone surrogate) is read as U+FFFD, here and below.")
        return text

    def _group(self, path: str, value: Any, where: str) -> str:
        while path and not _is_null(value):
            name, path = _next_name(path, value if isinstance(value, dict) else (), where, self.group)
            value = value[name]
        if isinstance(value, bool):
            value = str(value).lower()
        group = "" if _is_null(value) else self._whole_characters(str(value), where)
        group = " ".join(unicodedata.normalize("NFC", group).split())  # names that look the same are the same
        group = _WHOLE_NUMBER.sub(r"\1", group)
        if isinstance(value, dict | list) or len(group) > _GROUP_CHARACTERS:
            inner = f", such as {self.group}.{next(iter(value))}" if isinstance(value, dict) and value else ""
            raise InputError(
                f"{where}: the field {self.group!r} holds {value!r:.60}, which does not name a group. "
                f"Give --group-field a field with one short value{inner}."
            )
        if not group:
            self._warn(where, f"{self.group!r} is empty. Such documents form the group {NO_GROUP}.")
        group = group or NO_GROUP
        self._groups.add(group)
        if len(self._groups) > MOST_GROUPS:
            raise InputError(
                f"{where}: the field {self.group!r} has over {MOST_GROUPS:,} different values, too many for groups. "
                "Give --group-field a field that many documents share, such as a domain or a language."
            )
        return group

    def _warn(self, where: str, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            progress.warn(f"{where}: {message}")


def _next_name(path: str, names: Collection[str], where: str, whole: str | None = None) -> tuple[str, str]:
    """The first name on a dotted path, and the rest. A name may itself hold dots, as in a flattened table."""
    first, _, rest = (path, "", "") if matches(path, names) else path.partition(".")
    return choose(first, names, where, "group", whole or path), rest


def _is_chat(content: Any) -> bool:
    return isinstance(content, list) and isinstance(content[0], dict)


def _parsed(value: Any, where: str) -> Any:
    """A list that was saved as a string, as it must be in a CSV file."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: {value!r:.60} looks like a list that was saved as a string, but it is not valid JSON. "
            "Keep messages, tools and token ids as lists, in JSON Lines or Parquet."
        ) from error


def _tools(record: dict[str, Any], where: str) -> Messages | None:
    tools = record.get("tools")
    return None if _is_null(tools) or not tools else _parsed(tools, where) or None


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for null


def _without_padding(ids: list[int], mask: Any, where: str) -> list[int]:
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise InputError(f"{where}: {_MASK} does not have one entry for each of the {len(ids)} ids. Correct it.")
    return [token for token, kept in zip(ids, mask, strict=True) if kept]
