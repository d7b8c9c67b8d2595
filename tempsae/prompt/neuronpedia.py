"""A trace in the schema of Neuronpedia's graphs.

The site scores a graph by how much of each node's incoming weight is from error nodes. So the links here cut the model
once at each block: the first block's firings are fed by embeddings, a later block's by the firings and errors of the
one before, and the words by those of the last. What passes a block unread, at a masked token or beside a dictionary
that is not on the residual stream, counts as that block's error, at the size of removing the token's embedding.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from tempsae.base import progress
from tempsae.prompt.records import Firing, Remainder, Trace
from tempsae.prompt.removals import Removals
from tempsae.prompt.state import Part, PromptState
from tempsae.runs.folder import Run
from tempsae.version import __version__

_OF_INFLUENCE = 0.99  # that the kept links carry
_MODEL_IDS = {"gpt2": "gpt2-small"}  # where the site's id is not the model's name
_WITH_DASHBOARDS = ("gemma-2-2b", "qwen3-4b")  # for which the site assumes its own transcoders


def graph(name: str, run: Run, trace: Trace, removals: Removals) -> dict[str, Any]:
    prompt = removals.prompt
    parts, weights = _cuts(removals)
    chances = np.array([word.probability for word in trace.predictions])
    influence, links = _influential(weights, chances, len(prompt.blocks) + 1)

    nodes = [_node(prompt, part) for part in parts] + _words(prompt, trace)
    heads = {(edge.source_place, edge.target_place): edge.heads for edge in trace.edges + trace.paths}
    places = [part.place if isinstance(part, Firing) else None for part in parts] + [None] * len(chances)
    listed = [
        {
            "source": nodes[source]["node_id"],
            "target": nodes[target]["node_id"],
            "weight": float(weight),
            "head": next((f"{one.layer}.{one.head}" for one in heads.get((places[source], places[target]), ())), None),
        }
        for source, target, weight in zip(links.row, links.col, links.data, strict=True)
    ]
    order = np.argsort(-influence[: len(parts)], kind="stable")
    for number, so_far in zip(order, influence[order].cumsum() / (influence[order].sum() or 1), strict=True):
        nodes[number]["influence"] = float(so_far)

    on_paths = {firing.place for firing, _ in trace.predictions[0].sources}
    for edge in trace.paths:
        on_paths |= {edge.source_place} if edge.target_place in on_paths else set()
    pinned = [nodes[number]["node_id"] for number, place in enumerate(places) if place in on_paths]
    pinned.append(nodes[len(parts)]["node_id"])
    linked = {*pinned, *(link[end] for link in listed for end in ("source", "target"))}
    return {
        "metadata": _metadata(name, run, trace),
        "qParams": {"pinnedIds": pinned, "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""},
        "nodes": [
            node for node in nodes if node["node_id"] in linked or node["feature_type"] in ("embedding", "logit")
        ],
        "links": listed,
    }


def _cuts(removals: Removals) -> tuple[list[Part], sparse.coo_array]:
    """The parts, with an error for every token; and the [sources, targets] weights among those and then the words."""
    prompt = removals.prompt
    layers, masked = list(prompt.blocks), np.flatnonzero(~prompt.is_read).tolist()
    parts = prompt.parts + [Remainder("error", position, layer) for layer in layers for position in masked]
    errors = {part: number for number, part in enumerate(parts) if isinstance(part, Remainder)}
    depths = [-1 if _is_embedding(part) else layers.index(part.layer) for part in parts]

    weights: dict[tuple[int, int], float] = defaultdict(float)
    targets = [(number, depths[number], removals.into(number)) for number in range(len(prompt.firings))]
    targets += [(len(parts) + at, len(layers), list(enumerate(own))) for at, own in enumerate(removals.on_words.T)]
    for target, depth, inputs in targets:
        for source, amount in inputs:
            part = parts[source]
            if depths[source] == depth - 1:
                weights[source, target] += amount
            elif _is_embedding(part):
                block = prompt.blocks[layers[depth - 1]]
                if part.position in masked or block.site.hook not in ("input", "middle", "output"):
                    weights[errors[Remainder("error", part.position, layers[depth - 1])], target] += amount
    size = len(parts) + removals.on_words.shape[1]
    ends = np.array(list(weights), np.int64).reshape(-1, 2).T
    return parts, sparse.coo_array((np.array(list(weights.values())), ends), shape=(size, size))


def _influential(weights: sparse.coo_array, chances: np.ndarray, cuts: int) -> tuple[np.ndarray, sparse.coo_array]:
    """Each node's influence on the words, as the site computes it, and the links that carry nearly all of that."""
    size = weights.shape[0]
    shares = abs(weights.data) / np.bincount(weights.col, abs(weights.data), size)[weights.col].clip(1e-30)
    of_words = influence = np.r_[np.zeros(size - len(chances)), chances]
    for _ in range(cuts):
        influence = of_words + np.bincount(weights.row, shares * influence[weights.col], size)
    carried = shares * influence[weights.col]
    order = np.argsort(-carried, kind="stable")
    kept = order[carried[order].cumsum() - carried[order] < _OF_INFLUENCE * carried.sum()]
    kept = np.union1d(kept, order[np.unique(weights.col[order], return_index=True)[1]])  # so that none is left unfed
    kept = kept[carried[kept] > 0]
    return influence, sparse.coo_array((weights.data[kept], (weights.row[kept], weights.col[kept])), weights.shape)


