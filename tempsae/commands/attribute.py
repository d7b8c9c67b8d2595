"""`attribute`: from minimal pairs to the features, edges and heads of a behaviour."""

import os
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.commands.intervene import intervene
from tempsae.reporting.attribution_result import AttributeResult
from tempsae.settings import common
from tempsae.settings.base import About, Location
from tempsae.settings.model import ModelOptions
from tempsae.settings.registry import command


@dataclass
class AttributeSettings(ModelOptions):
    runs: Annotated[common.Locations, About("A run, runs at several blocks, or a circuit; or -.", incidental=True)]
    _: KW_ONLY
    pairs: Annotated[
        Location,
        About("Records of clean, corrupt, clean_answer and corrupt_answer, in any format that --data reads."),
    ]
    encoding: Annotated[str | None, About("The file's encoding, such as cp1252. By default UTF-8.")] = None
    as_written: Annotated[
        bool, About("Join each answer to its prompt just as the file has them, and add or remove no space.")
    ] = False
    top: Annotated[int, About("How many heads, edges, and features of each block to list and test.", least=1)] = 20
    labels: common.Labels = None
    seed: common.Seed = common.SEED
    out: common.Out = None
    overwrite: common.Overwrite = False

    def check(self) -> None:
        if not self.runs:
            raise InputError("Nothing to attribute to. Give at least one RUN.")
        if self.labels and len(self.runs) > 1:  # type: ignore[arg-type]
            raise InputError("--labels names the features of one run or of a circuit. Give one of those.")


@command(
    "attribute",
    AttributeSettings,
    "runs/block-1 runs/block-3 --pairs agreement.jsonl",
    "runs/circuit --pairs agreement.csv --top 10 --out paper",
)
def attribute(settings: AttributeSettings) -> AttributeResult:
    """Find the features, edges and heads that carry the difference between minimal pairs."""
    from tempsae.artifacts import files, folders
    from tempsae.attribution.corpus import Corpus
    from tempsae.attribution.study import Study
    from tempsae.attribution.swapping import STEPS
    from tempsae.attribution.task import prepare
    from tempsae.lm.language_model import LanguageModel
    from tempsae.reporting import attribution_files
    from tempsae.text.pairs import read_pairs

    pairs = read_pairs(os.fspath(settings.pairs), settings.encoding, settings.as_written)
    corpus = Corpus(settings.runs, settings.labels)  # type: ignore[arg-type]
    model = LanguageModel.for_run(corpus.site, settings)
    task = prepare(pairs, model.tokenizer, model.site, settings.as_written)
    if task.skipped:
        progress.warn(f"{len(task.skipped):,} of {len(pairs):,} pairs cannot be used. skipped.csv says why.")

    made_with = {
        "model": Path(corpus.site.model).name,  # a folder's whole path has no place in a paper
        "revision": corpus.site.revision,
        "runs": [run.identity for run in corpus.runs],
        "pairs": Path(settings.pairs).name,
        "pairs_fingerprint": files.fingerprint([pair[1:] for pair in pairs]),
        "opening": task.opening,
        **{"top": settings.top, "seed": settings.seed, "steps": STEPS},
    }
    if settings.as_written:
        made_with["as_written"] = True
    out = Path(settings.out or folders.default_name("attributions", Path(settings.pairs).stem[:60], made_with))
    study = Study(model, corpus.blocks(model.device), task, settings.top, settings.seed)
    measured = study.behaviour() if task.lacks else None  # now, so that a refusal leaves `out` as it was
    if measured and not measured["behaviour"]:
        raise InputError(f"{settings.pairs} shows no gap, and cannot show that the model has none: {task.lacks}.")
    with folders.claimed(out, attribution_files.kind_for(out), made_with, settings.overwrite):
        result = AttributeResult(out, made_with, skipped=task.skipped, **(measured or study.behaviour()))
        if result.behaviour:
            progress.note(f"{result.summary()}.")
            result = replace(result, **study.explain())
            del study, model  # `intervene` loads its own
            corpus.describe(result.features, result.edges)
            corpus.judge(result.edges, lambda keys: _test(settings, corpus.runs[0].path, keys))
        for run in corpus.runs:
            run.require_unchanged()
        attribution_files.write(result)
    return result


def _test(settings: AttributeSettings, circuit: Path, keys: list[str]) -> None:
    if not os.access(circuit, os.W_OK):
        progress.warn(f"{circuit} is read-only, so {len(keys)} edges stay untested on the corpus. Run this on a copy.")
        return
    loading = {name: getattr(settings, name) for name in ("model", "device", "trust_remote_code")}
    intervene(circuit, edge=keys, **loading)
