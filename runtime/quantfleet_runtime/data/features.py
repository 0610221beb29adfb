"""A table's columns as the inputs of a model of tensors, such as a scikit-learn estimator."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.data import cells
from quantfleet_runtime.data.classes import NOT_AVAILABLE, ClassNames
from quantfleet_runtime.data.columns import is_bookkeeping, is_label_name, mention_guess, mention_no_label
from quantfleet_runtime.data.slices import slice_columns
from quantfleet_runtime.data.table import Reading, Row, Table, Unreadable, is_blank, listed, simplified

_LABELS = ("label", "labels", "target")
"""Unlike "y" or "category", these never name a feature."""
_TRUTHS = {"true": 1, "false": 0}
_NEGATIVE = re.compile(r"^\(([\d.,]+)\)$|^([\d.,]+)-$")
"""As accountants write it."""
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
"""Its mark could be a decimal one, or separate thousands."""
_DECIMAL = re.compile(r"[-+]?[\d.,' ]*?([.,])(\d{1,2}|\d{4,})|[-+]?0([.,])\d+")


def as_tensors(reading: Reading, table: Table) -> Table:
    """With a column of one-row tensors for each input, and the label's column under its usual name."""
    if table.is_empty():
        return table
    if unused := sorted(reading.source.columns.as_written().keys() - {"features", "label"}):
        raise reading.invalid(
            f"columns.{unused[0]} does not apply to a model of tensors; use columns.features"
        )
    written = reading.source.columns.label
    inputs, label = _layout(reading, table, written and _column(reading, table, "label", written))
    kept = {c: c for c in table.columns if simplified(c) == "split"}
    kept |= {c: c for c in slice_columns(reading, table.columns).values()}
    # First, so that it is the one that is taken for the label.
    kept = ({written or "label": label} if label else {}) | kept
    kept = {name: column for name, column in kept.items() if name not in inputs}
    features = [column for columns in inputs.values() for column in columns]
    numbers = _Numbers(reading, table, features)

    def with_tensors(row: Row) -> Row:
        tensors = {s.name: _tensor(s, inputs[s.name], row, numbers) for s in reading.needs.features}
        return {name: row.get(column) for name, column in kept.items()} | tensors

    names = {name: table.class_names[column] for name, column in kept.items() if column in table.class_names}
    converted = table.converted(with_tensors, [*features, *kept.values()])
    return replace(converted, columns=[*inputs, *kept], class_names=names)


def _column(reading: Reading, table: Table, field: str, name: str) -> str:
    if found := _named(table.columns, name):
        return found
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1]
    raise reading.invalid(
        f'{table.name} has no column "{name}" (it has: {listed(table.columns)}); correct columns.{field}'
    )


def _named(columns: Sequence[str], name: str) -> str | None:
    loose = [column for column in columns if simplified(column) == simplified(name)]
    return name if name in columns else loose[0] if len(loose) == 1 else None


def _width(spec: TensorSpec) -> int:
    """-1 where any number of features goes."""
    return spec.shape[1] if len(spec.shape) > 1 else 1


def _layout(reading: Reading, table: Table, label: str | None) -> tuple[dict[str, list[str]], str | None]:
    """Each input's columns, and the label's."""
    specs, written = reading.needs.features, reading.source.columns.features
    own = {spec.name: _own_column(table, spec) for spec in specs}
    if not written and all(own.values()):
        inputs = {name: [column] for name, column in own.items() if column}
        others = [c for c in table.columns if c not in own.values() and not is_bookkeeping(c)]
        return inputs, label or _label(reading, table, others)
    if written:
        features = [_column(reading, table, "features", name) for name in written]
        others = [c for c in table.columns if c not in features and not is_bookkeeping(c)]
        label = label or _label(reading, table, others)
    elif len(specs) > 1:
        missing = next(name for name, column in own.items() if not column)
        raise reading.invalid(
            f'{table.name} has no column for the input "{missing}" (it has: {listed(table.columns)}); name '
            f"the columns after the model's inputs ({listed(own)}), or list them in that order in "
            "columns.features"
        )
    else:
        features, label = _in_order(reading, table, specs[0], label)
    widths = [len(features) if len(specs) == 1 and _width(s) < 0 else _width(s) for s in specs]
    if sum(widths) != len(features) or min(widths) < 1:
        raise reading.invalid(
            f"the model takes {sum(widths)} features, and {'columns.features' if written else table.name} "
            f"has {len(features)} ({listed(features)}); list them in columns.features, in the order that "
            "the model was trained on, and name the label in columns.label"
        )
    rest = iter(features)
    return {s.name: [next(rest) for _ in range(width)] for s, width in zip(specs, widths, strict=True)}, label


def _own_column(table: Table, spec: TensorSpec) -> str | None:
    """The one with the input's name, if it can hold all of its values. "x" may be one feature of "X"."""
    column = _named(table.columns, spec.name)
    if column is None or _width(spec) == 1:
        return column
    return column if any(isinstance(cells.structured(v), list) for v in table.values(column)) else None


