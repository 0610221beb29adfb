"""What users may set on pods, separately for Jobs and for serving."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, WithJsonSchema

from quantfleet_api.devices import NPU_RESOURCES
from quantfleet_api.schema import Rule, Section
from quantfleet_api.spec.data import ObjectName, SecretRef

KubernetesValue = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
"""Passed on to Kubernetes as it is."""


def int_or_string(pattern: str, least: int, expected: str) -> tuple[AfterValidator, WithJsonSchema]:
    """Annotates `int | str` as Kubernetes' own types do, with one error where a union gives two."""

    def check(value: int | str) -> int | str:
        if isinstance(value, int) and value >= least:
            return value
        try:
            return TypeAdapter[str](Annotated[str, Field(pattern=pattern)]).validate_python(value)
        except ValidationError:
            raise ValueError(f"must be {expected}") from None

    schema = {"x-kubernetes-int-or-string": True, "pattern": pattern, "minimum": least, "maxLength": 32}
    return AfterValidator(check), WithJsonSchema(schema)


_QUANTITY = int_or_string(
    r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$",
    0,
    "a quantity, such as 2, 500m or 4Gi",
)
Quantity = Annotated[int | str, _QUANTITY[0], _QUANTITY[1]]
LabelValue = Annotated[str, Field(max_length=63, pattern=r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$")]


class Resources(Section):
    requests: dict[str, Quantity] = Field(default_factory=dict, max_length=32)
    """What the scheduler sets aside for the container, by resource name."""
    limits: dict[str, Quantity] = Field(default_factory=dict, max_length=32)
    """The most that the container may use, by resource name."""

    rules = tuple(
        Rule(
            field=name,
            message="must not name an NPU: serving.devices asks for those, and no Job needs one",
            cel=f"!has(self.{name}) || !{list(NPU_RESOURCES)}.exists(npu, npu in self.{name})",
            holds=holds,
        )
        for name, holds in (
            ("requests", lambda s: s.requests.keys().isdisjoint(NPU_RESOURCES)),
            ("limits", lambda s: s.limits.keys().isdisjoint(NPU_RESOURCES)),
        )
    )


class Toleration(Section):
    key: str = Field(default="", max_length=317)
    """The taint's key. Empty, with the operator Exists, matches every taint."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint must have `value`, or any value."""
    value: LabelValue = ""
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    """The taint's effect. Empty matches every effect."""
    toleration_seconds: int | None = Field(default=None, ge=0)
    """How long the pod stays on a node after a NoExecute taint appears. By default for ever."""


class NodeRequirement(Section):
    key: str = Field(min_length=1, max_length=317)
    """The node's label, or `metadata.name` under matchFields."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How the label is compared with `values`."""
    values: list[Annotated[str, Field(max_length=253)]] = Field(default_factory=list, max_length=5000)
    """What the label is compared with."""


class NodeTerm(Section):
    match_expressions: list[NodeRequirement] = Field(default_factory=list, max_length=64)
    """Requirements on the node's labels, all of which must hold."""
    match_fields: list[NodeRequirement] = Field(default_factory=list, max_length=64)
    """Requirements on the node's name, all of which must hold."""


class NodeTerms(Section):
    node_selector_terms: list[NodeTerm] = Field(min_length=1, max_length=1000)
    """A node must match one of these."""


class NodeAffinity(Section):
    required_during_scheduling_ignored_during_execution: NodeTerms | None = None
    """The nodes that the pod may run on."""
    preferred_during_scheduling_ignored_during_execution: list[KubernetesValue] = Field(
        default_factory=list, max_length=64
    )
    """The nodes that the scheduler prefers, as in a Pod."""


class Affinity(Section):
    node_affinity: NodeAffinity | None = None
    """Which nodes the pod needs or prefers."""
    pod_affinity: KubernetesValue | None = None
    """Which pods to run beside, as in a Pod."""
    pod_anti_affinity: KubernetesValue | None = None
    """Which pods to keep away from, as in a Pod."""


class EnvVar(Section):
    name: str = Field(max_length=253, pattern=r"^[-._a-zA-Z][-._a-zA-Z0-9]*$")
    """The variable's name. One that QuantFleet sets itself keeps QuantFleet's value."""
    value: str = Field(default="", max_length=32_768)
    """The variable's value."""
    value_from: KubernetesValue | None = None
    """Where the value comes from, as in a Pod."""

    rules = (
        Rule(
            field="valueFrom",
            message="cannot be set together with value",
            cel="!has(self.value) || !has(self.valueFrom)",
            holds=lambda s: not (s.has("value") and s.has("value_from")),
        ),
    )


class Scratch(Section):
    size: Quantity
    """How large each pod's volume is."""
    storage_class_name: ObjectName | None = None
    """Where the volume comes from. By default the cluster's default class."""


_RESERVED = (
    "/app",
    "/dev",
    "/mnt/quantfleet",
    "/opt/venv",
    "/proc",
    "/run/quantfleet",
    "/sys",
    "/tmp",
    "/usr/local/bin",
    "/var/cache/quantfleet",
    "/var/lib/quantfleet",
    "/var/run/quantfleet",
)
"""Our mounts, our programs and the kernel's folders. In the images, /var/run is a link to /run."""
_ABOVE = sorted({str(folder) for path in _RESERVED for folder in PurePosixPath(path).parents[:-1]})
_OVERLAPS = f"^(({'|'.join(_RESERVED)})(/|$)|({'|'.join(_ABOVE)})$)"


class Volume(Section):
    mount_path: str = Field(max_length=256, pattern=r"^(/\.?[-A-Za-z0-9_][-.A-Za-z0-9_]*)+$")
    """The folder at which the files appear, read-only."""
    config_map_name: ObjectName | None = None
    """A ConfigMap in the resource's namespace."""
    secret_name: ObjectName | None = None
    """A Secret in the resource's namespace."""
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim in the resource's namespace, which every pod's node must be able to mount."""

    rules = (
        Rule(
            field="mountPath",
            message="needs exactly one of configMapName, secretName and claimName",
            cel="[has(self.configMapName), has(self.secretName), has(self.claimName)].exists_one(set, set)",
            holds=lambda s: sum(map(s.has, ("config_map_name", "secret_name", "claim_name"))) == 1,
        ),
        Rule(
            field="mountPath",
            message=f"must be neither in nor above {', '.join(_RESERVED)}; use a folder such as /mnt/NAME",
            cel=f"!self.mountPath.matches('{_OVERLAPS}')",
            holds=lambda s: not re.match(_OVERLAPS, s.mount_path),
        ),
    )


def _apart(volumes: list[Volume]) -> bool:
    folders = [f"{volume.mount_path}/" for volume in volumes]
    return all(sum(other.startswith(folder) for other in folders) == 1 for folder in folders)


class PodOptions(Section):
    node_selector: dict[str, LabelValue] = Field(default_factory=dict, max_length=64)
    """Labels that a node must have."""
    tolerations: list[Toleration] = Field(default_factory=list, max_length=64)
    """The taints that the pods put up with."""
    affinity: Affinity | None = None
    """Which nodes and pods to run near or away from."""
    priority_class_name: ObjectName | None = None
    """The pods' PriorityClass. Serving pods on NPUs have the chart's by default."""
    resources: Resources = Resources()
    """CPU, memory and storage. Each entry replaces the default for that resource."""
    scratch: Scratch | None = None
    """A volume that is made and deleted with each pod, for models too large for the node's own disk."""
    volumes: list[Volume] = Field(default_factory=list, max_length=16)
    """Your own files, such as a proxy's certificate. The signing Job gets none, and furiosa-llm no Secret."""
    env: list[EnvVar] = Field(default_factory=list, max_length=128)
    """More environment variables."""
    labels: dict[str, LabelValue] = Field(default_factory=dict, max_length=64)
    """More labels for the pods, and for their Jobs. Those that QuantFleet or Kubernetes select pods by are
    left out."""
    annotations: dict[str, Annotated[str, Field(max_length=16_384)]] = Field(
        default_factory=dict, max_length=64
    )
    """More annotations for the pods."""
    image_pull_secrets: list[SecretRef] = Field(default_factory=list, max_length=16)
    """Secrets to pull images with, besides the chart's."""
    service_account_name: ObjectName | None = None
    """The pods' ServiceAccount, such as one with a cloud identity. Its API token is not mounted."""

    rules = (
        Rule(
            field="volumes",
            message="each mountPath must differ from the others, and lie in none of them",
            cel="!has(self.volumes) || self.volumes.all(a, "
            "self.volumes.exists_one(b, (b.mountPath + '/').startsWith(a.mountPath + '/')))",
            holds=lambda s: _apart(s.volumes),
        ),
    )
