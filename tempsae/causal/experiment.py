"""A causal test of many edges.

1. A `Method` measures each edge: it chooses trials in held-out text, and runs each in the model with the source
   edited, with a control edit, and with another feature edited.
2. The estimates are saved as they come, so a test that is stopped resumes.
3. They are judged together (`verdicts.py`), and the verdicts are saved as evidence.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tempsae.artifacts import files
from tempsae.base import progress
from tempsae.causal import verdicts
from tempsae.causal.method import Method
from tempsae.causal.verdicts import Estimate
from tempsae.graph.edge import CausalTest
from tempsae.graph.keys import Link
from tempsae.runs.graph import Graph

GROUP_TRIALS = 8192  # about as many are measured between two saves. Within a group, trials share their sequences.
_STAGES = {"steer": "Steering", "ablate": "Ablating", "patch": "Patching"}


class Experiment:
    def __init__(self, graph: Graph, method: Method, exact: bool = False) -> None:
        """With `exact`, a GPU keeps to float32."""
        self.graph, self.method, self.mode = graph, method, method.mode
        self._settings: dict[str, Any] = {"samples": method.samples, "seed": method.seed}
        if self.mode == "steer":
            self._settings["strength"] = method.strength
        if exact:
            self._settings["exact"] = True
            method.model.precisions = ()

    def test(self, links: Sequence[Link], error_rate: float, least_effect: float) -> list[CausalTest]:
        settings = self._settings | {"error_rate": error_rate, "least": least_effect}

        def rows() -> list[dict[str, Any]]:
            tests = verdicts.judge(self.mode, links, self.estimates(links), error_rate, least_effect)
            return [{"tests": {self.mode: test}} for test in tests]

        def passes(row: dict[str, Any]) -> bool:
            return row["tests"][self.mode]["verdict"] == "pass"

        saved = self.graph.fill_together(self.mode, links, settings, rows, passes)
        return [files.as_record(row["tests"][self.mode], CausalTest, self.graph.run.path) for row in saved]

    def estimates(self, links: Sequence[Link]) -> list[Estimate]:
        table, keys = self.graph.table(self.mode, "work"), self.graph.keys(links)
        known = table.made_with(self._settings)
        waiting = [link for link, key in zip(links, keys, strict=True) if key not in known]
        self.method.check(waiting)
        if 0 < len(waiting) < len(links):
            progress.note(f"{len(links) - len(waiting):,} of the {len(links):,} edges are measured already.")
        size = max(1, GROUP_TRIALS // self.method.samples)
        for start in range(0, len(waiting), size):
            group = waiting[start : start + size]
            found = [replace(one, precision=self.method.engine.precision) for one in self.method.measure(group)]
            table.add(self._settings, dict(zip(self.graph.keys(group), found, strict=True)))
            progress.step(_STAGES[self.mode], start + len(found), len(waiting))
        known = table.made_with(self._settings)
        return [files.as_record(known[key], Estimate, self.graph.run.path / "work") for key in keys]

    def follow_up(self, links: Sequence[Link], listed: bool) -> dict[str, Any]:
        return self.method.follow_up(self.graph, links, self._settings, listed)

    def precisions(self, links: Sequence[Link]) -> list[str]:
        """Those in which the model's products were made when these edges were measured."""
        known = self.graph.table(self.mode, "work").made_with(self._settings)
        return sorted({known[key].get("precision", "float32") for key in self.graph.keys(links) if key in known})
