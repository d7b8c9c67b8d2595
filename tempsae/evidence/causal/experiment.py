"""A causal test of many edges.

1. Each edge gets its trials: places in held-out text, each with a control (`trials.py`).
2. The model runs every trial in each arm (`patching.py`, or `generation.py` to ablate and steer).
3. An edge's outcomes become its `Estimate`. Those are saved as they come, so a test that is stopped resumes.
4. The estimates are judged together (`verdicts.py`), and the verdicts are saved as evidence.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tempsae.artifacts import files
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.evidence.causal import passages, patching, trials, upstream, verdicts
from tempsae.evidence.causal.generation import Generation
from tempsae.evidence.causal.model_under_test import ModelUnderTest
from tempsae.evidence.causal.trials import Outcome, Place, Trial
from tempsae.evidence.causal.verdicts import CLEAN, EDITED, OTHER, Estimate
from tempsae.graph.edge import CausalTest, Mode
from tempsae.graph.keys import Link
from tempsae.lm.language_model import LanguageModel
from tempsae.lm.site import Site
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.graph import Graph

GROUP_TRIALS = 8192  # about as many are measured between two saves. Within a group, trials share their sequences.
_DRIFT = 0.2  # of a stored activation. Rounding to 16 bits stays well under it.
_STAGES = {"steer": "Steering", "ablate": "Ablating", "patch": "Patching"}

T = TypeVar("T")
U = TypeVar("U")


def best_mode(site: Site) -> Mode:
    return "patch" if site.in_stream and upstream.points(site) else "ablate"


def with_outcomes(
    each: Sequence[list[T]], run: Callable[[list[T]], Iterable[tuple[int, U]]]
) -> list[list[tuple[T, U]]]:
    """Run all the edges' trials together, and give each trial its outcome. `run` gives indices, in any order."""
    every = [trial for own in each for trial in own]
    found = dict(progress.counted("Running the trials", run(every), len(every)))
    outcomes = (found[index] for index in range(len(every)))
    return [[(trial, next(outcomes)) for trial in own] for own in each]


