"""Parquet, a few rows at a time and only the columns in use."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from quantfleet_runtime.data.slices import slice_columns
from quantfleet_runtime.data.table import Reading, Rows, Table

BATCH_BYTES = 4 * 2**20


def read(reading: Reading, name: str, path: Path) -> Table:
    @contextmanager
    def opened() -> Iterator[Any]:
        try:
            # Without these two options a whole row group is read at once, and that may be the whole file.
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise reading.invalid(f"{name} is not valid Parquet ({error}); save it again") from None

    def rows(columns: Collection[str]) -> Rows:
        with opened() as file:
            number = 0
            for group in range(file.num_row_groups):
                about = file.metadata.row_group(group)
                size = max(1, min(1024, BATCH_BYTES * about.num_rows // max(1, about.total_byte_size)))
                for batch in file.iter_batches(
                    size, [group], list(dict.fromkeys(columns)), use_threads=False
                ):
                    yield from enumerate(plain(batch, slices).to_pylist(), number + 1)
                    number += batch.num_rows

    with opened() as file:
        schema = file.schema_arrow
    slices = slice_columns(reading, schema.names).values()
    return Table(name, schema.names, rows, class_names=class_names(schema.metadata or {}))


def plain(batch: Any, slices: Collection[str]) -> Any:
    """Without dates and times, some of which Python cannot represent without pandas. A slice's are text."""
    kept = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if not pyarrow.types.is_temporal(column.type):
            kept[name] = column
        elif name in slices:
            kept[name] = column.cast(pyarrow.string())
    return pyarrow.record_batch(kept) if kept else batch.select([])


def class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face's `ClassLabel` features, also within a sequence, and as "column.field" within a struct."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return dict(found for name, feature in features.items() for found in _class_labels(name, feature))
    except (KeyError, IndexError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def _class_labels(name: str, feature: Any) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):
        yield from _class_labels(name, feature[0])
    elif "_type" not in feature:
        for field, inner in feature.items():
            yield from _class_labels(f"{name}.{field}", inner)
    elif feature["_type"] == "ClassLabel":
        yield name, list(map(str, feature["names"]))
    elif "feature" in feature:
        yield from _class_labels(name, feature["feature"])
