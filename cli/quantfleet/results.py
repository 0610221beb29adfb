"""What a build returns."""

import json
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from quantfleet_api.jobs import ArtifactSummary
from quantfleet_runtime.core.artifact import REPORT, REPORT_PAGE


class Report(dict[str, Any]):
    """An artifact's report.json. A notebook shows it as report.html."""

    def __init__(self, folder: Path) -> None:
        # Both are read now, because the next build into this folder replaces them.
        super().__init__(json.loads((folder / REPORT).read_bytes()))
        self.html = (folder / REPORT_PAGE).read_text(encoding="utf-8")

    def _repr_html_(self) -> str:
        # In a frame, or the page's styles would apply to the whole notebook.
        style = "width: 100%; height: 640px; border: 0"
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


@dataclass(frozen=True)
class BuildResult:
    passed: bool
    """Whether the model passed its gate. One of `rngd.asPublished` has none to pass, but has a digest."""
    reason: str
    """Why, in a sentence."""
    folder: Path
    """Holds the artifact, or after a failed gate only the report."""
    digest: str | None
    """The artifact's. None after a failed gate."""
    summary: ArtifactSummary = field(repr=False)
    """The figures that a cluster shows in status."""
    report: Report = field(repr=False)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
