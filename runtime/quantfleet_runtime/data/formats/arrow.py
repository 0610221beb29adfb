"""Arrow's stream format, which Hugging Face's `save_to_disk` writes, and its file format, or Feather."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc

from quantfleet_runtime.data.formats.parquet import BATCH_BYTES, class_names, plain
from quantfleet_runtime.data.slices import slice_columns
from quantfleet_runtime.data.table import Reading, Rows, Table


def read(reading: Reading, name: str, path: Path) -> Table:
    @contextmanager
    def opened() -> Iterator[tuple[Any, Iterator[Any]]]:
        try:
            with pyarrow.OSFile(str(path)) as source:
                is_file = source.read(6) == b"ARROW1"
                source.seek(0)
                if is_file:
                    file = pyarrow.ipc.open_file(source)
                    yield file.schema, map(file.get_batch, range(file.num_record_batches))
                else:
                    stream = pyarrow.ipc.open_stream(source)
                    yield stream.schema, iter(stream)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise reading.invalid(f"{name} is not valid Arrow ({error}); save it again") from None

    def rows(columns: Collection[str]) -> Rows:
        with opened() as (_, batches):
            number = 0
            for whole in batches:
                batch = plain(whole.select(list(dict.fromkeys(columns))), slices)
                batch.validate(full=True)  # Unlike Parquet's, its offsets are used as they are stored.
                size = max(1, min(1024, BATCH_BYTES * batch.num_rows // max(1, batch.nbytes)))
                for start in range(0, batch.num_rows, size):
                    yield from enumerate(batch.slice(start, size).to_pylist(), number + start + 1)
                number += batch.num_rows

    with opened() as (schema, _):
        slices = slice_columns(reading, schema.names).values()
    return Table(name, schema.names, rows, class_names=class_names(schema.metadata or {}))
