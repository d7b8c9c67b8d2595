"""Format 2 has today's files, but faults may have spoiled some of their rows. Each step finds one kind, and marks it.

A marked row is still shown. Its settings gain a `format`, so no command takes it for work that is done.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tempsae.artifacts import files, folders
from tempsae.base.errors import InputError
from tempsae.graph.edge import MODES, TOO_LITTLE
from tempsae.graph.keys import Pair, node_name
from tempsae.lm import hub
from tempsae.lm.vocabulary import BROKEN, FILE, Vocabulary
from tempsae.runs import compared
from tempsae.runs.folder import Run
from tempsae.sequences.codes import CodeFiles

Record = dict[str, Any]

_UNCOMMON_ATTENTION = ("kv_lora_rank", "linear_attn_config", "linear_num_key_heads", "mamba_d_state")  # in a config


def converted(run: Run, unsaved: dict[str, Any]) -> dict[str, Any]:
    """The content of each file that differs in format 3. `unsaved` stand in for the run's files of those names."""
    tables = _OldTables(run, unsaved)
    for step in (
        _too_little_evidence,
        _one_document,
        _unchecked_precision,
        _uncommon_attention,
        _tests_of_another_run,
        _comparisons,
        _explanations,
    ):
        with suppress(InputError, LookupError, TypeError, AttributeError):  # damage is named by whatever reads it
            step(run, tables)
    return tables.changed


class _OldTables:
    """Tables by name, such as `evidence/patch`. A step may run twice on them, if a kill cut the saving short."""

    def __init__(self, run: Run, unsaved: dict[str, Any]) -> None:
        self._folder, self.changed = run.path, unsaved

    def rows(self, table: str) -> list[Record]:
        if (name := f"{table}.json") in self.changed:
            return self.changed[name]
        with suppress(FileNotFoundError, InputError):
            return files.read_record(files.inside(self._folder, name), list[Record])
        return []

    def change(self, table: str, changed: Callable[[Record], Record]) -> None:
        rows = self.rows(table)
        if (new := list(map(changed, rows))) != rows:
            self.changed[f"{table}.json"] = new

    def mark(self, table: str, test: str, where: Callable[[Record], bool] = lambda row: True) -> None:
        """`test` is what `needs_retest` calls the result: its command, or its mode."""

        def marked(row: Record) -> Record:
            if not where(row):
                return row
            made_with, values = {"format": 2} | row["made_with"], row["values"] | {"needs_retest": [test]}
            return row | {"made_with": made_with, "values": values}

        self.change(table, marked)

    def mark_test(self, mode: str) -> None:
        self.mark(f"evidence/{mode}", mode)
        self.mark(f"work/{mode}", mode)

    def doubt(self, name: str, doubt: str) -> None:
        """About the run as a whole, so that only a new run is rid of it."""
        others = [row for row in self.rows("work/doubts") if row["key"] != name]
        self.changed["work/doubts.json"] = [*others, {"key": name, "made_with": {}, "values": {"doubt": doubt}}]


def _too_little_evidence(run: Run, tables: _OldTables) -> None:
    """That finding was only in the words of the first doubt."""

    def with_finding(row: Record) -> Record:
        if (row["values"].get("doubts") or [""])[0].startswith("Not enough evidence"):
            return row | {"values": row["values"] | {"finding": TOO_LITTLE}}
        return row

    tables.change("evidence/held-out", with_finding)


def _one_document(run: Run, tables: _OldTables) -> None:
    """Some sequences of a store's only document were called held out."""
    if run.manifest.documents == 1:
        tables.doubt(
            "one document",
            "This run has one document, so nothing is held out: the figures that say so come from the document that "
            "it was trained on. Extract several documents, and train again.",
        )
        tables.mark("evidence/held-out", "eval")
        tables.mark("work/figures", "eval", lambda row: row["key"] in ("scores", "splicing"))


def _unchecked_precision(run: Run, tables: _OldTables) -> None:
    """A model in 16 bits was never compared with float32."""
    sites = [block.site for block in run.manifest.blocks] or [run.site]
    if dtype := next((site.dtype for site in sites if site and site.dtype != "float32"), None):
        tables.doubt(
            "precision",
            f"An earlier release ran the model in {dtype}, and did not check that against float32. The activations "
            "may be far from the model's true ones. Extract and train again.",
        )
        tables.mark("work/figures", "eval", lambda row: row["key"] == "splicing")
        for mode in MODES:
            tables.mark_test(mode)


