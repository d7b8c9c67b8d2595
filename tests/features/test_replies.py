"""Replies as real servers wrap them."""

import json

import pytest

from tempsae.features.replies import Description, Detection, read

SENTENCE = "It fires on rivers."
WRAPPINGS = [
    "{}",
    "```json\n{}\n```",
    "**Answer:**\n\n{}",
    "**Answer:** {}",
    "Here is my answer:\n{}\n",
    "<think>No. Yes?\nHm.</think>{}",
    "No, let me look.\n</think>\n\n{}",
    "[THINK]No.[/THINK]{}",
    "<|channel|>analysis<|message|>No.<|end|><|start|>assistant<|channel|>final<|message|>{}",
]


def body(content, finish="stop", **more):
    return json.dumps({"choices": [{"message": {"content": content, **more}, "finish_reason": finish}]}).encode()


@pytest.mark.parametrize(
    ("bare", "meant"),
    [
        (json.dumps({"description": SENTENCE}), Description(description=SENTENCE)),
        (SENTENCE, Description(description=SENTENCE)),
        ("It fires on </think> tags.", Description(description="It fires on </think> tags.")),
        ('{\n  "fits": false\n}', Detection(fits=False)),
        ("Yes", Detection(fits=True)),
        ("**No.** It is a hill.", Detection(fits=False)),
    ],
)
def test_every_wrapping_gives_the_bare_reply(bare, meant):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "No."}]}, {"type": "text", "text": bare}]
    for content in [parts, *(wrapping.format(bare) for wrapping in WRAPPINGS)]:
        assert read(body(content), type(meant)) == meant, content


def test_a_title_is_not_the_description():
    for title in ("# Feature 12", "**The neuron**"):
        assert read(body(f"{title}\n\n{SENTENCE}"), Description).description == SENTENCE
        assert read(body(title), Description).why == "unreadable"


@pytest.mark.parametrize(
    ("reply", "form", "why"),
    [
        (body("Let me look.\n\nFirst, the", "length"), Description, "cut"),
        (body("No, wait", "length"), Detection, "cut"),
        (body("<think>Yes."), Detection, "cut"),
        (body(None, "length", reasoning_content="Yes."), Detection, "cut"),
        (body(None, refusal="I cannot help."), Description, "refused"),
        (body("It fires", "content_filter"), Description, "refused"),
        (body(""), Description, "unreadable"),
        (body(f"Sure!\n\n{SENTENCE}"), Description, "unreadable"),
        (body('{"description": "It fi'), Description, "unreadable"),
        (body('{"description": " "}'), Description, "unreadable"),
        (body('{"fits": null}'), Detection, "unreadable"),
        (body("It fits."), Detection, "unreadable"),
        (body("No doubt it fits."), Detection, "unreadable"),
        (body("No. Well, yes."), Detection, "unreadable"),
        (b'{"error": {"message": "Overloaded"}}', Detection, "unreadable"),
    ],
)
def test_a_cut_or_ambiguous_reply_is_no_answer(reply, form, why):
    assert read(reply, form).why == why
