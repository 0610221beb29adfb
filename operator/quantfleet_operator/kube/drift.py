"""Whether a live object still is what was applied, judged without a request and after a restart too."""

import hashlib
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from quantfleet_api import GROUP
from quantfleet_operator.kube.encoding import sorted_json
from quantfleet_operator.kube.objects import KubeObject

APPLIED_ANNOTATION = f"{GROUP}/applied"
"""A hash of what was applied. Comparing fields alone would miss one that is no longer wanted."""

_QUANTITIES = ("requests", "limits")


def stamp_of(obj: KubeObject) -> str:
    return hashlib.sha256(sorted_json(obj)).hexdigest()[:16]


def stamped(wanted: KubeObject) -> KubeObject:
    annotations = {**wanted["metadata"].get("annotations", {}), APPLIED_ANNOTATION: stamp_of(wanted)}
    return {**wanted, "metadata": {**wanted["metadata"], "annotations": annotations}}


def body_of(obj: KubeObject) -> KubeObject:
    """The part of an object that an apply can set."""
    metadata = obj["metadata"]
    return {
        "metadata": {key: metadata[key] for key in metadata.keys() & {"labels", "annotations"}},
        "spec": obj.get("spec"),
    }


def satisfies(live: Any, wanted: Any, key: str = "") -> bool:
    """The API server adds defaults, drops empty values and respells quantities. None of that is drift."""
    if live == wanted or wanted is None:
        return True
    if live is None:
        return not wanted or (isinstance(wanted, dict) and all(satisfies(None, v) for v in wanted.values()))
    if key == "selector":
        # One added label is enough to take every pod out of a Service.
        return False
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(
            satisfies(live.get(name), value, "quantity" if key in _QUANTITIES else name)
            for name, value in wanted.items()
        )
    if isinstance(wanted, list):
        return isinstance(live, list) and len(live) == len(wanted) and all(map(satisfies, live, wanted))
    return key in ("quantity", "sizeLimit") and _same_quantity(live, wanted)


def _same_quantity(first: Any, second: Any) -> bool:
    try:
        return bool(parse_quantity(first) == parse_quantity(second))
    except ValueError:
        return False
