"""The operator handles Kubernetes objects as the plain dicts that their JSON decodes to."""

from collections.abc import Mapping
from typing import Any

from quantfleet_api.resource import QuantizedModel
from quantfleet_operator.kube.kinds import MODEL, Kind
from quantfleet_operator.kube.naming import owned_labels

KubeObject = dict[str, Any]


def child(
    model: QuantizedModel,
    kind: Kind,
    name: str,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    **body: KubeObject,
) -> KubeObject:
    """An object that the resource owns. `body` is its `spec`, or its `data`."""
    owner = {
        "apiVersion": MODEL.api_version,
        "kind": MODEL.name,
        "name": model.metadata.name,
        "uid": model.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    metadata = {
        "name": name,
        "namespace": model.metadata.namespace,
        "labels": {**(labels or {}), **owned_labels(model)},
        "ownerReferences": [owner],
    }
    if annotations:
        metadata["annotations"] = dict(annotations)
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **body}
