"""Writes a registry's new password into the Secret of each namespace. The chart's CronJob runs it.

The registry's own tool has fetched the password by then, so no cloud's SDK is needed here, and no Job
or server needs an identity in the cloud.
"""

import base64
import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

_KEY = ".dockerconfigjson"
_SECONDS = 30


class NotRenewed(Exception):
    """Its text names the cause and the fix."""


def with_login(docker_config: dict[str, Any], host: str, user: str, password: str) -> dict[str, Any]:
    """Keeps the logins of other registries. Docker's config may name a host by a URL."""
    auths = docker_config.get("auths", {})
    others = {name: entry for name, entry in auths.items() if name.split("://")[-1].split("/")[0] != host}
    login = {"username": user, "password": password, "auth": _encoded(f"{user}:{password}")}
    return {**docker_config, "auths": {**others, host: login}}


def renew(api: Any, namespace: str, name: str, host: str, user: str, password: str) -> None:
    create = f"`kubectl -n {namespace} create secret docker-registry {name} --docker-server={host} ...`"
    try:
        secret = api.read_namespaced_secret(name, namespace, _request_timeout=_SECONDS)
        try:
            renewed = with_login(json.loads(base64.b64decode(secret.data[_KEY])), host, user, password)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise NotRenewed(f"it holds no Docker config under {_KEY}; replace it with {create}") from None
        patch = {"data": {_KEY: _encoded(json.dumps(renewed))}}
        api.patch_namespaced_secret(name, namespace, patch, _request_timeout=_SECONDS)
    except client.ApiException as error:
        fixes = {
            403: "; `helm upgrade` restores its Role, in each of store.renewal.namespaces",
            404: f"; make it with {create}",
        }
        answer = f"the API server answered {error.status} {error.reason}"
        raise NotRenewed(answer + fixes.get(error.status, "")) from None
    except HTTPError as error:
        raise NotRenewed(f"the API server did not answer: {type(error).__name__}") from None


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def main() -> int:
    parser = ArgumentParser(description="Renews the login of QuantFleet's store")
    for option in ("--host", "--user", "--secret"):
        parser.add_argument(option, required=True)
    parser.add_argument("--password-file", type=Path, required=True)
    parser.add_argument("namespaces", nargs="+")
    args = parser.parse_args()
    # The old password may have hours left, so it is not replaced by nothing, or by a page of text.
    lines = args.password_file.read_text(errors="replace").strip().splitlines()
    if len(lines) != 1:
        sys.exit(f"store.renewal.command printed {len(lines)} lines; it must print the password alone")
    config.load_config()
    api, failed = client.CoreV1Api(), False
    for namespace in args.namespaces:
        try:
            renew(api, namespace, args.secret, args.host, args.user, lines[0])
            print(f"Renewed the Secret {namespace}/{args.secret}", flush=True)
        except NotRenewed as problem:
            print(f"Cannot renew the Secret {namespace}/{args.secret}: {problem}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
