"""The names and labels of a resource's children. A resource's own name may suit none of them."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from quantfleet_api import GROUP
from quantfleet_api.resource import QuantizedModel

MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGED_BY = "quantfleet"
MODEL_LABEL = f"{GROUP}/model"
COMPONENT_LABEL = "app.kubernetes.io/component"
"""`build` on Jobs and their pods, `server` on serving pods, `preview` on one that awaits approval."""
BUILD_LABEL = f"{GROUP}/build"
STAGE_LABEL = f"{GROUP}/stage"

_LONGEST = 63
_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
_settled_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Key(NamedTuple):
    """What a resource, its children and their pods are filed and queued under."""

    namespace: str
    label: str


def short_hash(value: Any, length: int = 10) -> str:
    """Of anything JSON. Names in running clusters depend on it, so it must never change."""
    return hashlib.sha256(_settled_json(value).encode()).hexdigest()[:length]


def _fitted(name: str, room: int) -> str:
    if len(name) <= room and _SERVICE_NAME.fullmatch(name):
        return name
    cleaned = name.replace(".", "-")
    if not cleaned[0].isalpha():
        cleaned = f"m-{cleaned}"
    # The hash keeps apart the names that cleaning or cutting would make equal.
    return f"{cleaned[: room - 9].rstrip('-')}-{short_hash(name, 8)}"


def child_name(model: QuantizedModel, *parts: str) -> str:
    """A name that any kind can have, ending in `parts`, which are short and already valid."""
    suffix = "".join(f"-{part}" for part in parts)
    return _fitted(model.metadata.name, _LONGEST - len(suffix)) + suffix


def service_name(model: QuantizedModel) -> str:
    return service_name_for(model.metadata.name)


def service_name_for(name: str) -> str:
    """Of the resource of this name. Its routes have it too."""
    return _fitted(name, _LONGEST)


def model_label(name: str) -> str:
    """The value of MODEL_LABEL on the children of the resource of this name."""
    return name if len(name) <= _LONGEST else _fitted(name, _LONGEST)


def owned_labels(model: QuantizedModel) -> dict[str, str]:
    """The operator sees only children and pods that have these. Jobs' pods have them too."""
    return {MANAGED_BY_LABEL: MANAGED_BY, MODEL_LABEL: model_label(model.metadata.name)}


def serving_labels(model: QuantizedModel) -> dict[str, str]:
    """Selects the serving pods of every revision, and no Job's pod."""
    return {**owned_labels(model), COMPONENT_LABEL: "server"}
