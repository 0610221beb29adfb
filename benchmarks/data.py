"""Memory and time to sample 128 rows from a 100 MB and a 1 GB table, beside loading the table whole.

Each reading runs in a process of its own, and its peak resident memory includes the interpreter.
"""

import argparse
import csv
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMATS = ("csv", "jsonl", "json", "parquet")
SAMPLES = 128


def rows(megabytes: int) -> Iterator[dict[str, Any]]:
    """Reviews of about 500 characters that hardly compress, sorted by class."""
    generator = random.Random(0)
    count = megabytes * 2000
    for index in range(count):
        letters = generator.randbytes(222).hex(" ", 4)
        yield {"text": f"so, {letters}"[:495], "label": int(index * 2 >= count)}


def write(path: Path, megabytes: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        # One row group, which is the hardest case for a reader that must not hold it all.
        stream = rows(megabytes)
        parts = [pyarrow.Table.from_pylist([next(stream) for _ in range(2000)]) for _ in range(megabytes)]
        table = pyarrow.concat_tables(parts)
        pyarrow.parquet.write_table(table, path, row_group_size=len(table), compression="none")
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["text", "label"])
            writer.writeheader()
            writer.writerows(rows(megabytes))
        elif path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows(megabytes))
        else:
            file.writelines(f"{',' if i else '['}{json.dumps(row)}" for i, row in enumerate(rows(megabytes)))
            file.write("]")


def sample(path: Path) -> None:
    from quantfleet_api.schema import LOCAL
    from quantfleet_api.spec.data import DataSource
    from quantfleet_runtime.core.access import Access
    from quantfleet_runtime.core.samples import DataNeeds
    from quantfleet_runtime.data import read_dataset

    source = DataSource.model_validate({"uri": str(path)}, context=LOCAL)
    needs = DataNeeds(("text",), label="class", classes=("negative", "positive"))
    data = read_dataset(
        source, "data", needs, Access(path.parent, path.parent), count=SAMPLES, seed=0, distinct=True
    )
    if len(data.samples) != SAMPLES or {s.label for s in data.samples} != {0, 1} or data.pin.unreadable_rows:
        raise SystemExit(f"{path.name} was misread")


def load_whole(path: Path) -> None:
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    readers = {
        ".csv": pyarrow.csv.read_csv,
        ".jsonl": pyarrow.json.read_json,
        ".parquet": pyarrow.parquet.read_table,
        ".json": lambda file: json.loads(file.read_text()),
    }
    readers[path.suffix](path)


def peak_megabytes() -> float:
    # On Linux, ru_maxrss starts from the parent's peak.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(peak[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(step: str, path: Path) -> tuple[float, float]:
    """Peak megabytes and CPU seconds."""
    command = [sys.executable, "-m", "benchmarks.data", "--step", step, str(path)]
    megabytes, seconds = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return float(megabytes), float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use tables of 5 MB and 50 MB")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        {"sample": sample, "whole": load_whole}[options.step[0]](Path(options.step[1]))
        print(peak_megabytes(), time.process_time())
        return

    small, large = (5, 50) if options.quick else (100, 1000)
    print(
        f"| Format | Peak for {small} MB | Peak for {large} MB | Ratio | CPU time for {large} MB "
        f"| Loading {small} MB whole (pyarrow, json) |\n|---|---|---|---|---|---|"
    )
    for kind in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"reviews.{kind}")
            write(path, small)
            (low, _), (whole, _) = measure("sample", path), measure("whole", path)
            write(path, large)
            high, seconds = measure("sample", path)
        peaks = f"{low:.0f} MB | {high:.0f} MB | {high / low:.2f}"
        print(f"| {kind} | {peaks} | {seconds:.1f} s | {whole:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
