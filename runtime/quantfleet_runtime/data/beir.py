"""BEIR's layout: corpus.jsonl, queries.jsonl, and qrels/SPLIT.tsv, which says what answers what."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from quantfleet_runtime.data import cells, layout
from quantfleet_runtime.data.formats import format_of, open_table
from quantfleet_runtime.data.queries import Queries, Query
from quantfleet_runtime.data.repeats import identity
from quantfleet_runtime.data.sampling import Reservoir, sampling_key
from quantfleet_runtime.data.scan import Skipped
from quantfleet_runtime.data.slices import EMPTY, slice_columns, slice_value
from quantfleet_runtime.data.table import Reading, Row, Table, Unreadable, first_named, listed, simplified
from quantfleet_runtime.sources.fetching import Files

_PART = re.compile(r"(?P<root>(?:.*?/)??)(?P<kind>corpus|queries|qrels)(?:[-_.][^/]*|/[^/]+)", re.IGNORECASE)
_KINDS = ("corpus", "queries", "qrels")

_ID = ("id", "docid", "corpusid", "queryid", "qid", "pid")
_QRELS = {
    "query-id": ("queryid", "qid", "query"),
    "corpus-id": ("corpusid", "docid", "passageid", "pid"),
    "score": ("score", "relevance", "rel", "label"),
}


@dataclass(frozen=True)
class Layout:
    corpus: list[str]
    queries: list[str]
    qrels: list[str]


def find_layout(reading: Reading, names: Sequence[str]) -> Layout | None:
    roots: dict[str, dict[str, list[str]]] = {}
    for name in names:
        if format_of(name) and (part := _PART.fullmatch(name)):
            roots.setdefault(part["root"], {}).setdefault(part["kind"].lower(), []).append(name)
    whole = {root.rstrip("/"): kinds for root, kinds in roots.items() if len(kinds) == len(_KINDS)}
    config = reading.source.config
    # One of its parts by itself is plain text.
    if not whole or {config, reading.source.split} & set(_KINDS):
        return None
    chosen = [root for root in whole if config in (None, posixpath.basename(root))]
    if len(chosen) != 1:
        fix = (
            f"set config to one of {listed(map(posixpath.basename, whole))}"
            if any(whole)
            else "remove config"
        )
        raise reading.invalid(f"{reading.request.uri} holds {len(whole)} BEIR data sets; {fix}")
    return Layout(*(whole[chosen[0]][kind] for kind in _KINDS))


def read_beir(reading: Reading, files: Files, found: Layout, count: int, seed: int) -> Queries:
    if written := reading.source.columns.as_written():
        raise reading.invalid(f"columns.{next(iter(written))} does not apply to BEIR's layout; remove it")
    split = layout.split_of_tables(reading, found.qrels)
    if split is None:
        raise layout.no_such_split(reading, found.qrels)
    layout.require_one_table(reading, split)
    reader = _Reader(reading, files)
    judged = reader.judgements(split)
    sampled = reader.queries(found.queries, judged, count, seed)
    wanted = {name for query in sampled for name in query.grades}
    passages, is_all = reader.passages(found.corpus, wanted, count, seed)

    lost, judgements = Skipped(), sum(len(query.grades) for query in sampled)
    for query in sampled:
        for name in sorted(query.grades.keys() - passages.keys()):
            lost.add(query.origin, f'its passage "{name}" is not in the corpus')
            del query.grades[name]
    reader.count(lost, judgements, "judgements of the sampled queries")
    return Queries(
        [query for query in sampled if query.grades],
        passages,
        all_passages=is_all,
        rows=len(judged),
        skipped=reader.skipped,
        columns=reader.columns,
    )


class _Reader:
    def __init__(self, reading: Reading, files: Files) -> None:
        self._reading, self._files = reading, files
        self.skipped = Skipped()
        self.columns: list[str] = []
        """Those of the queries."""

    def count(self, skipped: Skipped, examined: int, what: str) -> None:
        skipped.refuse_if_many(self._reading, examined, what)
        self.skipped += skipped

    def _tables(self, names: Sequence[str], *, formatted: bool = True) -> Iterator[Table]:
        """The manifest's `format` is that of the texts, which the judgements seldom share."""
        # So that the reader of CSV knows a header when it sees one.
        reading = replace(self._reading, slices=[*_ID, *(n for names in _QRELS.values() for n in names)])
        if not formatted:
            reading = reading.with_source(format=None)
        tables = (open_table(reading, name, path) for name, path in self._files.get(names).items())
        return (table for table in tables if not table.is_empty())

    def _column(self, table: Table, usual: str, names: Sequence[str]) -> str:
        if found := first_named(table.columns, names):
            return found
        raise self._reading.invalid(
            f'{table.name} has no column "{usual}" (it has: {listed(table.columns)}); name it as BEIR does'
        )

    def judgements(self, names: Sequence[str]) -> dict[str, dict[str, float]]:
        judged: dict[str, dict[str, float]] = {}
        skipped, rows = Skipped(), 0
        for table in self._tables(names, formatted=False):
            if not table.named and len(table.columns) in (3, 4):  # TREC's have an unused second column.
                query, passage, score = table.columns[0], *table.columns[-2:]
            else:
                query, passage, score = (self._column(table, *entry) for entry in _QRELS.items())
            for place, row in table.rows([query, passage, score]):
                rows += 1
                try:
                    row = _readable(row)
                    if (grade := cells.number(row.get(score))) is None:
                        raise Unreadable(f'column "{score}" is not a number')
                    ids = _id(row, query), _id(row, passage)
                except Unreadable as problem:
                    skipped.add(table.origin(place), str(problem))
                else:
                    judged.setdefault(ids[0], {})[ids[1]] = max(grade, 0.0)
        self.count(skipped, rows, "judgements")
        if not judged:
            raise self._reading.invalid(f"{listed(names)} has no rows; set split to one that has")
        return judged

    def _texts(self, names: Sequence[str], what: str) -> Iterator[tuple[str, str, Table, int | str, Row]]:
        skipped, rows = Skipped(), 0
        for table in self._tables(names):
            key, body = self._column(table, "_id", _ID), self._column(table, "text", ("text", "query"))
            # BEIR puts a passage's title before its text.
            parts = [*(c for c in table.columns if simplified(c) == "title" and what == "passages"), body]
            for place, row in table.rows(table.columns):
                rows += 1
                try:
                    row = _readable(row)
                    text = " ".join(text for part in parts for text in _text(row.get(part)))
                    name = _id(row, key)
                    if not text:
                        raise Unreadable(f'column "{body}" is empty')
                except Unreadable as problem:
                    skipped.add(table.origin(place), str(problem))
                else:
                    yield name, text, table, place, row
        self.count(skipped, rows, what)

    def queries(
        self, names: Sequence[str], judged: dict[str, dict[str, float]], count: int, seed: int
    ) -> list[Query]:
        sampled: Reservoir[Query] = Reservoir(count)
        missing = set(judged)
        for name, text, table, place, row in self._texts(names, "queries"):
            if name in judged:
                missing.discard(name)
                self.columns = list(table.columns)
                columns = slice_columns(self._reading, table.columns)
                slices = {wanted: slice_value(row.get(column)) for wanted, column in columns.items()}
                key = sampling_key(identity({"text": text}), seed)
                if query := sampled.offer(key, Query(text, table.origin(place), slices)):
                    query.grades |= {p: max(g, query.grades.get(p, 0.0)) for p, g in judged[name].items()}
        lost = Skipped()
        for name in sorted(missing):
            lost.add(f'the query "{name}"', f"it is not in {names[0]}")
        self.count(lost, len(judged), "judged queries")
        return sampled.in_order()

    def passages(
        self, names: Sequence[str], wanted: set[str], count: int, seed: int
    ) -> tuple[dict[str, str], bool]:
        """The wanted ones and `count` others, and whether that is all of them."""
        kept: dict[str, str] = {}
        others: Reservoir[tuple[str, str]] = Reservoir(count)
        for name, text, *_ in self._texts(names, "passages"):
            if name in wanted:
                kept[name] = text
            else:
                others.offer(sampling_key(name, seed), (name, text))
        return kept | dict(others.in_order()), not others.overflowed


def _readable(row: Row | Unreadable) -> Row:
    if isinstance(row, Unreadable):
        raise row
    return row


def _text(cell: object) -> list[str]:
    try:
        return [cells.text(cell)]
    except Unreadable:
        return []


def _id(row: Row, column: str) -> str:
    """The same for 7, 7.0 and "7"."""
    if (name := slice_value(row.get(column))) == EMPTY:
        raise Unreadable(f'column "{column}" is empty')
    return name
