"""What every pod of ours has in common: the `restricted` Pod Security level, and inert text."""

from typing import Any

USER_ID = 65532


def pod_security_context() -> dict[str, Any]:
    return {
        "runAsNonRoot": True,
        "runAsUser": USER_ID,
        "runAsGroup": USER_ID,
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def container_security_context() -> dict[str, Any]:
    """The root is read-only, so a pod that writes needs an emptyDir at /tmp."""
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


def literal_env(name: str, value: str) -> dict[str, str]:
    """The kubelet expands `$(NAME)` and halves `$$`; doubling every `$` undoes both."""
    return {"name": name, "value": value.replace("$", "$$")}
