"""Format 1 kept each command's last result as one file, about one selection. Those become selections and tables.

Its causal tests had no least effect, and most ran on windows cut from their sequence. Its held-out tests let negative
edges pass on noise. Those results are kept, and marked as needing a new test. The measurements of a paused test came
from the same windows, so that test starts again.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from tempsae.artifacts import files
from tempsae.base.errors import InputError
from tempsae.graph.edge import CausalTest, Edge
from tempsae.graph.keys import lags_name
from tempsae.runs.folder import Run

Record = dict[str, Any]

_OLD = {"format": 1}  # among a row's settings, so that no new result is taken to be made already
_COUNTS = "lag weight strength support lift overlap repeated_share"
_HELD_OUT = (
    "lift_low lift_high documents phrase_share lift_within general supported doubts groups partial_correlation "
    "beyond_token"
)
_OF_SELECTION = "split_half_overlap split_half_overlap_m shuffled_max_strength weakest_top_strength against"
_STEMS = ("features", "edges", "probe", "eval", "intervene", "intervene-ablate", "intervene-patch", "intervene-pairs")


def converted(run: Run, pass_over: Callable[[Path], None]) -> dict[str, Any]:
    """The content of each file that the run would have in format 2."""
    found = _Converted()
    for path in _old_files(run, *_STEMS):
        try:
            record = files.read_record(path, dict)
            if record["run"] == run.identity:
                found.add(path.relative_to(run.path), record)
        except (InputError, KeyError, TypeError):
            pass_over(path)
    return dict(found.files)


def set_aside(run: Run) -> None:
    for path in _old_files(run, *_STEMS, "intervene-unfinished-*"):
        kept = run.path / "format-1" / path.relative_to(run.path)
        kept.parent.mkdir(parents=True, exist_ok=True)
        path.replace(kept)


def _old_files(run: Run, *stems: str) -> list[Path]:
    """The run's own selection comes last, so that it has the last word."""
    patterns = [f"{folder}{stem}.json" for folder in ("selections/*/", "") for stem in stems]
    found = (path.relative_to(run.path) for pattern in patterns for path in sorted(run.path.glob(pattern)))
    return [files.inside(run.path, str(path)) for path in found]


class _Converted:
    def __init__(self) -> None:
        self.files: dict[str, Any] = defaultdict(list)

    def add(self, file: Path, record: Record) -> None:
        if file.stem == "features":
            for card in record["features"]:
                self._row("features/cards", str(card["id"]), {}, card)
            return
        result, settings = record.get("result", record), record.get("settings", {}) | _OLD
        edges = result["edges"] + result.get("further", [])
        for edge in edges:
            files.as_record(edge, Edge, file)
            sound = "repeated_share" in edge  # the first release counted repeated passages
            marks = {} if sound else {"needs_retest": ["eval"]}
            self._row("evidence/counts", _key(edge), {} if sound else _OLD, _some(edge, _COUNTS) | marks)
        if file.stem == "edges":
            selection = {"keys": list(map(_key, edges)), "options": record["selection"], "version": "0.1.0"}
            self.files[file.with_name("selection.json").as_posix()] = selection
        elif file.stem == "probe":
            self._probe(result, edges, settings)
        elif file.stem == "eval":
            self._eval(result, settings)
        else:
            self._tests(result, settings)

    def _row(self, table: str, key: str, settings: Record, values: Record) -> None:
        self.files[f"{table}.json"].append({"key": key, "made_with": settings, "values": values})

    def _probe(self, result: Record, edges: list[Record], settings: Record) -> None:
        # A later probe could keep an earlier one's passages, and nothing recorded which those were.
        origin = "text that an earlier release probed"
        for edge in edges:
            # The first release also stored passages twice, and ones that speak against a negative edge.
            shown = [one for one in edge["examples"] if edge["weight"] >= 0 or one["target_activation"] <= 0]
            examples = [one | {"origin": origin} for one in shown]
            self._row("evidence/passages", _key(edge), settings, {"examples": examples})
        cards = self.files["features/cards.json"]
        for feature in result["features"]:
            name = str(feature["id"])
            self._row("work/probed", name, settings, feature)
            card = _some(feature, "id fired label top_tokens contexts")
            cards.insert(0, {"key": name, "made_with": _OLD, "values": card})  # a real card goes over it
        figures = _some(result, "prompts threshold text tokens_per_second")
        if figures["text"].startswith("the store "):
            figures["text"] = f"the store {Path(result['text'].removeprefix('the store ')).name}"
        self._row("work/figures", "probe", settings, figures)

    def _eval(self, result: Record, settings: Record) -> None:
        for edge in result["edges"]:
            marked = edge["weight"] < 0 and (edge.get("supported") or edge["beyond_token"])
            marks = {"needs_retest": ["eval"]} if marked or "supported" not in edge else {}
            self._row("evidence/held-out", _key(edge), settings, _some(edge, _HELD_OUT) | marks)
            if result["against"]:
                recurs = {"recurs": edge["recurs"], "compared_runs": len(result["against"])}
                self._row("evidence/recurrence", _key(edge), settings, recurs)
        own = _some(result, _OF_SELECTION)
        scores = {name: value for name, value in result.items() if name not in {*own, "edges", "direction"}}
        if (recovered := scores.pop("ce_recovered")) is not None:
            self._row("work/figures", "splicing", settings, {"ce_recovered": recovered})
        self._row("work/figures", "scores", settings, scores)
        selection = files.fingerprint(list(map(_key, result["edges"])))
        self._row("work/figures", f"{selection} against", settings, {"against": own.pop("against")})
        self._row("work/figures", selection, settings, own)

    def _tests(self, result: Record, settings: Record) -> None:
        for edge in result["edges"]:
            tests = edge.get("tests", {})
            if "mode" in result:
                tests = {mode: test for mode, test in tests.items() if mode == result["mode"]}
            elif edge["verdict"] and not tests:  # steering was once the only mode
                tests = {"steer": _some(edge, " ".join(one.name for one in fields(CausalTest)))}
            for mode, test in tests.items():
                test = test | {"mode": mode, "error_rate": result.get("error_rate")}
                self._row(f"evidence/{mode}", _key(edge), settings, {"tests": {mode: test}, "needs_retest": [mode]})


def _key(edge: Record) -> str:
    lags = lags_name(edge.get("lag_low") or edge["lag"], edge.get("lag_high") or edge["lag"])
    return f"{edge['source']}:{edge['target']}:{lags}"


def _some(record: Record, names: str) -> Record:
    return {name: record[name] for name in names.split() if name in record}
