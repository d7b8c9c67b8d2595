"""Each table, as a column of figures for each run."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import tempsae
from benchmarks.results import outside_check
from benchmarks.results.subjects import OTHER_SEED, Subjects
from tempsae.causal.experiment import Experiment
from tempsae.circuits.ablation import Ablation
from tempsae.circuits.through import through_targets
from tempsae.evidence.methods import method_for
from tempsae.graph.edge import Edge
from tempsae.graph.keys import Key
from tempsae.lm.language_model import LanguageModel
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tempsae.settings.common import LEAST_EFFECT, SEED
from tempsae.settings.model import ModelOptions

_RANKS = 100

Columns = dict[str, dict[str, Any]]


def circuit(subjects: Subjects) -> Columns:
    trained = subjects.circuit()
    return {
        "Circuit": of_circuit(*trained) | over_all_sizes(*trained),
        "Random weights": of_circuit(*subjects.circuit(random=True)),
    }


def block(subjects: Subjects) -> Columns:
    run, random = subjects.run(), subjects.run(random=True)
    others = {"Recur under another seed": subjects.run(seed=OTHER_SEED), "Recur with random weights": random}
    return {"Run at one block": of_run(run) | recurrence(run, others), "Random weights": of_run(random)}


def outside(subjects: Subjects) -> Columns:
    return {"By dictionary_learning's formulas": outside_check.figures(Run(subjects.for_outside_check()))}


def of_circuit(path: Path, samples: int) -> dict[str, Any]:
    tested, run = tempsae.intervene(path, samples=samples), Run(path)
    context, edges = run.manifest.context, tested.edges
    assert context
    found: dict[str, Any] = {
        "Targets weighed": len(run.circuit.targets),
        "Held-out documents": run.manifest.quality.documents,
    }
    found |= _verdicts(edges) | {"Pass with the targets shuffled": shuffled_passes(path, samples)}
    found["Families"] = len({edge.family for edge in edges})
    if measured := [edge for edge in edges if edge.through_kl is not None]:
        worths, effects = np.array([(edge.worth, edge.through_kl) for edge in measured]).T
        found["Effect through the targets, in millinats a token"] = f"{1000 * effects.sum():.1f}"
        found["Spearman of worth with that effect"] = f"{spearmanr(worths, effects).statistic:.2f}"
    if context.gain is not None:
        found["Gain from context, in nats a token"] = (
            f"{context.gain:.2f} ({context.gain_low:.2f} to {context.gain_high:.2f})"
        )
    if context.explained is None:
        return found | {"Share of the weighed targets": context.reason}
    shares = {
        "all the features": context.dictionary,
        "the weighed targets": context.explained,
        "as many random features": context.curve[-1].random,
        "the listed edges' targets": tested.listed_targets,
        "the listed edges": tested.listed_edges,
    }
    return found | {f"Share of {what}": f"{share:.0%}" for what, share in shares.items()}


def over_all_sizes(path: Path, samples: int) -> dict[str, Any]:
    graph = Graph.to_write(path)
    measure = partial(_worth_against_effect, graph.run, samples)
    return graph.table("figures", "work").once("all sizes", {"samples": samples}, measure)


def _worth_against_effect(run: Run, samples: int) -> dict[str, Any]:
    """For edges from lag 2 whose ranks are evenly spaced in their log."""
    links = run.weights.links([Key(*key) for key in run.circuit.keys.tolist() if key[2] >= 2])
    links.sort(key=lambda link: -(link.worth or 0))
    if links:
        links = [links[rank - 1] for rank in np.unique(np.geomspace(1, len(links), _RANKS).astype(int))]
    model = LanguageModel.for_run(run.require_site("intervene"), ModelOptions())
    effects = through_targets(Ablation(run, model, "ablate", samples, SEED, strength=1), links)
    pairs = [(link.worth, one.kl) for link, one in zip(links, effects, strict=True) if one.kl is not None]
    figure = f"{spearmanr(pairs).statistic:.2f}, of {len(pairs)}" if len(pairs) > 2 else "too few edges"
    return {"That Spearman, over edges of all sizes": figure}


def of_run(path: Path) -> dict[str, Any]:
    scores = tempsae.evaluate(path)
    delayed = [edge for edge in tempsae.intervene(path).edges if edge.lag]
    return _verdicts(delayed) | {
        "Supported in held-out text": sum(bool(edge.supported) for edge in delayed),
        "Explained variance": f"{scores.explained_variance:.3f}",
        "Loss recovered": scores.ce_recovered and f"{scores.ce_recovered:.3f}",
    }


def recurrence(path: Path, others: dict[str, Path]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, one in zip(others, tempsae.compare(path, list(others.values())).runs, strict=True):
        found[f"{name}: by total effect; by weight; by chance"] = (
            f"{one.delayed}; {one.delayed_by_weight}; {one.delayed_by_chance:.1f}"
        )
        found[f"{name}: the features' matched correlation"] = (
            one.matched_correlation and f"{one.matched_correlation:.2f}"
        )
    return found


def shuffled_passes(path: Path, samples: int, seed: int = SEED) -> int:
    """Of the selected edges, with each source given another edge's target. They are tested in a copy of the run."""
    if not (copy := path.with_name(f"{path.name}-shuffled")).exists():
        shutil.copytree(path, unfinished := copy.with_suffix(".partial"), dirs_exist_ok=True)
        unfinished.rename(copy)
    graph, generator = Graph.to_write(copy), np.random.default_rng(seed)
    selection, shuffled = graph.selection(None), []
    keys = [graph.nodes.key(key) for key in selection.keys] if selection else []
    for key in keys:
        layer = graph.nodes.place(key.target)[0]
        others = [one.target for one in keys if one.target != key.target and graph.nodes.place(one.target)[0] == layer]
        shuffled += [key._replace(target=int(generator.choice(others)))] if others else []
    kind, mode = method_for(graph.run, None)
    model = LanguageModel.for_run(graph.run.require_site("intervene"), ModelOptions())
    experiment = Experiment(graph, kind(graph.run, model, mode, samples, seed, strength=1))
    tests = experiment.test(graph.run.weights.links(list(dict.fromkeys(shuffled))), 0.05, LEAST_EFFECT)
    return sum(test.verdict == "pass" for test in tests)


def _verdicts(edges: list[Edge]) -> dict[str, Any]:
    counts = (sum(edge.verdict == verdict for edge in edges) for verdict in ("pass", "fail", "inconclusive"))
    return {"Listed delayed edges": len(edges), "Pass; fail; inconclusive": "; ".join(map(str, counts))}


def markdown(columns: Columns) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [["", *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(str(column.get(name, "")) for column in columns.values())] for name in names]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
