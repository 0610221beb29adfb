"""The templates of report.html, which lie beside this file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import REPORT, REPORT_PAGE


def render(template: str, **values: Any) -> str:
    # Labels, node names, file names and errors all come from users: every value is escaped.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quantfleet_runtime.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": _size, "flat": _flat}
    return environment.get_template(template).render(**values)


def write_report(folder: Path, template: str, report: Record, **values: Any) -> None:
    """As JSON, and as a page."""
    (folder / REPORT).write_text(report.as_json(2) + "\n", encoding="utf-8")
    page = render(template, report=report, **values)
    (folder / REPORT_PAGE).write_text(page, encoding="utf-8", errors="replace")


def _size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def _flat(document: Mapping[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    rows = []
    for key, value in document.items():
        if isinstance(value, Mapping):
            rows += _flat(value, f"{prefix}{key}.")
        elif value is not None:
            rows.append(
                (prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            )
    return rows