def _uncommon_attention(run: Run, tables: _OldTables) -> None:
    """Latent attention was split as if it had keys and values of its own, and linear attention was passed over."""
    heads = {mode: [row["values"].get("heads") for row in tables.rows(f"work/{mode}")] for mode in MODES}
    modes = [mode for mode, own in heads.items() if any(one is not None for one in own)]
    if not (modes and run.site and (folder := hub.local_folder(run.site.model, run.site.revision))):
        return
    with suppress(OSError):
        config = files.read_record(folder / "config.json", Record)
        config = config.get("text_config") or config
        layers = config.get("layer_types") or config.get("layers_block_type") or []
        is_common = set(layers) <= {"attention", "full_attention", "sliding_attention", "chunked_attention"}
        if not is_common or any(config.get(name) for name in _UNCOMMON_ATTENTION):
            for mode in modes:
                tables.mark_test(mode)


def _tests_of_another_run(run: Run, tables: _OldTables) -> None:
    """A test that was under way when its run was replaced was saved in the new run. Two things can betray it.

    Every tested edge was counted first, and those counts went with the old run. And a test's passage is a held-out
    firing of its source, or in a circuit of its target, so that feature must fire on that token here.
    """
    counted = {row["key"] for row in tables.rows("evidence/counts")}
    for mode in MODES:
        rows = tables.rows(f"work/{mode}")
        uncounted = any(row["key"] not in counted for row in rows)
        if uncounted or (rows and mode != "steer" and not _passages_are_its_own(run, rows)):
            tables.mark_test(mode)


def _passages_are_its_own(run: Run, estimates: list[Record]) -> bool:
    if not (run.site and (run.path / FILE).exists()):
        return True
    end, shown = "target" if run.manifest.blocks else "source", defaultdict(set)
    for row in estimates:
        if edited := row["values"].get("edited"):
            token = edited["before"]["text"][slice(*edited["before"][f"{end}_span"])]
            shown[run.nodes.number(getattr(Pair.parse(row["key"]), end))].add(token)
    paths = [files.inside(run.path, name) for name in run.manifest.files if name.startswith("codes/held-out")]
    vocabulary, fired_on = Vocabulary(run.path, run.site), defaultdict[int, set[str]](set)
    for codes in CodeFiles(paths, len(run.nodes)):
        for node, z in zip(shown, codes.z[:, list(shown)].T.tolil().rows, strict=True):
            fired_on[node].update(vocabulary.piece(token).strip() for token in set(codes.tokens[z].tolist()))
    return all(
        any(piece in token or BROKEN in piece for piece in fired_on[node] if piece or token.isspace())
        for node, tokens in shown.items()
        for token in tokens
    )


def _explanations(run: Run, tables: _OldTables) -> None:
    """A heading or a cut thought could become a model's explanation, and any unreadable verdict counted as no.

    Only the first line of each reply was kept, so nothing tells those from sound ones. The saved replies stay, and
    are never used: they are found by their prompts, and no prompt is the same today.
    """
    tables.mark("features/explanations", "explain")


def _comparisons(run: Run, tables: _OldTables) -> None:
    """What another run had not weighed was counted as absent there, and its being replaced went unnoticed."""
    found: dict[str, Run | None] = {}
    for row in filter(_is_comparison, tables.rows("work/figures")):
        for identity, totals in zip(row["made_with"]["against"], row["values"]["against"], strict=True):
            found[identity] = found.get(identity) or _find(run, totals["run"], identity)
    spoiled: set[str] = set()  # the runs that have a doubtful counterpart

    def reviewed(row: Record) -> Record:
        if not _is_comparison(row):
            return row
        identities, values = row["made_with"]["against"], row["values"]
        others = [found.get(identity) for identity in identities]
        if "counterparts" in values:
            pairs = zip(values["counterparts"], others, strict=True)
            doubtful = [not other or not _was_weighed(row["key"], one, other) for one, other in pairs]
            spoiled.update(identity for identity, bad in zip(identities, doubtful, strict=True) if bad)
        else:
            doubtful = [identity in spoiled for identity in identities]
        places = compared.places(run, [other for other in others if other]) if all(others) else {}
        values = compared.outdated(values, doubtful) if any(doubtful) else values
        return row | {"made_with": row["made_with"] | places, "values": values}

    tables.change("evidence/recurrence", reviewed)
    tables.change("work/figures", reviewed)


def _is_comparison(row: Record) -> bool:
    return row["made_with"].get("matched") == "by activations"


def _find(run: Run, path: str, identity: str) -> Run | None:
    """Its path was stored as it was given, from a working folder that most likely holds this run too."""
    for start in (*run.path.resolve().parents, Path.cwd()):
        if folders.identity(start / path) == identity:
            return Run(start / path)
    return None


def _was_weighed(key: str, counterpart: Record, other: Run) -> bool:
    if counterpart["recurs"] or None in (counterpart["source"], counterpart["target"]):
        return True
    names = (node_name(counterpart[f"{end}_layer"], counterpart[end]) for end in ("source", "target"))
    _, last_lag = Pair.parse(key).lags or (0, 0)
    return last_lag <= other.manifest.tau and other.weights.was_weighed(*map(other.nodes.number, names))
