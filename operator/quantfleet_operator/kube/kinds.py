"""The kinds of object that the operator reads or writes."""

from dataclasses import dataclass

from quantfleet_api import API_VERSION, KIND, PLURAL
from quantfleet_operator.kube.naming import MANAGED_BY, MANAGED_BY_LABEL, MODEL_LABEL

_OURS = f"{MANAGED_BY_LABEL}={MANAGED_BY},{MODEL_LABEL}"


@dataclass(frozen=True, eq=False)
class Kind:
    api_version: str
    name: str
    plural: str
    selector: str | None = None
    """The API server filters by it, so other people's objects cost nothing."""
    namespaced: bool = True

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = f"/namespaces/{namespace}" if namespace and self.namespaced else ""
        return f"/{root}/{self.api_version}{scope}/{self.plural}" + (f"/{name}" if name else "")


MODEL = Kind(API_VERSION, KIND, PLURAL)
NODE = Kind("v1", "Node", "nodes", namespaced=False)
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps", _OURS)
JOB = Kind("batch/v1", "Job", "jobs", _OURS)
POD = Kind("v1", "Pod", "pods", _OURS)
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments", _OURS)
DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets", _OURS)
SERVICE = Kind("v1", "Service", "services", _OURS)
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", _OURS)
EVENT = Kind("v1", "Event", "events")
HTTP_ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")
GRPC_ROUTE = Kind("gateway.networking.k8s.io/v1", "GRPCRoute", "grpcroutes")
SLICE = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices", namespaced=False)
CLAIM_TEMPLATE = Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")

WORKLOADS = (DEPLOYMENT, DAEMON_SET)
APPLIED = {kind.name: kind for kind in (*WORKLOADS, SERVICE, BUDGET)}
ROUTES = {kind.name: kind for kind in (HTTP_ROUTE, GRPC_ROUTE)}
"""Read when they are needed, and never watched: a cluster may lack these kinds, or gain them later."""
WATCHED = (MODEL, NODE, CONFIG_MAP, JOB, POD, *APPLIED.values())