def _in_order(
    reading: Reading, table: Table, spec: TensorSpec, label: str | None
) -> tuple[list[str], str | None]:
    """A graph does not know the names of its features, so they are the table's columns as they stand."""
    width, free = _width(spec), [c for c in table.columns if c != label and not is_bookkeeping(c)]
    label = label or next((c for c in free if simplified(c) in _LABELS), None)
    features = free = [c for c in free if c != label]
    if len(features) > width and spec.dtype != "object":
        features = [c for c in free if not _holds_words(table, c)]
    slices = set(slice_columns(reading, features).values())
    # Slices may be features too, so they are left out only if the others suffice.
    if len(features) - len(slices) >= width:
        features = [c for c in features if c not in slices]
    if label is None and len(free) > width:
        spare = free if len(features) > width else [c for c in free if c not in features]
        label = _label(reading, table, spare, last_resort=len(features) <= width + 1)
    features = [c for c in features if c != label]
    if table.named and len(features) > 1:
        reading.warn(
            f"the model does not name its features, so it gets the columns {listed(features, 5)} in that "
            "order; set columns.features to confirm or change it"
        )
    return features, label


def _holds_words(table: Table, column: str) -> bool:
    texts = [value for value in table.values(column) if isinstance(value, str)]
    no_words = ("", *_TRUTHS, *NOT_AVAILABLE)
    values = (cells.structured(text) for text in texts if text.strip().lower() not in no_words)
    return sum(isinstance(v, str) and cells.number(v) is None for v in values) * 2 > len(table.values(column))


def _label(reading: Reading, table: Table, others: list[str], *, last_resort: bool = True) -> str | None:
    """By its name, or else as the only column that holds nothing but the model's classes."""
    named = [c for c in others if simplified(c) in _LABELS] or [c for c in others if is_label_name(c)]
    if len(named) == 1:
        return named[0]
    model = ClassNames(reading.needs.classes)
    fitting = [
        column
        for column in (others if last_resort else ())
        if (values := table.values(column)) and all(model.find(str(value).strip()) for value in values)
    ]
    if len(fitting) == 1:
        mention_guess(reading, table, fitting[0])
        return fitting[0]
    mention_no_label(reading, table, others)
    return None


class _Numbers:
    """Reads "1,234" and "1.234" as the table's other numbers show that they are meant."""

    def __init__(self, reading: Reading, table: Table, columns: Sequence[str]) -> None:
        self._reading, self._table, self._columns = reading, table, columns
        self.takes_missing = reading.needs.takes_missing

    @cached_property
    def _decimal_mark(self) -> str | None:
        for _, row in self._table.rows(self._columns):
            for column in () if isinstance(row, Unreadable) else self._columns:
                cell = row.get(column)  # type: ignore[union-attr]
                if isinstance(cell, str) and (match := _DECIMAL.fullmatch(cell.strip())):
                    return match[1] or match[3]
        return None

    def read(self, column: str, cell: Any) -> int | float:
        if isinstance(cell, str):
            cell = _NEGATIVE.sub(r"-\1\2", cell.strip())
            if either := _EITHER.fullmatch(cell):
                if either[1] == "," and not self._decimal_mark:
                    raise self._reading.invalid(
                        f'"{cell}" in the column "{column}" of {self._table.name} could have a decimal comma '
                        "or a thousands separator; save the numbers with a decimal point and no grouping"
                    )
                if either[1] != (self._decimal_mark or "."):
                    cell = cell.replace(either[1], "")
            cell = _TRUTHS.get(cell.lower(), cell)
        if isinstance(cell, str | int):
            with suppress(ValueError):
                return int(cell)  # A float would round a long one.
        if (value := cells.number(float(cell) if isinstance(cell, Decimal) else cell)) is None:
            if self.takes_missing and (is_blank(cell) or str(cell).lower() in NOT_AVAILABLE):
                return np.nan
            raise Unreadable("is empty" if is_blank(cell) else f'is "{str(cell)[:40]}", not a number')
        return value


def _tensor(spec: TensorSpec, columns: Sequence[str], row: Row, numbers: _Numbers) -> NDArray[Any]:
    values: list[Any] = []
    for column in columns:
        cell = row.get(column)
        try:
            if spec.dtype == "object":
                values.append("" if numbers.takes_missing and is_blank(cell) else cells.text(cell))
            else:
                cell = cells.structured(cell)
                values += [numbers.read(column, one) for one in (cell if isinstance(cell, list) else [cell])]
        except Unreadable as problem:
            raise Unreadable(f'column "{column}" {problem}') from None
    tensor = _typed(values, spec)
    return tensor[None] if len(spec.shape) > 1 else tensor


def _typed(values: list[Any], spec: TensorSpec) -> NDArray[Any]:
    if spec.dtype == "object":
        return np.array(values, str)
    with suppress(OverflowError, ValueError), np.errstate(over="ignore"):
        tensor = np.array(values, spec.dtype)
        if not np.isinf(tensor).any() if tensor.dtype.kind == "f" else tensor.tolist() == values:
            return tensor
    raise Unreadable(f'the input "{spec.name}" takes {spec.dtype} numbers, not {listed(values, 4)}')
