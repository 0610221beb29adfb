"""What the reconciler gives `plan_serving`, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from quantfleet_api.jobs import ArtifactSummary
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.status import HistoryEntry, Revision
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.settings import Settings


@dataclass(frozen=True)
class GatedArtifact:
    digest: str
    summary: ArtifactSummary


@dataclass(frozen=True)
class ServingInputs:
    model: QuantizedModel
    artifact: GatedArtifact | None
    """What this generation asks for. None while it is being built, and when its build failed."""
    settings: Settings
    workloads: Sequence[KubeObject]
    """The Deployments and DaemonSets that the resource owns."""
    pods: Sequence[KubeObject]
    nodes: Sequence[KubeObject]
    memory: Mapping[str, Any]
    """The last plan's `memory`, or empty if there was none or it was lost. Never an older plan's."""
    metrics: Mapping[str, str]
    """The metrics page of each pod in the last plan's `scrape` that answered, by pod name."""
    now: float
    warnings: Mapping[str, str] = field(default_factory=dict)
    """What Events say of the `silent_objects`, by name."""
    summaries: Mapping[str, ArtifactSummary] = field(default_factory=dict)
    """Of the kept builds, by digest."""
    routes: Mapping[str, KubeObject] = field(default_factory=dict)
    """The resource's routes by kind, empty where there is none yet. An unreadable kind is left out."""
    slices_unreadable: str | None = None
    """Why `nodes` cannot show the devices that may be claimed."""


@dataclass(frozen=True)
class Notice:
    """A Kubernetes Event."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class ServingPlan:
    state: Literal["Settled", "Progressing", "Failed"]
    """Settled: every wanted replica is ready. Failed: nothing more happens until the user acts."""
    reason: str
    message: str
    refused: bool = False
    """Whether the spec cannot be served whatever its build gives, which is worth knowing before it ends."""
    undone: bool = False
    """Whether an undo keeps the spec's revision from serving, whatever its build gives."""
    objects: Sequence[KubeObject] = ()
    """Applied in order. An owned Deployment, DaemonSet, Service or budget that is not here is deleted,
    unless nothing is here."""
    routes: Sequence[KubeObject] = ()
    """Applied after `objects`. An owned route that is not here is deleted, on the same condition."""
    reads_slices: bool = False
    """Whether the plan holds only if `nodes` showed the devices that may be claimed."""
    claim_templates: Sequence[KubeObject] = ()
    """Applied before `objects`."""
    delete_claim_templates: Sequence[str] = ()
    delete_pods: Sequence[str] = ()
    annotate_pods: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Annotations to merge into pods, by name, before any object is applied. A failure does no harm."""
    memory: Mapping[str, Any] = field(default_factory=dict)
    """JSON that is stored before any object is applied, and handed to the next plan."""
    serving: Revision | None = None
    attempted: Revision | None = None
    history: Sequence[HistoryEntry] = ()
    warnings: Sequence[str] = ()
    simulated: bool = False
    """Whether a revision that may take traffic computes on the CPU in place of its NPU."""
    replicas: int = 0
    ready_replicas: int = 0
    selector: str | None = None
    url: str | None = None
    preview_url: str | None = None
    kept_artifacts: frozenset[str] = frozenset()
    """The digests that a kept revision needs."""
    scrape: Mapping[str, str] = field(default_factory=dict)
    """The metrics URLs to read before the next plan, by pod name."""
    notices: Sequence[Notice] = ()
    wake_after: float | None = None
    """Seconds until the plan may change with no object changing."""

    @property
    def final(self) -> bool:
        """Whether planning again after its writes would decide nothing new. DaemonSets are paced by us."""
        by_node = any(obj["kind"] == "DaemonSet" for obj in self.objects)
        return not self.memory or (self.state == "Settled" and not (by_node or self.delete_claim_templates))
