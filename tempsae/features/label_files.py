"""Names for features: a user's own, in JSON, YAML or CSV, or Neuronpedia's explanations."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.graph.keys import Nodes
from tempsae.settings.base import Location
from tempsae.text import records, streams, tables
from tempsae.text.json_records import read_json

# Where it was written, the id, and the label.
_Entry = tuple[str, str, Any]

_ID = re.compile(r"(\d{1,18})(\.00?)?")  # a data frame may save 12 as 12.0, but 1.000 may be a thousand
_SAVE_AS_UTF8 = "Save it as UTF-8."
_DUMP = re.compile(r".*\.(jsonl|ndjson|gz|zst)", re.IGNORECASE)
_RECORDS = re.compile(r"""\s*(\[\s*\{|\{\s*"(id|modelId|layer|index|description)")""")


def read_labels(
    location: Location | None, features: int, neuronpedia: str | None = None, nodes: Nodes | None = None
) -> dict[int, str]:
    """Feature id -> label. An empty label is left out, so that the automatic one stands.

    `neuronpedia` is the MODEL/LAYER of the run's SAE, where that is known. In a circuit, ids are names of its `nodes`.
    """
    if location is None:
        return {}
    path = Path(location)
    try:
        entries = list(_entries(path, neuronpedia))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Check --labels.") from error

    labels: dict[int, str] = {}
    for where, key, label in entries:
        if nodes and None not in nodes.sizes:
            try:
                key = str(nodes.number(key.strip()))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
        if not (match := _ID.fullmatch(key.strip())) or (feature := int(match[1])) >= features:
            raise InputError(
                f"{where}: {key[:40]!r} is not a feature of this run, whose ids go from 0 to {features - 1}. "
                "Correct it, or check that the labels were made for this run."
            )
        if feature in labels:
            raise InputError(f"{where}: feature {feature} is labelled twice. Keep one label.")
        if not isinstance(label, str | None):
            raise InputError(f"{where}: the label of feature {feature} is not text. Put it in quotes.")
        labels[feature] = (label or "").strip().encode(errors="backslashreplace").decode()
    labels = {feature: label for feature, label in labels.items() if label}
    if not labels:
        progress.warn(f"{path} holds no labels, so the automatic ones are used.")
    return labels


def _entries(path: Path, neuronpedia: str | None) -> Iterator[_Entry]:
    if path.is_dir():
        return _explanations(
            sorted(file for file in path.glob("[!.]*") if _DUMP.fullmatch(file.name)), path, neuronpedia
        )
    if _DUMP.fullmatch(path.name):
        return _explanations([path], path, neuronpedia)
    readers = {".json": _json, ".yaml": _yaml, ".yml": _yaml, ".csv": _table, ".tsv": _table}
    if path.suffix.lower() not in readers:
        raise InputError(
            f"{path} is not a labels file: its name must end in {', '.join(readers)}, .jsonl or .jsonl.gz."
        )
    with path.open("rb") as file:
        text = "".join(streams.lines(streams.ByteStream(file), str(path), None, _SAVE_AS_UTF8))
    if path.suffix.lower() == ".json" and _RECORDS.match(text):
        return _explanations([path], path, neuronpedia)
    return readers[path.suffix.lower()](text, str(path))


def _dumped(path: Path) -> records.Records:
    with path.open("rb") as file, streams.decompressed(file, str(path)) as stream:
        lines = streams.lines(stream, str(path), None, _SAVE_AS_UTF8)
        yield from read_json(lines, streams.head(stream, None), "description", str(path))


def _explanations(files: list[Path], path: Path, wanted: str | None) -> Iterator[_Entry]:
    """Each feature's first explanation in a Neuronpedia dump. Features of one SAE say nothing about another's."""
    saes: dict[str, dict[str, _Entry]] = {}
    for file in files:
        for where, record in _dumped(file):
            if lacking := [key for key in ("modelId", "layer", "index", "description") if key not in record]:
                raise InputError(
                    f"{where}: this is not a Neuronpedia explanation, since it lacks {', '.join(lacking)}. "
                    'Write labels of your own in a .json file, as {"12": "a label"}.'
                )
            found = saes.setdefault(f"{record['modelId']}/{record['layer']}", {})
            if str(record["description"] or "").strip():
                found.setdefault(str(record["index"]), (where, str(record["index"]), record["description"]))
    listed = ", ".join(repr(name[:80]) for name in list(saes)[:4]) + (", ..." if len(saes) > 4 else "")
    if wanted and saes and wanted not in saes:
        raise InputError(f"{path} explains {listed}, but this run's SAE is {wanted!r}. Give that SAE's explanations.")
    if not wanted and len(saes) > 1:
        raise InputError(f"{path} mixes the explanations of {len(saes)} SAEs: {listed}. Keep only this run's.")
    if saes and not wanted:
        progress.warn(f"{path} explains {listed}. The run names no Neuronpedia SAE, so check that it uses that one.")
    if len(saes) > 1:
        progress.warn(f"{path} explains {listed}. Only the explanations of {wanted!r} are used.")
    if saes:
        yield from saes[wanted or next(iter(saes))].values()


def _json(text: str, name: str) -> Iterator[_Entry]:
    try:  # objects as tuples of pairs, since a dict would hide a repeated id
        pairs = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f'{name} is not valid JSON ({error}). Write it as {{"12": "a label"}}.') from error
    if not isinstance(pairs, tuple):
        raise InputError(f'{name} does not map ids to labels. Write it as {{"12": "a label"}}.')
    return ((name, key, label) for key, label in pairs)


def _yaml(text: str, name: str) -> Iterator[_Entry]:
    """From the parsed nodes, so that the labels `no` and `1.10` stay as they were typed."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{name} is not valid YAML ({cause}). Put each label in quotes.") from error
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{name} does not map ids to labels. Write each line as `12: a label`.")
    for key, label in root.value:
        empty = label.tag.endswith(":null")
        shown = key.value if isinstance(key, yaml.ScalarNode) else "[...]"
        typed = text[label.start_mark.index : label.end_mark.index]
        value = None if empty else label.value
        if typed.startswith(("!", "&")) and isinstance(label, yaml.ScalarNode):  # YAML takes these for a tag or anchor
            value = typed
        yield f"{name}, line {key.start_mark.line + 1}", shown, value


def _table(text: str, name: str) -> Iterator[_Entry]:
    lines = io.StringIO(text).readlines()
    for header in tables.headers(lines, "id", "label"):
        columns = [*records.matches("id", header.names), *records.matches("label", header.names)]
        if [column.lower() for column in columns] == ["id", "label"]:
            break
    else:
        raise InputError(f"{name} has no header with one `id` and one `label` column. Begin it with `id,label`.")
    for where, row in tables.rows(iter(lines[header.line :]), header, name):
        cells = dict(zip(header.names, row, strict=False))
        if row != [tables.FENCE]:
            yield where, cells.get(columns[0], ""), cells.get(columns[1])
