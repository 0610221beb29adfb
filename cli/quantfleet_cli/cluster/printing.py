"""Tables for people, JSON and YAML for scripts."""

import json
from collections.abc import Sequence
from typing import Any

import yaml


def print_data(data: Any, form: str | None) -> None:
    text = yaml.safe_dump(data, sort_keys=False, width=200) if form == "yaml" else json.dumps(data, indent=2)
    print(text.rstrip("\n"), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
