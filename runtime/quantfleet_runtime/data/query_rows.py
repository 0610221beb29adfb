"""Rows of a query and its passage. Rows of one query are joined, and may grade their passages."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from quantfleet_runtime.core.samples import PASSAGES, DataNeeds
from quantfleet_runtime.data import cells
from quantfleet_runtime.data.columns import is_bookkeeping
from quantfleet_runtime.data.image_folders import ImageFinder
from quantfleet_runtime.data.queries import Queries, Query
from quantfleet_runtime.data.repeats import identity
from quantfleet_runtime.data.sampling import Reservoir, sampling_key
from quantfleet_runtime.data.scan import Part, Scan, Skipped
from quantfleet_runtime.data.table import Reading, Row, Table, first_named, listed, numbered, simplified

NEEDS = DataNeeds(("text", "textPair"), label="number")

_QUERY = ("query", "question", "anchor")
_PASSAGE = ("passage", "positive", "positives", "pos", "context", "document", "doc", "paragraph", "answer")
_NEGATIVE = ("negative", "negatives", "neg", "hardnegative", "hardnegatives")
_GRADE = ("relevance", "label", "score", "grade", "relevant", "isrelevant", "isselected", "rating", "rel")
_NUMBERED_NEGATIVE = re.compile(rf"({'|'.join(_NEGATIVE)})\d+")
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def names_query_and_passage(columns: Sequence[str]) -> bool:
    return all(first_named(columns, names) for names in (_QUERY, _PASSAGE))


def read_query_rows(
    reading: Reading, tables: Callable[[], Iterable[Table]], images: ImageFinder, count: int, seed: int
) -> Queries:
    def parts() -> Iterator[Part]:
        return (_part(reading, table) for table in tables() if not table.is_empty())

    # Without its grades, a passage that was judged wrong would pass for the right one.
    scan = Scan(reading.with_source(ignore_labels=False), parts, images, seed=seed, distinct=True)
    queries: Reservoir[tuple[Query, dict[str, str]]] = Reservoir(count)
    others: Reservoir[tuple[str, str]] = Reservoir(count)
    ungraded = Skipped()
    for inputs, row in scan.each():
        grade = 1.0 if scan.label_column is None else row.noted
        if grade is None:
            ungraded.add(row.origin, f'column "{scan.label_column}" holds no number')
        judged = [
            *((text, grade) for text in inputs[PASSAGES]),
            *((t, 0.0) for t in inputs.get("negatives", ())),
        ]
        slices = {name: v for name, v in row.slices.items() if first_named(scan.columns, [simplified(name)])}
        key = sampling_key(identity({"text": inputs["text"]}), seed)
        kept = queries.offer(key, (Query(inputs["text"], row.origin, slices), {}))
        for text, given in judged:
            name = identity({"text": text}).hex()[:16]
            others.offer(sampling_key(name, seed), (name, text))
            if kept and given is not None:
                kept[0].grades[name] = max(given, kept[0].grades.get(name, 0.0))
                kept[1][name] = text
    if ungraded.count:
        reading.warn(f"{ungraded.count} rows have no grade, and count as unjudged ({ungraded.examples[0]})")
    sampled = [entry for entry in queries.in_order() if entry[1]]
    return Queries(
        [query for query, _ in sampled],
        dict(others.in_order()) | {name: text for _, texts in sampled for name, text in texts.items()},
        all_passages=not others.overflowed,
        rows=scan.rows,
        skipped=scan.skipped,
        columns=list(scan.columns),
    )


def _part(reading: Reading, table: Table) -> Part:
    written, free = reading.source.columns, list(table.columns)

    def take(field: str, given: str | None, names: Sequence[str]) -> str | None:
        positions = dict(zip(numbered(len(table.columns)), table.columns, strict=True))
        found = first_named(free, [simplified(given)] if given else names) or positions.get(given or "")
        if given and found is None:
            raise reading.invalid(
                f'{table.name} has no column "{given}" (it has: {listed(table.columns)}); set columns.{field}'
            )
        free[:] = [column for column in free if column != found]
        return found

    is_bare_pair = not table.named and len(free) == 2
    query = take("text", written.text or written.question, ("1",) if is_bare_pair else _QUERY)
    passage = take("textPair", written.text_pair or written.context, free if is_bare_pair else _PASSAGE)
    if query and not passage:
        passage = take("textPair", None, ("textpair", "text"))
    elif passage and not query:
        query = take("text", None, ("text",))
    if not (query and passage):
        raise reading.invalid(
            f"{table.name} must hold a query and its passage in each row (it has: {listed(table.columns)}); "
            "set columns.text to the query's column and columns.textPair to the passage's"
        )
    inputs = {"text": query, PASSAGES: passage}
    if negatives := take("", None, _NEGATIVE):
        inputs["negatives"] = negatives
    grade = take("label", written.label, () if negatives else _GRADE)
    if unread := [column for column in free if _NUMBERED_NEGATIVE.fullmatch(simplified(column))]:
        reading.warn(f'{listed(unread, 3)} of {table.name} are not read; list them in one column, "negative"')
    if not (grade or negatives) and (doubtful := [c for c in free if _could_be_grades(table, c)]):
        reading.warn(
            f"every passage of {table.name} is taken to answer its query; if one of its other columns "
            f"({listed(doubtful)}) says which do, set columns.label"
        )
    return Part(_with_truths_as_grades(table, grade) if grade else table, inputs, grade)


def _as_grade(cell: Any) -> Any:
    return _TRUTHS.get(str(cell).strip().lower(), cell)


def _could_be_grades(table: Table, column: str) -> bool:
    grades = {cells.number(_as_grade(cell)) for cell in table.values(column)}
    return not is_bookkeeping(column) and 0 in grades and 1 < len(grades) <= 11 and None not in grades


def _with_truths_as_grades(table: Table, column: str) -> Table:
    def graded(row: Row) -> Row:
        return {**row, column: _as_grade(row[column])} if column in row else row

    return table.converted(graded)
