"""What an explainer is asked to reply, and reading it as real servers wrap it.

Many servers ignore the schema and reply in plain text. Such a reply is read only if it can mean just one thing.
"""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError, field_validator

from tempsae.base.errors import redact

_LONGEST = 200  # characters of a description
_OPENS_THOUGHT = r"<(?:think|thinking|thought|reasoning)>|\[THINK\]|<\|channel\|>analysis"
_CLOSES_THOUGHT = r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]|<\|channel\|>final<\|message\|>"
_LABEL = re.compile(r"\A[*_# ]*(?:final )?(?:description|explanation|answer|verdict)[*_]*:[*_]* *", re.IGNORECASE)
_HEADING = re.compile(r"```\w*|[-*_=]{3,}|[*_]*(?:\S+ ){0,3}\S+:[*_]*")
_TITLE = re.compile(r"#+ .*|\*\*[^*]+\*\*")


@dataclass(frozen=True)
class NoReply:
    why: Literal["refused", "cut", "unreadable"]
    words: str  # the server's or the model's own


class Reply(BaseModel):
    ASKED_AS: ClassVar[str]

    @staticmethod
    def fields_in(lines: list[str]) -> dict[str, Any]:
        """Of a reply in plain text. Empty if it is ambiguous."""
        raise NotImplementedError


class DescriptionReply(Reply):
    ASKED_AS = 'Reply with only JSON, as {"description": "your sentence"}.'

    description: str

    @field_validator("description")
    @classmethod
    def _one_line(cls, text: str) -> str:
        if not re.search(r"[^\s.]", text) or text.strip() == "your sentence":
            raise ValueError("it describes nothing")
        return " ".join(redact(text).split())[:_LONGEST]

    @staticmethod
    def fields_in(lines: list[str]) -> dict[str, Any]:
        """Of several lines, any might be the description."""
        lines = [line for line in lines if not _TITLE.fullmatch(line)]
        return {"description": lines[0]} if len(lines) == 1 else {}


class DetectionReply(Reply):
    ASKED_AS = 'Reply with only JSON, as {"fits": true} for yes or {"fits": false} for no.'

    fits: bool

    @staticmethod
    def fields_in(lines: list[str]) -> dict[str, Any]:
        """It must start with yes or no as a clause of its own, and never say the other."""
        text = "\n".join(line for line in lines if not re.fullmatch(r"#+ (answer|verdict)", line.casefold())).casefold()
        first = re.match(r"""[*_"'`# ]*(yes|no|true|false)[*_"'`]*(?:[.,!:;\n]| [-\u2013\u2014] |\Z)""", text)
        said = {word in ("yes", "true") for word in re.findall(r"(?<![a-z])(yes|no|true|false)(?![a-z])", text)}
        return {"fits": said.pop()} if first and len(said) == 1 else {}


class _Part(msgspec.Struct):
    type: str = "text"
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


R = TypeVar("R", bound=Reply)


def is_completion(body: bytes) -> bool:
    return _first_choice(body) is not None


def _first_choice(body: bytes) -> _Choice | None:
    try:
        return msgspec.json.decode(body, type=_Completion).choices[0]
    except (msgspec.DecodeError, UnicodeError, IndexError):
        return None


def read(body: bytes, form: type[R]) -> R | NoReply:
    """From the body of a chat completion."""
    if (choice := _first_choice(body)) is None:
        return NoReply("unreadable", body.decode(errors="replace"))
    content = choice.message.content or ""
    text = content if isinstance(content, str) else "".join(part.text for part in content if part.type == "text")
    if choice.message.refusal or choice.finish_reason == "content_filter":
        return NoReply("refused", choice.message.refusal or "content_filter")
    if choice.finish_reason in ("length", "max_tokens", "model_length", "error", "abort"):
        return NoReply("cut", text)
    if (answer := _after_thought(text.strip())) is None:
        return NoReply("cut", text)

    lines = [_LABEL.sub("", line.strip()) for line in answer.splitlines()]
    lines = [line for line in lines if line and not _HEADING.fullmatch(line)]
    try:
        if lines and lines[0].startswith(("{", "[{")):
            return form.model_validate_json(answer[answer.index("{") :].rstrip("`\n "))
        return form.model_validate(form.fields_in(lines))
    except ValidationError:
        return NoReply("unreadable", answer)


def _after_thought(text: str) -> str | None:
    """None if the thought never ends. A chat template may have opened it, and a description may name such a tag."""
    if re.match(_OPENS_THOUGHT, text):
        end = re.search(_CLOSES_THOUGHT, text)
        return text[end.end() :] if end else None
    end = re.search(rf"^(?:{_CLOSES_THOUGHT})|(?<! )(?:{_CLOSES_THOUGHT})(?=$|[{{A-Z])", text, re.MULTILINE)
    return text[end.end() :] if end else text
