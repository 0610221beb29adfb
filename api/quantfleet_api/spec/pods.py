"""What users may set on pods, separately for Jobs and for serving."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from quantfleet_api.schema import Section

KubernetesValue = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
"""Passed on to Kubernetes as it is."""


class PodOptions(Section):
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that a node must have."""