@dataclass
class Experiment:
    graph: Graph
    model: LanguageModel
    mode: Mode
    samples: int
    strength: float
    seed: int
    batch_size: int | None = None
    exact: bool = False  # whether a GPU keeps to float32

    def check(self) -> None:
        """Refuse a run that this mode cannot handle. The model is loaded only once an edge needs it."""
        self.graph.run.dictionary.require_autoencoder("`intervene`")
        if self.mode == "patch" != best_mode(self.model.site):
            raise InputError(
                f"--mode patch needs a site in the residual stream's space with attention before it, and this run "
                f"reads {self.model.site}. Use --mode ablate."
            )
        if len(self._live) < 3:
            raise InputError("Controls need a third feature that fires. Train with more --latents.")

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
        if 0 < len(waiting) < len(links):
            progress.note(f"{len(links) - len(waiting):,} of the {len(links):,} edges are measured already.")
        each, size = self._trials(waiting) if waiting else [], max(1, GROUP_TRIALS // self.samples)
        for start in range(0, len(waiting), size):
            group = slice(start, start + size)
            found = [replace(one, precision=self.model.tracer().precision) for one in self._measure(each[group])]
            table.add(self._settings, dict(zip(self.graph.keys(waiting[group]), found, strict=True)))
            progress.step(_STAGES[self.mode], start + len(found), len(waiting))
        known = table.made_with(self._settings)
        return [files.as_record(known[key], Estimate, self.graph.run.path / "work") for key in keys]

    def precisions(self, links: Sequence[Link]) -> list[str]:
        """Those in which the model's products were made when these edges were measured."""
        known = self.graph.table(self.mode, "work").made_with(self._settings)
        return sorted({known[key].get("precision", "float32") for key in self.graph.keys(links) if key in known})

    @property
    def _settings(self) -> dict[str, Any]:
        steering = {"strength": self.strength} if self.mode == "steer" else {}
        return {"samples": self.samples, "seed": self.seed, **steering, **({"exact": True} if self.exact else {})}

    @cached_property
    def _live(self) -> np.ndarray:
        return np.flatnonzero(self.graph.run.relations.count > 0)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.graph.run.path, self.model.site)

    def _loaded(self) -> LanguageModel:
        """The verdicts of a fixed text need only the blocks up to the site."""
        try:
            return self.model.loaded(whole=True)
        except InputError as error:
            model = self.model.loaded()
            progress.warn(f"The whole model cannot be loaded, so the edges get no prediction. {error}")
            return model

    @cached_property
    def _arms(self) -> patching.Patching | Generation:
        model = self._loaded() if self.mode == "patch" else self.model.loaded(whole=True)
        under_test = ModelUnderTest(self.graph.run, model, self.batch_size)
        if self.mode == "patch":
            under_test.branches.speed_up(self.graph.run.held_out_codes)
            return patching.Patching(under_test)
        self.model.require_cache()
        under_test.branches.speed_up(self.graph.run.held_out_codes)
        if self.model.length_class(self.model.site.context):
            raise InputError(
                f"At this context, {self.model.site.model} scales its positions by a sequence's whole length, so a "
                "prompt alone does not give the stored state. Use --mode patch."
            )
        return Generation(under_test, self.seed, self.strength if self.mode == "steer" else None)

    def _trials(self, links: Sequence[Link]) -> list[list[Trial]]:
        longest, arms = self.model.site.context - 2, self._arms
        for link, key in zip(links, self.graph.keys(links), strict=True):
            if link.lag_high > longest:
                raise InputError(f"A causal test of this run needs lags up to {longest}. Name {key}'s with --edge.")
        places = self._places(links)
        each = [trials.trials(link, own, self._live, self.seed) for link, own in zip(links, places, strict=True)]
        if isinstance(arms, patching.Patching):
            arms.prepare([trial for own in each for trial in own])
        return each

    def _places(self, links: Sequence[Link]) -> list[list[Place]]:
        run, context = self.graph.run, self.model.site.context
        if self.mode != "steer":
            return trials.firings(run, links, self.samples, context, fixed_text=self.mode == "patch")
        lengths = [min(trials.PROMPT, context - link.lag_high) for link in links]
        prompts = {length: trials.openings(run, length, self.samples, self.seed) for length in set(lengths)}
        return [prompts[length] for length in lengths]

    def _measure(self, each: Sequence[list[Trial]]) -> list[Estimate]:
        tried = with_outcomes(each, self._arms.outcomes)
        estimates = list(map(self._estimate, tried))
        if isinstance(self._arms, patching.Patching):
            return self._arms.with_mechanisms(estimates, tried, self._vocabulary)
        return estimates

    def _estimate(self, tried: list[tuple[Trial, Outcome]]) -> Estimate:
        if self.mode != "steer":
            self._require_stored_state([outcome.source[CLEAN] / trial.place.activation for trial, outcome in tried])
        targets = np.full((len(tried), 4), np.nan)
        for row, (trial, outcome) in zip(targets, tried, strict=True):
            arms = OTHER if trial.other is None else OTHER + 1
            row[:arms] = outcome.target[:arms].sum(1)
        found = verdicts.estimate(self.mode, np.array([trial.place.document for trial, _ in tried]), targets)
        if self.mode == "patch" and tried:
            source = np.sum([outcome.source for _, outcome in tried], axis=0)
            found = replace(found, source_left=float(source[EDITED] / source[CLEAN]))
        return replace(found, edited=passages.typical(self._vocabulary, tried))

    def _require_stored_state(self, ratios: list[float]) -> None:
        """A test says nothing about the run unless its clean arm is what the run was trained on."""
        gaps = np.abs(np.subtract(ratios, 1))
        if len(gaps) >= verdicts.LEAST_DOCUMENTS and (gap := np.median(gaps)) > _DRIFT:
            raise InputError(
                f"{self.model.site.model} now gives activations that differ by {gap:.0%} from those that were stored, "
                "so its edges cannot be tested. Use the version of transformers that extracted them, or extract again."
            )
