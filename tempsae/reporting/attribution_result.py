"""What `attribute` returns. Its fields are the keys of `--json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tempsae.attribution.records import (
    LEAST_GAP,
    ExamplePair,
    Faithfulness,
    Skipped,
    TaskBlock,
    TaskEdge,
    TaskFeature,
    TaskHead,
    TaskRoute,
)
from tempsae.reporting.attribution_rows import flat_row
from tempsae.reporting.results import WithEdges

if TYPE_CHECKING:
    import pandas as pd

Part = Literal["features", "heads", "edges", "faithfulness", "blocks", "skipped"]

_MOSTLY = 0.9  # of the prompts


@dataclass
class AttributeResult(WithEdges):
    path: Path
    settings: dict[str, Any]
    pairs: int  # that could be used
    skipped: list[Skipped]
    behaviour: bool  # whether there is one to explain. If not, nothing is ranked
    gap: float  # in nats, over all the pairs
    gap_low: float
    gap_high: float
    # The share of clean prompts after which the clean answer is likelier than the other. With only one answer, than
    # it is after the corrupt prompt.
    accuracy: float
    corrupt_accuracy: float | None  # the same for the corrupt ones, if the file has them and two answers
    held_out_pairs: int
    features: list[TaskFeature] = field(default_factory=list)  # block by block, in the order in which they were chosen
    heads: list[TaskHead] = field(default_factory=list)
    edges: list[TaskEdge] = field(default_factory=list)
    faithfulness: list[Faithfulness] = field(default_factory=list)
    blocks: list[TaskBlock] = field(default_factory=list)
    routes: list[TaskRoute] = field(default_factory=list)
    example: ExamplePair | None = None  # of those that were held out

    def summary(self) -> str:
        corrupt = "" if self.corrupt_accuracy is None else f" and {self.corrupt_accuracy:.0%} of corrupt ones"
        moved = f". {self.moved()}" if self.blocks else ""
        return (
            f"{self._verdict()}: the gap is {self.gap:.2f} ({self.gap_low:.2f} to {self.gap_high:.2f}) over "
            f"{self.pairs:,} pairs, with {len(self.skipped):,} skipped. The model is right on {self.accuracy:.0%} of "
            f"clean prompts{corrupt}{moved}"
        )

    def moved(self) -> str:
        shares = ", ".join(f"{block.listed:z.0%} at block {block.layer}" for block in self.blocks)
        return f"Of the gap, the listed features together move {shares}"

    def _verdict(self) -> str:
        """Where no behaviour is found, the cause may lie in the pairs."""
        if self.behaviour and self.accuracy < 0.5:
            return "The prompts move the model towards the right answers, though it mostly prefers the wrong ones"
        if self.behaviour and self.corrupt_accuracy is not None and self.corrupt_accuracy < 0.5:
            return "The corrupt prompts move the model towards their answers, though it mostly keeps to the clean ones"
        if self.behaviour:
            return "The model does the task"
        if self.gap >= LEAST_GAP and self.gap_low > 0:
            return "These pairs are too few to be sure of a behaviour"
        if self.gap <= -LEAST_GAP and self.gap_high < 0:
            return "The gap runs backwards, as it would if the two prompts or the two answers were exchanged"
        if self.accuracy >= _MOSTLY and self.corrupt_accuracy is not None and self.corrupt_accuracy <= 1 - _MOSTLY:
            return "The corrupt prompts do not change the model's answer, so these pairs show no behaviour to explain"
        return "These pairs show no behaviour to explain"

    def rows(self, part: Part) -> list[dict[str, Any]]:
        """Each says what made it, so that files can be joined."""
        made_with = {"gap": self.gap, "held_out_pairs": self.held_out_pairs} | self.settings
        made_with["runs"] = "; ".join(self.settings["runs"])
        return [flat_row(record) | made_with for record in getattr(self, part)]

    def to_frame(self, part: Part = "features") -> "pd.DataFrame":
        """With the columns of that part's CSV file, and its text unescaped."""
        from tempsae.reporting import frames

        return frames.of_rows(self.rows(part))

    def _listed(self) -> list[Any]:
        names = ("layer", "id", "label", "position", "share", "share_low", "share_high")
        return [{name: getattr(feature, name) for name in names} for feature in self.features]
