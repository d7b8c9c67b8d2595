"""Which edges a command works on: a selection, or the pairs that the user names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tempsae.artifacts import capacity, files
from tempsae.base import devices, progress
from tempsae.base.errors import InputError
from tempsae.evidence.held_out import add_counts, count_rows
from tempsae.graph import choosing, general, ranking
from tempsae.graph.edge import Edge
from tempsae.graph.keys import Key, Link, Pair
from tempsae.graph.options import SelectionOptions
from tempsae.lm.vocabulary import Vocabulary
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph, Selection
from tempsae.runs.repeats import with_repeats
from tempsae.sequences.codes import CodeFiles
from tempsae.settings.base import suggestion
from tempsae.version import __version__

FEWEST_IN_GROUP = 10  # training documents


def choose(graph: Graph, options: SelectionOptions, device: torch.device = devices.CPU) -> Selection:
    """Ranked from the relations and the training codes alone. Nothing is saved."""
    run, weights, options = graph.run, graph.run.weights, with_rank(graph.run, options)
    if options.min_lag > weights.tau:
        raise InputError(f"--min-lag {options.min_lag} is above this run's tau, {weights.tau}. Lower it.")
    if options.min_lag < weights.least_lag:
        raise InputError("--min-lag 0 is for a circuit. A run at one block always lists its edges at one token.")
    for name in (*options.source, *options.target):
        run.nodes.number(name)
    for remedy in filter(None, (graph.not_weighed(run.nodes.number(name)) for name in options.target)):
        progress.warn(remedy)
    for doubt in graph.doubts:
        progress.warn(doubt)
    if pairs := options.pairs():
        links = named(graph, pairs, options.min_lag)
    else:
        links = weights.ranked(options, lambda: _training(run, options, device))
    if not len(weights.entries.weight):
        progress.warn(f"This run has no edges. {weights.remedy}")
    elif not links:
        progress.warn(f"No edge passes these options, among features that fired {options.min_count} times.")
    return Selection(graph.keys(links), options.essential(), __version__, sorted(run.manifest.added))


def with_rank(run: Run, options: SelectionOptions) -> SelectionOptions:
    """With `auto` decided. A feature follows itself as often as it precedes itself, so no general edge does that."""
    if options.rank != "auto":
        return options
    return replace(options, rank="general" if run.site and not run.dense and not options.self_edges else "standardised")


def select(
    graph: Graph, name: str | None, options: SelectionOptions, dense: bool = False, device: torch.device = devices.CPU
) -> Selection:
    """Choose and save, with aggB: every pooled edge, and if `dense` their matrix."""
    weights, last = graph.run.weights, graph.selection(name)
    if dense:
        capacity.need_memory(12 * weights.n**2, "Leave out --dense.")
    wanted = files.fingerprint(with_rank(graph.run, options).essential())
    same = last and last.version == __version__ and files.fingerprint(last.options) == wanted
    same = same and last and last.added == sorted(graph.run.manifest.added)
    selection = last if last and same else choose(graph, options, device)
    by_weight = selection.options["rank"] != "general" and not options.edge
    add_counts(graph, graph.links(selection.keys), by_weight)
    if not same or dense or not _aggb_names(graph, name):
        pooled = ranking.pooled(weights.entries, weights.n, options.min_lag)
        arrays = pooled._asdict()
        if dense:
            arrays["aggB"] = np.zeros((weights.n, weights.n), np.float32)
            arrays["aggB"][pooled.target, pooled.source] = pooled.weight
        graph.save_selection(name, selection, arrays)
    return selection


def _aggb_names(graph: Graph, name: str | None) -> set[str]:
    path = files.inside(graph.run.path, f"{graph.folder(name)}aggB.safetensors")
    return set(files.read_arrays(path)) if path.exists() else set()


def selected(graph: Graph, name: str | None, top: int | None = None) -> list[Link]:
    """For an analysis: the first `top` edges of each kind. It selects if there is no selection, or too short a one."""
    graph.require_selection(name)
    selection = graph.selection(name)
    options = SelectionOptions(**selection.options if selection else {})
    if selection is None or ((top or 0) > options.top and not options.edge):
        longer = replace(options, top=max(top or 0, options.top))
        selection = select(graph, name, longer, dense=selection is not None and "aggB" in _aggb_names(graph, name))
    return first(graph.links(selection.keys), top)


def shown(graph: Graph, name: str | None) -> Selection:
    """For a command that only reads: the selection, or with none, the one that `aggregate` would make."""
    graph.require_selection(name)
    return graph.selection(name) or choose(graph, SelectionOptions())


def shown_edges(graph: Graph, name: str | None, top: int | None = None) -> list[Edge]:
    links = first(graph.links(shown(graph, name).keys), top)
    return graph.edges(links, () if graph.selection(name) else count_rows(graph.run, links))


def first(links: list[Link], top: int | None) -> list[Link]:
    kinds = ([link for link in links if link.kind == kind][:top] for kind in ("delayed", "instantaneous"))
    return [link for kind in kinds for link in kind]


def named(graph: Graph, pairs: Sequence[Pair], min_lag: int = 1, name: str | None = None) -> list[Link]:
    """The user's own pairs, with a weight or without."""
    run, weights = graph.run, graph.run.weights
    if (longest := max((pair.lags[1] for pair in pairs if pair.lags), default=0)) > weights.tau:
        raise InputError(f"--edge names a lag of {longest}, and this run has lags up to {weights.tau}.")
    ends = [(run.nodes.number(pair.source), run.nodes.number(pair.target)) for pair in pairs]
    without_lags = [two for two, pair in zip(ends, pairs, strict=True) if not pair.lags]
    known = list(map(run.nodes.key, graph.known_keys(name)))
    own = iter(weights.own_keys(without_lags, known, min_lag, lambda: None if run.dense else _training_codes(run)))
    keys = []
    for two, pair in zip(ends, pairs, strict=True):
        keys += [Key(*two, *pair.lags)] if pair.lags else next(own)
    return first(weights.links(list(dict.fromkeys(keys))), None)


