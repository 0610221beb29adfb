"""What the operator must remember about a resource, kept in a ConfigMap that the resource owns.

A Job's message dies with its pod, and status may be lost or edited, so neither can be the record.
"""

from functools import lru_cache
from typing import Any

import msgspec
from pydantic import Field

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import ArtifactSummary, Stage
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.schema import Record
from quantfleet_operator.kube.encoding import sorted_json
from quantfleet_operator.kube.kinds import CONFIG_MAP
from quantfleet_operator.kube.naming import child_name
from quantfleet_operator.kube.objects import KubeObject, child

LEDGER_KEY = "ledger.json"
LEDGER_SUFFIX = "ledger"
_FORMAT_VERSION = 1


class Setback(Record):
    """Why the last Job failed, and what would be worth another try."""

    reason: str
    message: str
    retry_at: float | None = None
    """Unset when only the user can help."""
    options: str | None = None
    """A hash of the `spec.jobs` that it failed with. Unset when other options could not help."""
    retry_token: str = ""


class Build(Record):
    id: str
    attempt: int = 0
    """Part of each Job's name. It only grows, so one name always means one run."""
    retries: int = 0
    stages: dict[Stage, str] = Field(default_factory=dict)
    """What the finished stages of an unfinished build pushed."""
    digest: str | None = None
    """The artifact, or after a failed gate the report alone."""
    summary: ArtifactSummary | None = None
    baseline: str | None = None
    """The artifact that was serving when the verdict's Job started, or empty if none was. Unset for an
    import, and for a verdict from a release that compared nothing."""
    setback: Setback | None = None
    signed_with: str | None = None
    """The Secret whose key signed the artifact."""

    @property
    def passed(self) -> bool:
        """Whether the verdict lets the artifact serve. Its signing may yet have a setback."""
        refused = self.setback is not None and self.setback.reason == Cause.GATE_FAILED.value
        return bool(self.digest and self.summary and self.summary.servable) and not refused


class Ledger(Record):
    format_version: int = _FORMAT_VERSION
    builds: list[Build] = Field(default_factory=list)
    """The most recently wanted comes last."""
    serving: dict[str, Any] = Field(default_factory=dict)
    """The serving plan's memory."""


@lru_cache(maxsize=64)
def read_ledger(text: str | None) -> Ledger:
    """A garbled ledger is a lost one: the stages run again, and find their results in the cache."""
    try:
        document = msgspec.json.decode(text or "")
        version = document["formatVersion"]
        if version == _FORMAT_VERSION:
            return Ledger.model_validate(document)
    except (msgspec.DecodeError, ValueError, KeyError, TypeError):
        return Ledger()
    raise Failure(
        Cause.UNKNOWN_FORMAT,
        f"the ledger has format {version}, and this operator reads format {_FORMAT_VERSION}; "
        "upgrade QuantFleet to the release that wrote it",
    )


def ledger_object(model: QuantizedModel, ledger: Ledger) -> KubeObject:
    text = sorted_json(ledger.as_dict()).decode()
    return child(model, CONFIG_MAP, child_name(model, LEDGER_SUFFIX), data={LEDGER_KEY: text})
