"""Finishing a circuit's folder: its codes at every block, its dictionaries, its weights and its manifest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tempsae.artifacts import files, folders
from tempsae.base import progress
from tempsae.base.ranks import Ranks
from tempsae.circuits.firings import strengths
from tempsae.circuits.stored import Stored
from tempsae.graph.circuit_tables import CircuitTables
from tempsae.lm import vocabulary
from tempsae.lm.language_model import LanguageModel
from tempsae.model.block import Block, encode
from tempsae.runs.folder import CIRCUIT, Run, codes_name, dictionary_name
from tempsae.runs.manifest import RunManifest
from tempsae.sequences.codes import Codes

_CHUNK_TOKENS = 32_768


def write_codes(
    folder: Path,
    part: str,
    text: Codes,
    runs: Sequence[Run],
    model: LanguageModel,
    blocks: Sequence[Block],
    ranks: Ranks,
) -> list[Path]:
    """The ranks share out the chunks, and skip those already written."""
    paths, done, stored = [], 0, Stored(runs, text)
    for number, chunk in enumerate(text.pieces(_CHUNK_TOKENS)):
        paths.append(folder / codes_name(part, number))
        if number % ranks.size == ranks.rank and not paths[-1].exists():
            (sequences,) = chunk.by_sequence("tokens")
            codes = stored.codes(chunk) or encode(model, blocks, sequences, chunk.document[chunk.offsets[:-1]])
            files.write_arrays(paths[-1], codes.arrays())
        progress.step(f"Encoding {part} tokens", done := done + len(chunk), len(text))
    return paths


def finish(
    folder: Path,
    settings: dict[str, Any],
    runs: Sequence[Run],
    weights: CircuitTables,
    held_out: Codes,
    codes: list[Path],
    precision: str,
) -> None:
    last, blocks = runs[-1].manifest, [run.blocks[None] for run in runs]
    arrays = weights.arrays() | {"repeated": ~held_out.fresh & held_out.mask}
    arrays |= {name: np.concatenate([getattr(run.relations, name) for run in runs]) for name in ("count", "mean", "sd")}
    arrays["strength"] = np.concatenate([strengths(run.training_codes, run.manifest.features) for run in runs])
    checksums = {path.relative_to(folder).as_posix(): files.checksum_of(path) for path in codes}
    checksums[CIRCUIT] = files.write_arrays(folder / CIRCUIT, arrays)
    sites = [run.require_site("circuit") for run in runs]
    for run, site in zip(runs, sites, strict=True):
        name = dictionary_name(site.layer)
        checksums[name] = files.write_arrays(folder / name, run.dictionary.arrays())
    if (tokenizer := files.inside(runs[-1].path, vocabulary.FILE)).exists():
        checksums[vocabulary.FILE] = files.write_bytes(folder / vocabulary.FILE, tokenizer.read_bytes())
    site = replace(sites[-1], centred=False)  # each block centres its own activations
    site = replace(site, precision=None if precision == "float32" else precision)
    manifest = RunManifest(
        settings=settings,
        width=last.width,
        features=sum(block.features for block in blocks),
        tau=max(site.context for site in sites) - 1,
        activation=last.activation,
        k=last.k,
        quality=replace(last.quality, tokens=int(held_out.mask.sum()), documents=int(held_out.document[-1]) + 1),
        site=site,
        data=last.data,
        documents=max(run.manifest.documents for run in runs),
        relations="circuit",
        doubts=list(dict.fromkeys(doubt for run in runs for doubt in run.manifest.doubts)),
        blocks=blocks,
        files=checksums,
    )
    folders.write_manifest(folder, folders.RUN, manifest)
