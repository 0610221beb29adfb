"""The volume and the variables that let a pod into the store."""

from typing import Any

from quantfleet_api.jobs import (
    STORE_CA_VARIABLE,
    STORE_CREDENTIALS,
    STORE_READ_AUDIENCE,
    STORE_WRITE_AUDIENCE,
)
from quantfleet_operator.plan.containers import literal_env
from quantfleet_operator.settings import Settings

STORE_MOUNT = {"name": "store-credentials", "mountPath": STORE_CREDENTIALS, "readOnly": True}


def store_volume(settings: Settings, *, write: bool) -> dict[str, Any]:
    """The kubelet issues and renews the bundled store's tokens, so the operator handles no Secret."""
    source: dict[str, Any] = {"emptyDir": {}}
    if settings.store_bundled:
        audience = STORE_WRITE_AUDIENCE if write else STORE_READ_AUDIENCE
        token = {"audience": audience, "expirationSeconds": 3600, "path": "token"}
        source = {"projected": {"sources": [{"serviceAccountToken": token}]}}
    elif settings.store_secret:
        source = {"secret": {"secretName": settings.store_secret}}
    return {"name": STORE_MOUNT["name"], **source}


def store_env(settings: Settings) -> list[dict[str, Any]]:
    """A certificate is public, and as a variable it needs no copy in each namespace."""
    return [literal_env(STORE_CA_VARIABLE, settings.store_ca_bundle)] if settings.store_ca_bundle else []
