"""A run as a graph: its selections of edges, and its tables of evidence about them. Every view reads it from here.

selection.json            the keys that `aggregate` last selected; selections/NAME/ has a named one
evidence/NAME.json        a table keyed by edge. `edges` joins them all
features/NAME.json        a table keyed by node. `cards` is one
work/NAME.json            any other table: figures of the whole run, and measurements that are not yet verdicts
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import msgspec
import numpy as np

from tempsae.artifacts import files
from tempsae.base.errors import InputError, TempsaeError
from tempsae.graph.edge import COLUMNS, MODES, Edge
from tempsae.graph.features import BY_A_MODEL, FeatureCard, Pairing, Partner
from tempsae.graph.keys import Key, Link
from tempsae.runs import integrity
from tempsae.runs.folder import Run
from tempsae.runs.results import ResultFiles
from tempsae.runs.tables import Row, Table, Values, plain
from tempsae.settings.base import Location, suggestion

PASSAGES = 5  # shown of each edge, from each text that was probed
Folder = Literal["evidence", "features", "work"]
State = Literal["current", "partial", "outdated", "missing"]


@dataclass(frozen=True)
class Selection:
    keys: list[str]  # the delayed edges and then the instantaneous ones, each in order of rank
    options: dict[str, Any]  # of `aggregate`
    version: str  # of the tempsae that ranked them
    added: list[str] = field(default_factory=list)  # the files that had been added to a circuit by then

    @property
    def identity(self) -> str:
        return files.fingerprint(self.keys)


class Graph:
    def __init__(self, run: Run, labels: Mapping[int, str] | None = None) -> None:
        """`labels` are the user's own, by node."""
        self.run, self.nodes, self.given_labels = run, run.nodes, labels or {}
        self.files = ResultFiles(run)

    @classmethod
    def to_write(cls, location: Location) -> "Graph":
        graph = cls(Run(location))
        graph.files.require_writable()
        return graph

    # Selections. The run's own has no name.

    def folder(self, name: str | None) -> str:
        return f"selections/{name}/" if name else ""

    def selection(self, name: str | None) -> Selection | None:
        def check(selection: Selection) -> None:
            for key in selection.keys:
                integrity.check_key(self.nodes, key)

        return self.files.read(f"{self.folder(name)}selection.json", Selection, check)

    def selections(self) -> dict[str | None, Selection]:
        names = [None, *(file.split("/")[1] for file in self.files.names("selections/*/selection.json"))]
        return {name: found for name in names if (found := self.selection(name))}

    def require_selection(self, name: str | None) -> None:
        if self.selection(name):
            return
        if (path := self.run.path / self.folder(name) / "selection.json").exists():
            raise InputError(f"{path} is damaged. Run `aggregate` again: the evidence of its edges is kept.")
        if name:
            known = [one for one in self.selections() if one]
            others = suggestion(name, known) if known else "It has no named ones."
            raise InputError(f"{self.run.path} has no selection {name!r}. {others} `aggregate --name` makes one.")

    def save_selection(self, name: str | None, selection: Selection, aggb: Mapping[str, np.ndarray]) -> None:
        """Both files are whole on the disk before either replaces its predecessor."""
        with self.files.writing(f"{self.folder(name)}selection.json") as path:
            final = [path.with_name("aggB.safetensors"), path]
            staged = [one.with_name(f".{one.name}{files.PARTIAL_SUFFIX}") for one in final]
            try:
                files.write_arrays(staged[0], aggb)
                files.write_json(staged[1], selection)
                for new, old in zip(staged, final, strict=True):
                    new.replace(old)
            finally:
                for new in staged:
                    new.unlink(missing_ok=True)

    # Tables.

    def table(self, name: str, folder: Folder = "evidence") -> Table:
        return Table(self.files, f"{folder}/{name}.json", partial(integrity.check_row, self.nodes, folder, name))

    def tables(self, folder: Folder = "evidence") -> dict[str, Table]:
        names = (Path(file).stem for file in self.files.names(f"{folder}/*.json"))
        return {name: self.table(name, folder) for name in names}

    @property
    def doubts(self) -> list[str]:
        """About the run as a whole."""
        saved = [row["doubt"] for row in self.table("doubts", "work").latest().values()]
        return self.run.manifest.doubts + saved + self.run.weights.doubts

    def fill(
        self, table: str, links: Sequence[Link], settings: Values, compute: Callable[[list[Link]], Iterable[Any]]
    ) -> list[Values]:
        """Each link's row of evidence. `compute` is given the links that have none yet, and returns one for each."""
        by_key = dict(zip(self.keys(links), links, strict=True))

        def rows(missing: list[str]) -> dict[str, Any]:
            found = dict(zip(missing, plain(list(compute([by_key[key] for key in missing]))), strict=True))
            for key, row in found.items():
                _check_row(table, by_key[key], row)
            return found

        return list(self.table(table).fill(by_key, settings, rows).values())

    def fill_together(
        self,
        table: str,
        links: Sequence[Link],
        settings: Values,
        compute: Callable[[], Iterable[Any]],
        passes: Callable[[Values], bool],
    ) -> list[Values]:
        """The same for tests that are corrected over all the links, for which `compute` returns every row.

        A saved row stands, unless it `passes` only because it was corrected over fewer edges than these.
        """
        keys, size, stored = self.keys(links), len(links), self.table(table)
        alike = (row for row in stored.rows if row.made_with | {"edges": size} == plain(settings) | {"edges": size})
        rows = {row.key: row for row in sorted(alike, key=lambda row: row.made_with.get("edges", 0))}
        doubtful = {key for key, row in rows.items() if row.made_with.get("edges", 0) < size and passes(row.values)}
        if any(key not in rows or key in doubtful for key in keys):
            for key, values in zip(keys, plain(list(compute())), strict=True):
                if key not in rows or (key in doubtful and not passes(values)):
                    rows[key] = Row(key, plain(settings) | {"edges": size}, values)
        stored.put([rows[key] for key in keys])
        return [rows[key].values for key in keys]

    def state(self, tables: Sequence[str], links: Sequence[Link]) -> State:
        """How far any one of these tables covers the links."""
        keys, found = self.keys(links), [self.table(name).latest() for name in tables]
        rows = [[table[key] for table in found if key in table] for key in keys]
        if any(own and all(row.get("needs_retest") for row in own) for own in rows):
            return "outdated"
        return "current" if all(rows) else "partial" if any(rows) else "missing"

    # Edges and nodes.

    def keys(self, links: Iterable[Link]) -> list[str]:
        return [self.nodes.key_name(link.key) for link in links]

    def known_keys(self, name: str | None = None) -> list[str]:
        """Of the edges that are selected or were tested in the model, those of the selection `name` first."""
        selections = sorted(self.selections().items(), key=lambda item: item[0] != name)
        tested = [key for mode in MODES for key in self.table(mode).latest()]
        return list(dict.fromkeys([key for _, selection in selections for key in selection.keys] + tested))

    def links(self, keys: Iterable[str]) -> list[Link]:
        return self.run.weights.links([self.nodes.key(key) for key in keys])

    def edges(self, links: Sequence[Link], more: Sequence[Values] = ()) -> list[Edge]:
        """Each link with its labels and its latest row of every table. `more` has rows that go over those."""
        tables = self.tables()
        passages = tables.pop("passages", None)
        latest = [table.latest() for table in tables.values()] + [_passages(passages) if passages else {}]
        edges, weighed = [], self._weighed(links)
        for number, (link, key) in enumerate(zip(links, self.keys(links), strict=True)):
            values = vars(link) | _joined(table.get(key, {}) for table in latest) | weighed[link.key]
            values |= plain(more[number]) if more else {}
            for end, node in (("source", link.source), ("target", link.target)):
                values[f"{end}_layer"], values[end] = self.nodes.place(node)
                values[f"{end}_label"] = self.label(node)
                values[f"{end}_label_by"] = self.card(node).label_by
            values["extra"] = {name: value for name, value in values.items() if name not in COLUMNS}
            edges.append(files.as_record(values, Edge, self.run.path / "evidence"))
        return edges

    def _weighed(self, links: Sequence[Link]) -> dict[Key, Values]:
        """What the weights say of each link, besides its own weight."""
        weights = self.run.weights
        found: dict[Key, Values] = {link.key: {"weighed": weights.was_weighed(*link.key[:2])} for link in links}
        delayed = [key for key, values in found.items() if key.lag_high and values["weighed"]]
        if delayed and weights.response:
            for key, total in zip(delayed, weights.response.totals(delayed), strict=True):
                found[key]["total_effect"] = total
        return found

    @cached_property
    def _pairings(self) -> list[Pairing]:
        saved = self.table("pairings", "work").latest().get("features", {})
        return files.as_record(saved.get("counterparts", []), list[Pairing], self.run.path / "work")

    @cached_property
    def cards(self) -> dict[int, FeatureCard]:
        """Empty until `probe` has run."""
        tables = [table.latest() for table in self.tables("features").values()]
        cards = {}
        for name in self.table("cards", "features").latest():
            values = {column: value for table in tables for column, value in table.get(name, {}).items()}
            cards[self.nodes.number(name)] = files.as_record(values, FeatureCard, self.run.path / "features")
        return cards

    def card(self, node: int) -> FeatureCard:
        layer, feature = self.nodes.place(node)
        card = self.cards.get(node) or FeatureCard(feature, int(self.run.count[node]), layer=layer)
        return replace(
            card,
            label=self.given_labels.get(node) or card.label,
            label_by=None if node in self.given_labels else card.label_by,
            weighed=self.run.weights.is_target(node),
            unexplained=self.run.weights.unexplained(node),
            partners=[
                Partner(one.run, one.partners[node], one.correlations[node], one.outdated) for one in self._pairings
            ],
        )

    def label(self, node: int) -> str | None:
        """For use away from its card, so one that a model wrote is marked. No clipping loses a mark at the start."""
        if given := self.given_labels.get(node):
            return given
        card = self.cards.get(node)
        if card and card.label and card.label_by:
            return BY_A_MODEL + card.label
        return card.label if card else None

    def not_weighed(self, node: int) -> str | None:
        """If a circuit did not weigh this node's sources, a sentence that says how to."""
        if self.run.weights.is_target(node) is not False:
            return None
        name = self.nodes.name(node)
        call = f"tempsae circuit RUNS --target {name} --out {self.run.path}"
        return f"The sources of {name} were not weighed. `{call}` adds them, where RUNS are those that it joins."

    def link_to_neuronpedia(self, node: int) -> str | None:
        """The SAE's own files supply the path, so it is quoted."""
        layer, feature = self.nodes.place(node)
        if not (page := self.run.blocks[layer].neuronpedia):
            return None
        return f"https://www.neuronpedia.org/{quote(str(page), errors='replace')}/{feature}"


