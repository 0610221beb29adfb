"""`quantfleet report` and `promote`: the commands that read a cluster's store."""

import json
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from quantfleet_api import API_VERSION, KIND
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import STORE_READ_AUDIENCE, STORE_TOKEN_HEADER
from quantfleet_cli.cluster.history import find
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_cli.cluster.printing import print_data
from quantfleet_cli.cluster.status import holds, status_of
from quantfleet_operator.kube.naming import model_label
from quantfleet_runtime.core.artifact import INFO, REPORT, REPORT_PAGE, read_info, require_servable
from quantfleet_runtime.store import Store, open_store, signatures
from quantfleet_runtime.store.registry import Registry


def report(args: Namespace) -> None:
    kubectl = Kubectl(args)
    model = kubectl.model(args.name)
    state = status_of(model)
    digest = state.report
    if args.revision is not None:
        digest = find(state.history or (), args.revision, args.name).artifact
    if not digest:
        raise Failure(
            Cause.ARTIFACT_NOT_FOUND,
            f"no build of {args.name} has reached its gate; see `quantfleet status {args.name}`",
        )
    with _store_of(kubectl, model) as store, tempfile.TemporaryDirectory() as scratch:
        try:
            store.pull(digest, Path(scratch), only={REPORT, REPORT_PAGE})
        except Failure as failure:
            if failure.cause is not Cause.ARTIFACT_NOT_FOUND or digest in state.kept_digests:
                raise
            gone = (
                f"revision {args.revision} is not kept, and the store has cleaned up its artifact and report"
            )
            raise Failure(failure.cause, gone) from None
        if args.output:
            print_data(json.loads(Path(scratch, REPORT).read_text()), args.output)
        if args.file or not args.output:
            file = shutil.copyfile(Path(scratch, REPORT_PAGE), args.file or f"{args.name}-report.html")
            print(file, file=sys.stderr if args.output else sys.stdout)


def promote(args: Namespace) -> None:
    kubectl = Kubectl(args)
    model = kubectl.model(args.name)
    revision = status_of(model).serving_revision
    if not revision:
        raise Failure(
            Cause.ARTIFACT_NOT_FOUND,
            f"no revision of {args.name} has rolled out; see `quantfleet status {args.name}`",
        )
    if not holds(model, "Ready"):
        _warn(f"{args.name} is not Ready: promoting {revision.name}, the last revision that rolled out")
    plain_http = args.plain_http or args.to.startswith("http://")
    host, _, path = args.to.split("://")[-1].strip("/").partition("/")
    location = f"oci://{host}/{path or model_label(args.name)}"
    with _store_of(kubectl, model) as store, tempfile.TemporaryDirectory() as scratch:
        store.pull(revision.artifact, Path(scratch), only={INFO})
        info = read_info(Path(scratch))
        require_servable(info, simulate=True)
        # Tagged, because registries drop untagged manifests.
        tag = revision.artifact.replace(":", "-")[:19]
        destination = open_store(location, plain_http=plain_http)
        digest = store.copy(revision.artifact, destination, tag)
        signatures.copy(store, digest, destination)
    if info.summary.simulation_only:
        _warn("the artifact was built for simulation only; a cluster without simulateNPUs will refuse it")
    artifact: dict[str, Any] = {"uri": f"{location}@{digest}"}
    artifact |= {"secretRef": {"name": args.secret}} if args.secret else {}
    artifact |= {"plainHttp": True} if plain_http else {}
    spec = {"target": info.target, "artifact": artifact}
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": args.name}, "spec": spec}
    print_data(manifest, args.output or "yaml")


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@contextmanager
def _store_of(kubectl: Kubectl, model: dict[str, Any]) -> Iterator[Store]:
    where = status_of(model).store
    if where is None:
        raise Failure(Cause.STORE_UNAVAILABLE, "status names no store yet; is the operator running?")
    if not where.bundled:
        yield open_store(where.repository)
        return
    address = urlsplit(where.repository)
    service, namespace = str(address.hostname).split(".")[:2]
    path = f"/api/v1/namespaces/{namespace}/services/{service}:{address.port}/proxy"
    token = kubectl.run("create", "token", "default", f"--audience={STORE_READ_AUDIENCE}", "--duration=1h")
    # The proxy acts with the user's rights, so it passes on nothing but reads of the store.
    limits = (f"--accept-paths=^{path}/v2/", "--reject-methods=^(POST|PUT|PATCH|DELETE)$")
    with kubectl.tunnel("proxy", "--port=0", *limits) as url:
        yield Registry(where.repository, via=url + path, headers={STORE_TOKEN_HEADER: token.strip()})
