"""The Gateway API's kinds, and a real Traefik that serves them.

The CRDs here stand in for the released ones. They validate nothing, and have
only the defaults that the real ones add to what the operator writes.
"""

import os
import subprocess
from contextlib import contextmanager

from hack.host import wait_for
from tests.support.programs import program

GROUP = "gateway.networking.k8s.io"
PORT = 8000
ADDRESS = f"127.0.0.1:{PORT}"
"""On the cluster's own network."""

_KINDS = {
    "GatewayClass": "gatewayclasses",
    "Gateway": "gateways",
    "HTTPRoute": "httproutes",
    "GRPCRoute": "grpcroutes",
    "TLSRoute": "tlsroutes",
    "ReferenceGrant": "referencegrants",
    "BackendTLSPolicy": "backendtlspolicies",
}


def _object(**properties):
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": properties}


def _references(group, kind):
    defaults = {"group": {"type": "string", "default": group}, "kind": {"type": "string", "default": kind}}
    return {"type": "array", "items": _object(**defaults)}


def _crd(kind, plural):
    rules = {"type": "array", "items": _object(backendRefs=_references("", "Service"))}
    spec = _object(parentRefs=_references(GROUP, "Gateway"), rules=rules)
    version = {
        "name": "v1beta1" if kind == "ReferenceGrant" else "v1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": _object(spec=spec)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{GROUP}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }


@contextmanager
def gateway_api(kube):
    """Removed afterwards, so that every other test runs without it."""
    kube.apply(*(_crd(kind, plural) for kind, plural in _KINDS.items()))
    names = [f"crd/{plural}.{GROUP}" for plural in _KINDS.values()]
    try:
        wait_for("the Gateway API", lambda: kube.kubectl("wait", "--for=condition=Established", *names))
        yield
    finally:
        kube.kubectl("delete", *names)


@contextmanager
def running_traefik(kube, log):
    """Yields the parent reference of a Gateway in the namespace."""
    api = {"apiVersion": f"{GROUP}/v1", "metadata": {"name": "traefik"}}
    listener = {
        "name": "web",
        "protocol": "HTTP",
        "port": PORT,
        "allowedRoutes": {"namespaces": {"from": "Same"}},
    }
    command = [
        program("traefik"),
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
        f"--entryPoints.web.address={ADDRESS}",
        f"--providers.kubernetesGateway.namespaces={kube.namespace}",
    ]
    environment = {"KUBECONFIG": str(kube.kubeconfig), "PATH": os.defpath}
    with gateway_api(kube), log.open("w") as output:
        kube.apply(
            {**api, "kind": "GatewayClass", "spec": {"controllerName": "traefik.io/gateway-controller"}},
            {**api, "kind": "Gateway", "spec": {"gatewayClassName": "traefik", "listeners": [listener]}},
        )
        with kube.network():
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            wait_for("Traefik to take the Gateway", lambda: kube.get("gateway", "traefik").get("status"))
            yield {"name": "traefik"}
        finally:
            process.kill()
            process.wait()
