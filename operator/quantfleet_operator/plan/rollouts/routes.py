"""The HTTPRoute and the GRPCRoute, the Service of each revision behind them, and what a Gateway says."""

from collections.abc import Mapping, Sequence

from quantfleet_api.devices import REVISION_LABEL
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.server import GRPC_PORT, HTTP_PORT
from quantfleet_api.spec.route import Route
from quantfleet_operator.kube.clock import seconds_of
from quantfleet_operator.kube.kinds import GRPC_ROUTE, HTTP_ROUTE, SERVICE, Kind
from quantfleet_operator.kube.naming import child_name, service_name
from quantfleet_operator.kube.objects import KubeObject, child
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.ports import ports
from quantfleet_operator.plan.rollouts.revisions import Revision
from quantfleet_operator.plan.rollouts.template import revision_labels

_GRPC_SERVICE = "inference.GRPCInferenceService"
_ANSWER_SECONDS = 30
"""How long a Gateway's controller may take to write a new route's status."""
_SOON_SECONDS, _REREAD_SECONDS = 10, 60


def live_weights(inputs: ServingInputs) -> dict[str, int] | None:
    """By revision, as the HTTPRoute has them now. None without one."""
    route = inputs.routes.get(HTTP_ROUTE.name)
    if not (route and inputs.model.spec.serving.route):
        return None
    backends = [backend for rule in route["spec"].get("rules", ()) for backend in rule.get("backendRefs", ())]
    weights = {backend["name"].rpartition("-")[2]: backend.get("weight", 1) for backend in backends}
    return {revision: weight for revision, weight in weights.items() if weight}


def backend(model: QuantizedModel, revision: Revision) -> KubeObject:
    """Its ports are fixed, so that an edit of `serving.service` cannot break a route."""
    spec = {
        "selector": revision_labels(model, revision.name),
        "ports": ports([revision], HTTP_PORT, GRPC_PORT),
    }
    return child(model, SERVICE, child_name(model, revision.name), {REVISION_LABEL: revision.name}, spec=spec)


def routes(
    model: QuantizedModel, options: Route, revisions: Sequence[Revision], weights: Mapping[str, int]
) -> list[KubeObject]:
    def route(kind: Kind, hostnames: Sequence[str], rule: KubeObject) -> KubeObject:
        spec: KubeObject = {"parentRefs": [ref.as_written() for ref in options.parent_refs], "rules": [rule]}
        if hostnames:
            spec["hostnames"] = list(hostnames)
        return child(model, kind, service_name(model), spec=spec)

    backends: dict[str, list[KubeObject]] = {"http": [], "grpc": []}
    for revision in (revision for revision in revisions if revision.name in weights):
        name, weight = child_name(model, revision.name), weights[revision.name]
        for port in ports([revision], HTTP_PORT, GRPC_PORT):
            if port["name"] in backends:
                backends[port["name"]].append({"name": name, "port": port["port"], "weight": weight})

    http: KubeObject = {
        "matches": [{"path": {"type": "PathPrefix", "value": "/"}}],
        "backendRefs": backends["http"],
    }
    if model.spec.target == "RNGD":
        # Some Gateways end a request after 15 s by default, and a streamed completion takes longer.
        http["timeouts"] = {"request": "0s"}
    grpc = {
        "matches": [{"method": {"type": "Exact", "service": _GRPC_SERVICE}}],
        "backendRefs": backends["grpc"],
    }
    wanted = [route(HTTP_ROUTE, options.hostnames, http)]
    if backends["grpc"]:
        wanted.append(route(GRPC_ROUTE, options.grpc_hostnames or options.hostnames, grpc))
    return wanted


def refusal(kind: str, inputs: ServingInputs) -> str | None:
    """Why the route of this kind is known not to work."""
    route = inputs.routes.get(kind)
    if route is None:
        return (
            f"serving.route needs the Gateway API, and the cluster has no {kind} that the operator may read. "
            "Install its CRDs, version 1.2 or later; the route then appears within a minute"
        )
    for gateway, verdict in _verdicts(route).items():
        if verdict["status"] == "False":
            why = ": ".join(filter(None, (verdict.get("reason"), verdict.get("message"))))
            return (
                f"Gateway {gateway} refuses {kind} {route['metadata']['name']} ({why}). "
                "Check serving.route against its listeners' hostnames and allowedRoutes"
            )
    return None


def silence(kind: str, inputs: ServingInputs) -> str | None:
    """A warning, if no Gateway has answered. None does for a Gateway that does not exist."""
    route = inputs.routes.get(kind)
    if not route or route.get("status", {}).get("parents"):
        return None
    if inputs.now - seconds_of(route["metadata"]["creationTimestamp"]) < _ANSWER_SECONDS:
        return None
    return (
        f"No Gateway has accepted {kind} {route['metadata']['name']}. Check serving.route.parentRefs, and "
        "that the Gateway's controller runs"
    )


def reread_after(inputs: ServingInputs) -> float:
    """Routes are not watched."""
    route = inputs.routes.get(HTTP_ROUTE.name)
    if route is None or (route and _verdicts(route)) or silence(HTTP_ROUTE.name, inputs):
        return _REREAD_SECONDS
    return _SOON_SECONDS


def _verdicts(route: KubeObject) -> dict[str, KubeObject]:
    """The Accepted conditions by Gateway, but for those of Gateways that the route has left."""
    named = {parent["name"] for parent in route.get("spec", {}).get("parentRefs", ())}
    return {
        parent["parentRef"]["name"]: condition
        for parent in route.get("status", {}).get("parents") or ()
        for condition in parent.get("conditions", ())
        if condition["type"] == "Accepted" and parent["parentRef"]["name"] in named
    }
