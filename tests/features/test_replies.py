"""Replies as real servers wrap them."""

import json

import pytest

from tempsae.features.replies import DescriptionReply, DetectionReply, read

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
        (json.dumps({"description": SENTENCE}), DescriptionReply(description=SENTENCE)),
        (SENTENCE, DescriptionReply(description=SENTENCE)),
        ("It fires on </think> tags.", DescriptionReply(description="It fires on </think> tags.")),
        ('{\n  "fits": false\n}', DetectionReply(fits=False)),
        ("Yes", DetectionReply(fits=True)),
        ("**No.** It is a hill.", DetectionReply(fits=False)),
    ],
)
def test_every_wrapping_gives_the_bare_reply(bare, meant):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "No."}]}, {"type": "text", "text": bare}]
    for content in [parts, *(wrapping.format(bare) for wrapping in WRAPPINGS)]:
        assert read(body(content), type(meant)) == meant, content


def test_a_title_is_not_the_description():
    for title in ("# Feature 12", "**The neuron**"):
        assert read(body(f"{title}\n\n{SENTENCE}"), DescriptionReply).description == SENTENCE
        assert read(body(title), DescriptionReply).why == "unreadable"


@pytest.mark.parametrize(
    ("reply", "form", "why"),
    [
        (body("Let me look.\n\nFirst, the", "length"), DescriptionReply, "cut"),
        (body("No, wait", "length"), DetectionReply, "cut"),
        (body("<think>Yes."), DetectionReply, "cut"),
        (body(None, "length", reasoning_content="Yes."), DetectionReply, "cut"),
        (body(None, refusal="I cannot help."), DescriptionReply, "refused"),
        (body("It fires", "content_filter"), DescriptionReply, "refused"),
        (body(""), DescriptionReply, "unreadable"),
        (body(f"Sure!\n\n{SENTENCE}"), DescriptionReply, "unreadable"),
        (body('{"description": "It fi'), DescriptionReply, "unreadable"),
        (body('{"description": " "}'), DescriptionReply, "unreadable"),
        (body('{"fits": null}'), DetectionReply, "unreadable"),
        (body("It fits."), DetectionReply, "unreadable"),
        (body("No doubt it fits."), DetectionReply, "unreadable"),
        (body("No. Well, yes."), DetectionReply, "unreadable"),
        (b'{"error": {"message": "Overloaded"}}', DetectionReply, "unreadable"),
    ],
)
def test_a_cut_or_ambiguous_reply_is_no_answer(reply, form, why):
    assert read(reply, form).why == why
