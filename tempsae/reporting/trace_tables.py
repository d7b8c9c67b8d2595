"""A trace's predictions and edits as short tables, for a terminal or a page."""

from tempsae.prompt.records import AtToken, FeatureChange, Predicted, Trace
from tempsae.reporting.short import Short
from tempsae.reporting.spelling import quoted

_ROWS = 8  # of changed features
_HEADS = 8  # whose attention moves
_REMAINDERS = 3  # errors, and embeddings


def of_predictions(trace: Trace) -> list[Short]:
    words = [[quoted(word.token), f"{word.probability:.1%}", *_first_source(trace, word)] for word in trace.predictions]
    whose = "The edited model's next" if trace.unedited else "Next"
    found = [Short(f"{whose} tokens", ["token", "probability", "rests most on", "effect"], words)]
    return [table for table in found + [_sources(trace, word) for word in trace.predictions[:1]] if table.rows]


def of_edits(trace: Trace) -> list[Short]:
    def changes(caption: str, own: list[FeatureChange]) -> Short:
        rows = [[_token(trace, one.position), _feature(one), f"{one.before:.3g}", f"{one.after:.3g}"] for one in own]
        return Short(caption, ["token", "feature", "before", "after"], rows)

    tokens = [[quoted(one.token), f"{one.before:.3f}", f"{one.after:.3f}"] for one in trace.next_tokens]
    heads = [
        [one.name, f"{one.moved:.2f}"]
        + [f"{_token(trace, at)}: {one.before[at]:.2f} to {one.after[at]:.2f}" for at in one.positions]
        for one in trace.changed_heads[:_HEADS]
    ]
    found = [
        changes("Edits", trace.edits),
        changes("Later features that change most", trace.changed_features[:_ROWS]),
        Short("Heads whose attention from the last token moves most", ["head", "moved", "loses", "gains"], heads),
        Short("Probabilities of the next token", ["token", "before", "after"], tokens),
    ]
    return [table for table in found if table.rows]


def _sources(trace: Trace, word: Predicted) -> Short:
    rows = [
        [_token(trace, firing.position), _feature(firing), f"{effect:z.2f}", ", ".join(map(str, heads))]
        for (firing, effect), heads in zip(word.sources, word.heads, strict=True)
    ]
    for part, effect in word.errors[:_REMAINDERS]:
        name = "the dictionary's error" if part.layer is None else f"the error at block {part.layer}"
        rows.append([_token(trace, part.position), name, f"{effect:z.2f}", ""])
    for part, effect in word.embeddings[:_REMAINDERS]:
        rows.append([_token(trace, part.position), "its embedding", f"{effect:z.2f}", ""])
    caption = f"What {quoted(word.token)} loses in log odds, when each is really removed"
    return Short(caption, ["token", "removed", "effect", "heads that bring it to the last token"], rows)


def _first_source(trace: Trace, word: Predicted) -> list[str]:
    if not word.sources:
        return ["", ""]
    firing, effect = word.sources[0]
    return [f"{_feature(firing)} at {_token(trace, firing.position)}", f"{effect:.2f}"]


def _token(trace: Trace, position: int) -> str:
    return f"{position} {quoted(trace.token(position))}"


def _feature(one: AtToken) -> str:
    return f"{one.name} {one.label or ''}".strip()
