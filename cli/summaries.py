"""Each result in one sentence."""

from tempsae import results

from .terminal import figure


def summary(result: object) -> str:
    match result:
        case results.ExtractResult():
            state = "" if result.finished else "; other shares are still missing"
            return f"{result.tokens:,} tokens of {result.documents:,} documents{_rate(result)}{state}"
        case results.TrainResult():
            steps = f" in {result.steps:,} steps" if result.steps else ""
            return (
                f"{result.tokens:,} tokens{steps}{_rate(result)}; "
                f"explained variance {result.explained_variance:.3f}, {result.dead_share:.1%} dead"
            )
        case results.ProbeResult():
            faint = sum(not feature.above_threshold for feature in result.features)
            return (
                f"{len(result.features):,} features labelled from {result.prompts:,} prompts "
                f"({result.text}); {faint:,} never passed the threshold of {result.threshold:g}"
            )
        case results.EvalResult():
            return f"{result.tokens:,} held-out tokens of {result.documents:,} documents"
        case results.InterveneResult():
            return (
                f"{result.passed} of {result.tested} delayed edges pass, with {result.samples} samples each "
                f"and an error rate of {result.error_rate:g} over all of them"
            )
        case results.AggregateResult():
            delayed = sum(edge.kind == "delayed" for edge in result.edges)
            return f"{delayed:,} delayed and {len(result.edges) - delayed:,} instantaneous edges"
        case results.SynthResult():
            state = "" if result.passed else f", below the {result.min_mcc} required"
            return f"MCC {result.mcc:.4f}{state}"
        case results.Written():
            return str(result.path)
    raise TypeError(f"{type(result).__name__} has no summary.")


def _rate(result: results.ExtractResult | results.TrainResult) -> str:
    return f" at {figure(result.tokens_per_second)} tokens/s" if result.tokens_per_second else ""