def _training_codes(run: Run) -> CodeFiles:
    """With repeats marked as the general ranking counts them, which is more strictly than the evidence does."""
    if run.site is None:
        return run.training_codes
    return with_repeats([run.training_codes], run.site.opening_length, general.PASSAGE)


def _training(run: Run, options: SelectionOptions, device: torch.device) -> choosing.Training:
    if run.dense or run.planted:
        raise InputError(
            "--rank general and --group count where features fire, so they need sparse codes from `train`. "
            "Use --rank standardised on this run."
        )
    own, other = (None if name is None else _documents(run, name) for name in (options.group, options.against_group))
    codes = _training_codes(run)
    return choosing.Training(
        codes if own is None else codes.in_documents(own),
        None if other is None else codes.in_documents(other),
        run.directions,
        np.concatenate([one.weights["W_dec"].norm(dim=1).numpy() for one in run.dictionaries.values()]),
        Vocabulary(run.path, run.site).spelled if run.site else None,
        device,
    )


def _documents(run: Run, group: str) -> np.ndarray:
    """A group's documents in the training codes."""
    if run.groups is None:
        raise InputError(f"{run.path} has no groups. Add --group-field FIELD, and the text that it read as --data.")
    if group not in run.groups.names:
        raise InputError(f"{run.path} has no group {group!r}. {suggestion(group, run.groups.names):.600}")
    documents = run.training_codes.documents()
    documents = documents[run.groups.of_document[documents] == run.groups.names.index(group)]
    if len(documents) < FEWEST_IN_GROUP:
        raise InputError(
            f"The group {group!r} has {len(documents)} training documents, too few to judge: {FEWEST_IN_GROUP} are "
            "needed. Extract more of its text."
        )
    return documents