def _is_embedding(part: Part) -> bool:
    return isinstance(part, Remainder) and part.kind == "embedding"


def _node(prompt: PromptState, part: Part) -> dict[str, Any]:
    """The viewers know a feature by the Cantor pairing of its block and its id."""
    if _is_embedding(part):
        token = int(prompt.tokens[part.position])
        return _described("E", token, part.position, feature=part.position, feature_type="embedding", clerp="")
    layer = prompt.blocks[part.layer].layer
    if isinstance(part, Remainder):
        return _described(layer, "error", part.position, feature=-1, feature_type="mlp reconstruction error", clerp="")
    return _described(
        layer,
        part.id,
        part.position,
        feature=(layer + part.id) * (layer + part.id + 1) // 2 + part.id,
        feature_type="cross layer transcoder",
        clerp=part.label or part.name,
        activation=part.activation,
    )


def _words(prompt: PromptState, trace: Trace) -> list[dict[str, Any]]:
    """The viewers read a word's probability from `clerp`."""
    return [
        _described(
            1 + max(block.layer for block in prompt.blocks.values()),
            word.id,
            len(trace.tokens) - 1,
            feature=word.id,
            feature_type="logit",
            clerp=f'Output "{word.token}" (p={word.probability:.3f})',
            token_prob=word.probability,
            is_target_logit=not number,
        )
        for number, word in enumerate(trace.predictions)
    ]


def _described(layer: int | str, own: int | str, position: int, **values: Any) -> dict[str, Any]:
    name = f"{layer}_{own}_{position}"
    return {"node_id": name, "jsNodeId": name, "layer": str(layer), "ctx_idx": position, **values}


def _metadata(name: str, run: Run, trace: Trace) -> dict[str, Any]:
    site = run.require_site("trace")
    model = Path(site.stands_for or site.model).name.lower()
    # A pretrained SAE's pages are at MODEL/LAYER-SOURCE_SET.
    pages = [re.fullmatch(r"([^/]+)/\d+-(.+)", block.neuronpedia or "") for block in run.blocks.values()]
    scan = next((page[1] for page in pages if page), _MODEL_IDS.get(model, model))
    edits = [f"{one.name} at {one.position} is set to {one.after:.3g}." for one in trace.edits]
    found = {
        "slug": _identifier(name),
        "scan": _identifier(scan),
        "prompt_tokens": trace.tokens,
        "prompt": trace.text,
        "schema_version": 1,
        "node_threshold": 0.8,
        "info": {
            "description": " ".join(["Each weight is a real removal's effect.", *edits, *trace.caveats]),
            "generator": {"name": "tempsae", "version": __version__},
        },
    }
    if len(source_sets := {page and page[2] for page in pages}) == 1 and (source_set := source_sets.pop()):
        found["feature_details"] = {"neuronpedia_source_set": source_set}
    elif scan in _WITH_DASHBOARDS:
        progress.warn(f"Neuronpedia will show its own transcoders' dashboards for {scan}. They are not these features.")
    return found


def _identifier(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_.-]+", "-", name).strip("-") or "graph"
