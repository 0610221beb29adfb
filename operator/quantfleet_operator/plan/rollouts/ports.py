"""Which ports a revision offers, and those of a Service in front of several.

TLS has ports of its own. A Service finds a pod's port by name and skips the pods that lack it, so each of
its ports speaks one protocol throughout a rollout that turns TLS on or off.
"""

from collections.abc import Sequence

from quantfleet_api.server import GRPCS_PORT, HTTPS_PORT
from quantfleet_api.spec.serving import Serving
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.revisions import Revision

_TLS_PORTS = {"https": HTTPS_PORT, "grpcs": GRPCS_PORT}
_APP_PROTOCOLS = {"http": "http", "grpc": "kubernetes.io/h2c", "https": "https", "grpcs": "https"}


def offered(revision: Revision) -> set[str]:
    containers = revision.template["spec"]["containers"]
    return {port["name"] for container in containers for port in container.get("ports", ())}


def ports(revisions: Sequence[Revision], http: int, grpc: int) -> list[KubeObject]:
    """Those that any of the revisions offers. A number that two want goes to the first, the stable one."""
    names: dict[int, str] = {}
    for offers in map(offered, revisions):
        for name, port in {"http": http, "grpc": grpc, **_TLS_PORTS}.items():
            if name in offers:
                names.setdefault(port, name)
    return [
        {
            "name": name,
            "port": port,
            "targetPort": name,
            "protocol": "TCP",
            "appProtocol": _APP_PROTOCOLS[name],
        }
        for port, name in names.items()
    ]


def conflict(serving: Serving) -> str | None:
    if serving.route and serving.server.only_tls:
        return (
            "serving.route reaches pods without TLS, which serving.server.tls turns off. Set "
            "serving.server.tls.allowPlaintext, or remove one of the two; a Gateway has its own TLS"
        )
    if serving.server.tls and {serving.service.port, serving.service.grpc_port} & {*_TLS_PORTS.values()}:
        return (
            f"With serving.server.tls the Service's ports {HTTPS_PORT} and {GRPCS_PORT} are for TLS; choose "
            "others for serving.service.port and grpcPort, which are for plaintext"
        )
    return None


def unused(serving: Serving) -> str | None:
    if serving.server.only_tls and serving.service.has("port", "grpc_port"):
        return (
            "serving.service.port and grpcPort are for plaintext, which serving.server.tls turns off. TLS is "
            f"on the ports {HTTPS_PORT} and {GRPCS_PORT}"
        )
    return None
