"""The artifacts, nodes and pods of the small Kubernetes in world.py."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache

from quantfleet_api.failures import Cause
from quantfleet_api.jobs import ArtifactSummary, GateFigures, LanguageModel, StageResult
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.server import DURATION_METRIC, OBSERVED_METRIC, REQUESTS_METRIC
from quantfleet_operator.plan.rollouts.contract import GatedArtifact
from quantfleet_operator.settings import Images, Settings

WARBOY = "furiosa.ai/warboy"
CLAIMING = {"deviceClassName": "npu.furiosa.ai"}
SETTINGS = Settings(
    images=Images(build="build:1", serve="serve:1", warboy="warboy:1", rngd="rngd:1"),
    store_url="http://store:5000",
    serving_priority_class="quantfleet-serving",
)
EXITS = {
    "wrong": StageResult(cause=Cause.SELF_CHECK_FAILED, message="sample 1 differs").as_json(),
    "unreachable": StageResult(cause=Cause.STORE_UNAVAILABLE, message="the store is down").as_json(),
    "crashing": "Segmentation fault",
}
BAD = (*EXITS, "hanging", "erring", "slow")


def artifact(name, processing_elements=2, rngds=None, release=None):
    """Its pods behave as the first word of its name says. With `rngds` it is a language model."""
    gate = GateFigures(
        passed=True, metric="top1", float_score=90, quantized=90, samples=500, scored_on="Simulation"
    )
    summary = ArtifactSummary(
        task="ImageClassification", recipe="static", gate=gate, processing_elements=processing_elements
    )
    if rngds:
        facts = LanguageModel(
            devices=rngds, tensor_parallel_size=8 * rngds, max_model_length=4096, release=release
        )
        summary = summary.model_copy(update={"language_model": facts, "size_bytes": rngds * 9 * 2**30})
    return GatedArtifact(f"sha256:{name}", summary)


@lru_cache(maxsize=4096)
def timestamp(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


@lru_cache(maxsize=64)
def parse_model(text):
    kind = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel"}
    return QuantizedModel.model_validate(kind | json.loads(text))


def resource_slice(node, *architectures, generation=1):
    """As Furiosa's DRA driver publishes one."""
    devices = [
        {"name": f"npu{index}", "attributes": {"arch": {"string": arch}, "index": {"int": index}}}
        for index, arch in enumerate(architectures)
    ]
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": "npu.furiosa.ai", "nodeName": node, "pool": pool, "devices": devices}
    return {"metadata": {"name": node}, "spec": spec}


def claimed_by(template):
    """The architecture and the count that a ResourceClaimTemplate asks for."""
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    (selector,) = request["exactly"]["selectors"]
    return re.search(r"== '(.*)'$", selector["cel"]["expression"])[1], request["exactly"]["count"]


@dataclass
class Node:
    name: str
    devices: int
    resource: str = WARBOY
    """A device plugin's, or with no slash, the architecture that the DRA driver publishes."""
    labels: dict = field(default_factory=dict)
    taints: list = field(default_factory=list)
    cordoned: bool = False
    taken_by_others: int = 0

    def as_object(self):
        allocatable = {
            "cpu": "64",
            "memory": "256Gi",
            "ephemeral-storage": "1Ti",
        } | ({self.resource: str(self.devices)} if "/" in self.resource else {})
        return {
            "metadata": {"name": self.name, "labels": self.labels},
            "spec": {"unschedulable": self.cordoned, "taints": self.taints},
            "status": {"allocatable": allocatable},
        }

    def slices(self):
        return [] if "/" in self.resource else [resource_slice(self.name, *[self.resource] * self.devices)]


@dataclass(eq=False)
class Pod:
    name: str
    workload: str
    template: dict
    digest: str
    created: float
    pinned_to: str | None = None
    claimed: tuple[str, int] | None = None
    node: str | None = None
    unschedulable: bool = False
    due: float = 0
    ready: bool = False
    exits: int = 0
    exit_message: str = ""
    exit_reason: str = "Error"
    gone_at: float | None = None
    cost: int = 0
    served: int = 0
    slim: dict | None = None

    @property
    def kind(self):
        return self.digest.removeprefix("sha256:").split("-")[0]

    @property
    def serves(self):
        return self.template["metadata"]["labels"]["app.kubernetes.io/component"] == "server"

    @property
    def devices(self):
        limits = self.template["spec"]["containers"][0]["resources"].get("limits", {})
        return self.claimed or next(
            ((name, int(n)) for name, n in limits.items() if "furiosa" in name), (None, 0)
        )

    def set(self, **changes):
        vars(self).update(changes, slim=None)

    def as_object(self):
        metadata = {
            **self.template["metadata"],
            "name": self.name,
            "creationTimestamp": timestamp(self.created),
        }
        if self.gone_at:
            metadata["deletionTimestamp"] = timestamp(self.gone_at + 30)
        conditions = [{"type": "Ready", "status": str(self.ready)}] if self.node else []
        if self.unschedulable:
            why = f"0/2 nodes are available: 2 Insufficient {self.devices[0]}. preemption: not eligible"
            conditions = [
                {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": why}
            ]
        container = {"restartCount": max(self.exits - (not self.ready), 0), "state": {"running": {}}}
        if self.exits:
            container["lastState"] = {
                "terminated": {"exitCode": 1, "reason": self.exit_reason, "message": self.exit_message}
            }
            if not self.ready:
                container["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self.pinned_to]}]}
        affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        return {
            "metadata": metadata,
            "spec": {"nodeName": self.node, "affinity": {"nodeAffinity": affinity} if self.pinned_to else {}},
            "status": {"conditions": conditions, "containerStatuses": [container], "podIP": "10.0.0.1"},
        }

    def metrics(self):
        failed = self.served if self.kind == "erring" else 0
        answered = self.served - failed
        buckets = {
            "0.01": 0 if self.kind == "slow" else answered,
            "0.1": 0 if self.kind == "slow" else answered,
        }
        lines = [
            f'{REQUESTS_METRIC}{{outcome="success"}} {answered}',
            f'{REQUESTS_METRIC}{{outcome="error"}} {failed}',
            *(
                f'{OBSERVED_METRIC}{{bin="{name}",signal="class"}} {answered * share}'
                for name, share in zip("ab", (1, 0) if self.kind == "biased" else (0.5, 0.5), strict=True)
            ),
            *(
                f'{DURATION_METRIC}_bucket{{le="{le}"}} {n}'
                for le, n in {**buckets, "+Inf": answered}.items()
            ),
        ]
        return "\n".join(lines)
