"""Registry logins, from a Docker config file, its credential helpers, or ~/.netrc."""

import base64
import json
import netrc
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from quantfleet_api.failures import Cause, Failure

_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
"""The only name under which `docker login` hands Docker Hub's login to a helper."""
_TOKEN_USER = "<token>"
"""How a helper says that its secret is an identity token."""


@dataclass(frozen=True, repr=False)
class Login:
    user: str = ""
    password: str = ""
    identity_token: str = ""
    """An OAuth2 refresh token, such as `az acr login` leaves."""

    @property
    def basic(self) -> str | None:
        if not self.password and (self.identity_token or not self.user):
            return None
        return f"Basic {base64.b64encode(f'{self.user}:{self.password}'.encode()).decode()}"


def docker_folder() -> Path:
    return _path("DOCKER_CONFIG", "~/.docker")


def _path(variable: str, default: str) -> Path:
    # Path.expanduser raises for a user who has no home, as in a pod with an arbitrary user ID.
    return Path(os.environ.get(variable) or os.path.expanduser(default))  # noqa: PTH111


def login_for(host: str, mounted: Path | None) -> Login:
    """From a mounted Secret, or with none given, from what `docker login` left. Empty if there is none."""
    file = mounted / ".dockerconfigjson" if mounted else docker_folder() / "config.json"
    try:
        config = json.loads(file.read_text()) if file.is_file() else {}
        # A Secret's content must never choose a program to run.
        helped = None if mounted else _ask_helper(config, host)
        saved = (_login(entry) for entry in _entries(config.get("auths", {}), host))
        return helped or next(filter(None, saved), None) or _from_netrc(host)
    except (ValueError, AttributeError, TypeError):
        raise Failure(Cause.STORE_DENIED, f"{file} is not a valid Docker config; log in again") from None


def _entries(table: dict[str, Any], host: str) -> list[Any]:
    names = _DOCKER_HUB if host in _DOCKER_HUB else (host,)
    return [entry for key, entry in table.items() if key.split("://")[-1].split("/")[0] in names]


def _login(entry: dict[str, Any]) -> Login | None:
    user, password = entry.get("username", ""), entry.get("password", "")
    if entry.get("auth"):
        user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
    token = entry.get("identitytoken", "")
    return Login(user, password, token) if user or password or token else None


def _ask_helper(config: dict[str, Any], host: str) -> Login | None:
    """Before the file's own entry, as Docker does: a helper's password is fresh."""
    helper = next(iter(_entries(config.get("credHelpers", {}), host)), config.get("credsStore"))
    if not helper:
        return None
    key = _DOCKER_HUB_KEY if host in _DOCKER_HUB else host
    try:
        answer = subprocess.run(
            [f"docker-credential-{helper}", "get"], input=key, capture_output=True, text=True, timeout=60
        )
        found = json.loads(answer.stdout)
        user, secret = found["Username"], found["Secret"]
    except (OSError, subprocess.TimeoutExpired, ValueError, KeyError):
        return None  # The registry may be public; if not, it says so.
    if not secret:
        return None
    return Login(identity_token=secret) if user == _TOKEN_USER else Login(user, secret)


def _from_netrc(host: str) -> Login:
    """Not its `default` entry, which would turn an anonymous pull into a failed login."""
    try:
        machines = netrc.netrc(_path("NETRC", "~/.netrc")).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return Login()
    user, _, password = machines.get(urlsplit(f"//{host}").hostname or "", ("", "", ""))
    return Login(user, password or "")
