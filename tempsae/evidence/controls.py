"""Refits of altered training codes, which show how much of a selection is noise.

There are three: on each of two disjoint halves of the documents, and with each sequence's used tokens in random order.
They depend on no selection, so they are made once and kept in the run.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from tempsae.artifacts import files
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.fit.refit.moments import Moments
from tempsae.fit.refit.solver import refit
from tempsae.graph.keys import Link
from tempsae.graph.options import SelectionOptions
from tempsae.graph.ranking import top_edges, total_weights
from tempsae.model.relations import Entries, Relations
from tempsae.runs.graph import Graph
from tempsae.sequences.codes import CodeFiles, Codes
from tempsae.settings.common import TOP

SURVIVES = 0.5  # of an edge's weight over its lags


class Controls:
    def __init__(self, graph: Graph, device: torch.device, seed: int) -> None:
        self._graph, self._run, self._device, self._seed = graph, graph.run, device, seed

    def rows(self, links: Sequence[Link]) -> list[dict[str, Any]]:
        """For each link, how many halves give it a weight of its sign, and whether shuffling leaves it one."""
        keys = [link.key for link in links]
        own = total_weights(self._run.relations, keys)
        halves = sum(total_weights(half, keys) * own > 0 for half in self._halves)
        survives = total_weights(self._shuffled, keys) * np.sign(own) >= SURVIVES * np.abs(own)
        rows = []
        for number, link in enumerate(links):
            count = int(halves[number]) if self._halves and own[number] else None  # type: ignore[index]
            shuffled = bool(survives[number]) if link.lag and own[number] else None
            rows.append({"halves": count, "survives_shuffling": shuffled})
        return rows

    def of_the_papers_ranking(self, options: SelectionOptions) -> dict[str, Any]:
        """The halves' agreement on the top 100 edges of each kind, and the strongest edge after shuffling."""
        options = replace(options, top=TOP, source=(), target=(), edge=())
        strengths = self._shuffled.strength(top_edges(self._shuffled, options)[0])
        figures: dict[str, Any] = {"shuffled_max_strength": float(np.abs(strengths).max(initial=0))}
        if self._halves:
            one, other = (top_edges(half, replace(options, min_count=options.min_count // 2)) for half in self._halves)
            figures["split_half_overlap"] = len(_pairs(one[0]) & _pairs(other[0]))
            # The direction in M is assumed from counts, so a pair agrees whichever way it runs.
            undirected = [set(map(frozenset, _pairs(half[1]))) for half in (one, other)]
            figures["split_half_overlap_m"] = len(undirected[0] & undirected[1])
        return figures

    @cached_property
    def _training(self) -> CodeFiles:
        return self._run.training_codes.only(self._run.relations.kept)

    @cached_property
    def _halves(self) -> list[Relations]:
        documents = np.random.default_rng(self._seed).permutation(self._training.documents())
        guess = self._run.relations.narrowed().edges
        halves = enumerate(np.array_split(documents, 2) if len(documents) > 1 else [], 1)
        return [self._refit(f"half-{number}", self._training.in_documents(half), guess) for number, half in halves]

    @cached_property
    def _shuffled(self) -> Relations:
        return self._refit("shuffled", self._training.changed(partial(_shuffle, seed=self._seed)), None)

    def _refit(self, name: str, codes: CodeFiles, guess: Entries | None) -> Relations:
        """Fitted as the run's own relations were, and under the same ids."""
        run, whole = self._run, self._run.relations
        file = f"work/refit-{name}-{self._seed}.safetensors"
        with suppress(InputError, FileNotFoundError):
            return Relations.from_arrays(files.read_sealed(files.inside(run.path, file)))
        progress.note(f"Refitting as a control: {name}.")
        moments = Moments(codes, len(whole.kept), whole.tau, self._device)
        found = refit(moments, run.manifest.settings["refit_penalty"], guess=guess)
        edges = found.edges._replace(source=whole.kept[found.edges.source], target=whole.kept[found.edges.target])
        count, sd = np.zeros_like(whole.count), np.zeros_like(whole.sd)
        count[whole.kept], sd[whole.kept] = found.count, found.sd
        relations = replace(whole, edges=edges, count=count, sd=sd)
        with self._graph.files.writing(file) as path:
            files.write_sealed(path, relations.arrays())
        return relations


def _shuffle(codes: Codes, seed: int) -> Codes:
    used = np.flatnonzero(codes.mask)
    draws = np.random.default_rng([seed, int(codes.document[0]), len(codes)]).random(len(used))
    rows = np.arange(len(codes))
    rows[used] = used[np.lexsort((draws, np.cumsum(codes.position == 0)[used]))]
    return replace(codes, z=codes.z[rows])


def _pairs(edges: Entries) -> set[tuple[int, int]]:
    return set(zip(edges.source.tolist(), edges.target.tolist(), strict=True))
