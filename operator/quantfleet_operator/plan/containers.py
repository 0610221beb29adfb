"""What every pod of ours has in common: the `restricted` Pod Security level, and inert text."""

from typing import Any

USER_ID = 65532
IDENTITY = {"runAsNonRoot": True, "runAsUser": USER_ID, "runAsGroup": USER_ID}


def pod_security_context() -> dict[str, Any]:
    return {**IDENTITY, "seccompProfile": {"type": "RuntimeDefault"}}


def container_security_context() -> dict[str, Any]:
    """The root is read-only, so a pod that writes needs an emptyDir at /tmp."""
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


def without_our_ids(pod: dict[str, Any]) -> dict[str, Any]:
    """For a cluster that assigns the user and the groups, as OpenShift does."""

    def cleared(holder: dict[str, Any]) -> dict[str, Any]:
        context = {name: value for name, value in holder["securityContext"].items() if value != USER_ID}
        return {**holder, "securityContext": context}

    kinds = pod.keys() & {"initContainers", "containers"}
    return cleared(pod) | {kind: [cleared(container) for container in pod[kind]] for kind in kinds}


def literal_env(name: str, value: str) -> dict[str, str]:
    """The kubelet expands `$(NAME)` and halves `$$`; doubling every `$` undoes both."""
    return {"name": name, "value": value.replace("$", "$$")}
