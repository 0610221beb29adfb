"""A QuantizedModel as a manifest or the API server gives it."""

from typing import Literal

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_api.spec.data import ObjectName
from quantfleet_api.spec.root import Spec
from quantfleet_api.status import Status


class Metadata(Record):
    name: ObjectName
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    deletion_timestamp: str | None = None


class QuantizedModel(Record):
    api_version: Literal["quantfleet.dev/v1alpha1"]
    kind: Literal["QuantizedModel"]
    metadata: Metadata
    spec: Spec
    status: Status = Status()
