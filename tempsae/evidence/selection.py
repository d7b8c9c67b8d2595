"""The selected edges of a run, each with the first evidence about it. Only `Selection.save` writes."""

from dataclasses import dataclass, replace

import numpy as np

from tempsae import progress
from tempsae.artifacts import capacity, files, folders
from tempsae.edges import AggregateResult, Counts, Edge, Link, Overlap
from tempsae.errors import InputError
from tempsae.evidence.counts import tally
from tempsae.graph import ranking
from tempsae.runs.folder import Run
from tempsae.runs.saved import Saved
from tempsae.settings.selection import SelectionOptions

_AGGB = "aggB.safetensors"
FURTHER_LAGS = (2, 3, 5, 10)

_ASSUMED = "The direction of an instantaneous edge is assumed, not identified: it runs "
_FROM_RARER = _ASSUMED + "from the rarer feature to the more frequent one."
_FROM_PEAKED = _ASSUMED + "from the feature with the heavier tails to the one with the lighter."
_FROM_SPARSITY = "The direction of an instantaneous edge is identified by the sparsity of B, if the model holds."


@dataclass(frozen=True)
class Selection:
    options: SelectionOptions
    edges: list[Edge]
    direction: str

    @classmethod
    def choose(cls, run: Run, options: SelectionOptions) -> "Selection":
        relations = run.relations
        if options.min_lag > relations.tau:
            raise InputError(f"--min-lag {options.min_lag} is above this run's tau, {relations.tau}. Lower it.")
        for doubt in run.manifest.doubts:
            progress.warn(doubt)
        links = [link for edges in ranking.top_edges(relations, options) for link in ranking.links(relations, edges)]
        if not len(relations.edges.weight):
            progress.warn(
                "This run has no edges. Train with more text, a lower --refit-penalty, or without --no-refit."
            )
        elif not links:
            progress.warn(f"No edge joins two features that fired {options.min_count} times. Lower --min-count.")
        assumed = _FROM_PEAKED if run.dense else _FROM_RARER
        return cls(options, described(run, links), _FROM_SPARSITY if run.manifest.relations == "square" else assumed)

    @classmethod
    def read(cls, saved: Saved) -> "Selection":
        """The last one, or with none, the one that `aggregate` would make."""
        if (options := saved.selection()) is None:
            return cls.choose(saved.run, SelectionOptions())
        result = saved.result("aggregate")
        return cls(SelectionOptions(**options), result.edges, result.direction)

    @classmethod
    def ensure(cls, saved: Saved, top: int | None = None) -> "Selection":
        """For an analysis: the first `top` edges of each kind, selected anew if there are none or too few."""
        last = saved.selection()
        options = SelectionOptions(**last or {})
        if last is None or (top or 0) > options.top:
            path = files.inside(saved.folder, _AGGB)
            dense = last is not None and path.exists() and "aggB" in files.read_arrays(path)
            cls.choose(saved.run, replace(options, top=top or options.top)).save(saved, dense)
        whole = cls.read(saved)
        kinds = ([edge for edge in whole.edges if edge.kind == kind][:top] for kind in ("delayed", "instantaneous"))
        return replace(whole, edges=[edge for kind in kinds for edge in kind])

    def save(self, saved: Saved, dense: bool) -> AggregateResult:
        """With every pooled edge of aggB, and if `dense` its matrix."""
        relations = saved.run.relations
        pooled = ranking.pooled(relations, self.options.min_lag)
        arrays = pooled._asdict()
        if dense:
            capacity.need_memory(12 * relations.n**2, "Leave out --dense.")
            arrays["aggB"] = np.zeros((relations.n, relations.n), np.float32)
            arrays["aggB"][pooled.target, pooled.source] = pooled.weight
        with folders.locked(saved.folder, "aggregate", wait=True):
            files.write_arrays(saved.folder / _AGGB, arrays)
            result = AggregateResult(saved.run.path, self.edges, self.direction)
            return saved.save("aggregate", self.options, self.options.essential(), result)

    def further(self, run: Run) -> list[Edge]:
        """The top delayed edges at longer lags, which lag 1 crowds out of a plain ranking."""
        found: dict[tuple[int, int, int], Link] = {}
        for lag in FURTHER_LAGS:
            if self.options.min_lag < lag <= run.relations.tau:
                options = replace(self.options, min_lag=lag, top=min(self.options.top, 50))
                longer = ranking.links(run.relations, ranking.top_edges(run.relations, options)[0])
                found |= {link.key: link for link in longer}
        shown = {edge.key for edge in self.edges}
        others = [link for key, link in found.items() if key not in shown]
        return described(run, sorted(others, key=lambda link: -abs(link.strength)))


def described(run: Run, links: list[Link]) -> list[Edge]:
    """Each link with its features' overlap, and its held-out support and lift."""
    directions = run.dictionary.directions().numpy()
    overlaps = (Overlap(float(directions[link.source] @ directions[link.target])) for link in links)
    counts = [Counts()] * len(links) if run.dense else tally(run.held_out_codes, links).counts()
    return [Edge(**vars(link)).joined(*evidence) for link, *evidence in zip(links, overlaps, counts, strict=True)]
