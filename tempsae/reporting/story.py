"""An edge in words: its source, its head, its target, and the words that it predicts."""

from tempsae.graph.edge import Edge

_WORDS = 3


def _passes(edge: Edge) -> bool:
    return edge.verdict == "pass" and edge.mode not in edge.needs_retest


def carrier(edge: Edge) -> str | None:
    """Only of an edge that passes, since a share of no effect means nothing."""
    if not (_passes(edge) and edge.heads):
        return None
    head = edge.heads[0]
    return f"head {head.layer}.{head.head} by {head.via}"


def prediction(edge: Edge) -> str | None:
    if _passes(edge) and edge.through_predicts:
        return f"through the target it raises {_quoted(edge.through_predicts)}"
    if not (_passes(edge) and edge.predicts):
        return None
    return f"the source raises {_quoted(edge.predicts)}"


def _quoted(tokens: list[str]) -> str:
    words = list(dict.fromkeys(token.strip(" ") or token for token in tokens))[:_WORDS]
    return ", ".join(f"\N{LEFT DOUBLE QUOTATION MARK}{word}\N{RIGHT DOUBLE QUOTATION MARK}" for word in words)


def told(edge: Edge) -> str:
    source = f"{edge.source_label or ''} #{edge.source_name}".lstrip()
    target = f"{edge.target_label or ''} #{edge.target_name}".lstrip()
    if edge.is_of_m:
        return f"{source} {'seldom with' if edge.weight < 0 else 'with'} {target}"
    start = " -> ".join(filter(None, [source, carrier(edge)]))
    chain = f"{start} -> {'less ' if edge.weight < 0 else ''}{target}"
    return "; ".join(filter(None, [chain, prediction(edge)]))
