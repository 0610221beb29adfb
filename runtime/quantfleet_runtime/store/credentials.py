"""Registry logins, from a Docker config file or its credential helpers."""

import base64
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure

_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")


def login_for(host: str, mounted: Path | None) -> tuple[str, str] | None:
    """From a mounted Secret, or with none given, from what `docker login` left."""
    home = Path(os.environ.get("DOCKER_CONFIG") or Path("~/.docker").expanduser())
    file = mounted / ".dockerconfigjson" if mounted else home / "config.json"
    if not file.is_file():
        return None
    try:
        config = json.loads(file.read_text())
        for key, entry in config.get("auths", {}).items():
            if _same_registry(key, host) and (login := _login(entry)):
                return login
        # A Secret's content must never choose a program to run.
        helper = None if mounted else config.get("credHelpers", {}).get(host) or config.get("credsStore")
    except (ValueError, AttributeError, TypeError):
        raise Failure(Cause.STORE_DENIED, f"{file} is not a valid Docker config; log in again") from None
    return _ask_helper(helper, host) if helper else None


def _same_registry(key: str, host: str) -> bool:
    name = key.split("://")[-1].split("/")[0]
    return name == host or (name in _DOCKER_HUB and host in _DOCKER_HUB)


def _login(entry: dict[str, Any]) -> tuple[str, str] | None:
    if entry.get("auth"):
        user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
        return user, password
    return (entry["username"], entry["password"]) if "username" in entry and "password" in entry else None


def _ask_helper(helper: str, host: str) -> tuple[str, str] | None:
    try:
        answer = subprocess.run(
            [f"docker-credential-{helper}", "get"], input=host, capture_output=True, text=True, timeout=60
        )
        login = json.loads(answer.stdout)
        return login["Username"], login["Secret"]
    except (OSError, subprocess.TimeoutExpired, ValueError, KeyError):
        return None  # The registry may be public; if not, it says so.
