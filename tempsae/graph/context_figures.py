"""How much of the model's use of context a circuit explains. The fields are keys of `--json`."""

from dataclasses import dataclass, field


@dataclass
class CurvePoint:
    targets: int
    share: float
    random: float | None  # of as many features drawn at random


@dataclass(kw_only=True)
class ContextFigures:
    """On held-out text. `_low` and `_high` bound a 95% interval over its documents."""

    gain: float | None = None  # from context, in nats a token
    gain_low: float | None = None
    gain_high: float | None = None
    explained: float | None = None  # the share of the gain that the weighed targets give back
    explained_low: float | None = None
    explained_high: float | None = None
    dictionary: float | None = None  # the share that all the features do
    curve: list[CurvePoint] = field(default_factory=list)
    cut_loss: float | None = None
    sample_size: int = 0  # the tokens that were asked for
    documents: int = 0
    tokens: int = 0
    reason: str | None = None  # why there is no share

    def summary(self) -> str:
        if self.explained is None:
            return str(self.reason)
        return (
            f"context gains {self.gain:.2f} nats a token here, and the targets give back {self.explained:.0%} of that "
            f"({self.explained_low:.0%} to {self.explained_high:.0%}), and all features {self.dictionary:.0%}"
        )