def _check_row(table: str, link: Link, row: Values) -> None:
    """Refuse to save what would change an edge's weight, or could not be joined."""
    if taken := row.keys() & vars(link).keys():
        raise TempsaeError(f"The table {table} has a column {min(taken)}, which every edge has already. Rename it.")
    try:
        msgspec.convert(vars(link) | row, Edge)
    except msgspec.ValidationError as error:
        raise TempsaeError(f"The table {table} has one of Edge's columns, with another type: {error}.") from error


def _joined(rows: Iterable[Values]) -> Values:
    """Lists and mappings add up over the tables, as doubts and the tests of different modes do."""
    values: Values = {}
    for row in rows:
        for name, value in row.items():
            if name in values and isinstance(value, list | dict):
                value = values[name] + value if isinstance(value, list) else values[name] | value
            values[name] = value
    return values


def _passages(table: Table) -> dict[str, Values]:
    """Each edge's examples, the newest first. A probe of little text hides none that an earlier one found."""
    found: dict[str, list[Values]] = {}
    seen: dict[tuple[str, ...], set[str]] = {}
    for row in reversed(table.rows):
        shown = found.setdefault(row.key, [])
        for example in row.values["examples"]:
            texts = seen.setdefault((row.key, example.get("origin", ""), str(row.made_with.get("data"))), set())
            if len(texts) < PASSAGES and example["text"] not in texts:
                texts.add(example["text"])
                shown.append(example)
    return {key: {"examples": examples} for key, examples in found.items()}
