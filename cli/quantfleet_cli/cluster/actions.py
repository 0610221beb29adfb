"""`quantfleet retry` and `rebuild`. Each sets an annotation, which a manifest in git can set as well."""

import time
from argparse import Namespace
from datetime import datetime, timezone

from quantfleet_api import REBUILD_ANNOTATION, RETRY_ANNOTATION
from quantfleet_cli.cluster.kubectl import MODELS, Kubectl
from quantfleet_cli.cluster.status import holds

_NOTICE_SECONDS = 15


def retry(args: Namespace) -> None:
    kubectl = Kubectl(args)
    if holds(kubectl.model(args.name), "Ready"):
        print(f"{args.name} is ready; there is nothing to retry")
        return
    _request(kubectl, args.name, RETRY_ANNOTATION, "retry")


def rebuild(args: Namespace) -> None:
    _request(Kubectl(args), args.name, REBUILD_ANNOTATION, "rebuild")


def _request(kubectl: Kubectl, name: str, annotation: str, action: str) -> None:
    before = kubectl.model(name).get("status")
    kubectl.run(
        "annotate", "--overwrite", MODELS, name, f"{annotation}={datetime.now(timezone.utc).isoformat()}"
    )
    # An annotation makes no new generation, so a `kubectl wait` that came too soon would see the old verdict.
    deadline = time.monotonic() + _NOTICE_SECONDS
    while kubectl.model(name).get("status") == before:
        if time.monotonic() > deadline:
            print(f"{name}: {action} requested, but not started; is it suspended, or the operator down?")
            return
        time.sleep(0.3)
    print(f"{name}: {action} started; follow it with `quantfleet status {name} --watch`")
