"""What would stop a language model's first pod, and so would otherwise show only after its build."""

from collections.abc import Sequence
from typing import Any

from quantfleet_api.devices import DRIVER_LABEL, OLDEST_RNGD_DRIVER
from quantfleet_api.failures import Cause, Failure
from quantfleet_cli.cluster.npus import targets_of

_POD_SECURITY = "pod-security.kubernetes.io/enforce"


class Obstacle(Failure):
    """Unlike a failure to look, it ends the check."""


def rngd_drivers(nodes: Sequence[dict[str, Any]]) -> str:
    having = (node for node in nodes if "RNGD" in targets_of(node))
    versions = [_driver(node["metadata"].get("labels", {})) for node in having]
    old = sum(version is not None and version < OLDEST_RNGD_DRIVER for version in versions)
    least = ".".join(map(str, OLDEST_RNGD_DRIVER))
    if not any(versions):
        raise Failure(
            Cause.DEVICE_UNAVAILABLE,
            f"no RNGD node has the label {DRIVER_LABEL}.major, which Furiosa's feature discovery sets; "
            f"see for yourself that the driver is {least} or later",
        )
    if old == len(versions):
        message = f"every RNGD node has a driver older than {least}, which furiosa-llm needs; upgrade it"
        raise Obstacle(Cause.DEVICE_UNAVAILABLE, message)
    return f"{old} of {len(versions)} RNGD nodes are labelled with a driver older than {least}"


def _driver(labels: dict[str, str]) -> tuple[int, ...] | None:
    parts = [labels.get(f"{DRIVER_LABEL}.{part}", "") for part in ("major", "minor")]
    return tuple(map(int, parts)) if all(map(str.isdecimal, parts)) else None


def unconfined_pods(namespace: dict[str, Any]) -> str:
    metadata = namespace["metadata"]
    if (level := metadata.get("labels", {}).get(_POD_SECURITY, "privileged")) != "privileged":
        raise Obstacle(
            Cause.INVALID_SPEC,
            f"furiosa-llm needs the seccomp profile Unconfined, which the Pod Security level {level} of "
            f"{metadata['name']} forbids; use a namespace labelled {_POD_SECURITY}=privileged",
        )
    return "no Pod Security label of the namespace forbids furiosa-llm"
