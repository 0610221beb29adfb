"""What one plan tells the next.

It is stored before anything is applied, so it knows the counts that a stale cache does not yet show.
If it is lost, the workloads carry enough to go on: a rollout then repeats its pauses.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ConfigDict, Field, ValidationError

from quantfleet_api import GROUP
from quantfleet_api.devices import REVISION_LABEL
from quantfleet_api.schema import Record
from quantfleet_api.status import HistoryEntry
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.analysis import Counts
from quantfleet_operator.plan.rollouts.claims import template_name
from quantfleet_operator.plan.rollouts.nodes import required_terms
from quantfleet_operator.plan.rollouts.revisions import Revision
from quantfleet_operator.plan.rollouts.steps import Progress

REVISION_ANNOTATION = f"{GROUP}/revision"
STABLE_ANNOTATION = f"{GROUP}/stable"
VERDICT_ANNOTATION = f"{GROUP}/rolled-back"
HOLD_ANNOTATION = f"{GROUP}/undone-to"
NO_NODE = "no-eligible-node.invalid"

_R = TypeVar("_R", bound=Record)


class Allotment(Record):
    revision: Revision
    replicas: int = 0
    nodes: list[str] = Field(default_factory=list)
    """In place of `replicas`, for a revision on every node."""


class Rejection(Record):
    attempt: str
    """A hash of all that makes a try a new one."""
    reason: str
    message: str


class Hold(Record):
    """An undo in force."""

    revision: str
    request: str
    """A hash of what the resource asked for then. The hold ends when that changes."""


class Term(HistoryEntry):
    options: str | None = None
    """A hash of the fields of `serving` that shaped its pods, where they are known."""


class Memory(Record):
    model_config = ConfigDict(frozen=False)

    allotments: dict[str, Allotment] = Field(default_factory=dict)
    stable: str | None = None
    """The last revision that rolled out completely."""
    destination: str | None = None
    progress: Progress | None = None
    marks: dict[str, Counts] = Field(default_factory=dict)
    """The stable pods' metrics when this rollout first read them."""
    verdict: Rejection | None = None
    replicas: int = 0
    """`serving.replicas` when it last counted. A move to EveryNode may drop the field, but not the pods."""
    held: int | None = None
    """`Limits.held`. When it is not known, every replica is taken to have had room."""
    calm_since: float | None = None
    deviceless_since: dict[str, float] = Field(default_factory=dict)
    history: list[str] = Field(default_factory=list)
    """The artifacts that have served, latest first."""
    retry: str = ""
    terms: list[Term] = Field(default_factory=list)
    """The latest first."""
    retired: dict[str, Revision] = Field(default_factory=dict)
    """The revisions that were stable before, and that an undo can go to."""
    undo: str = ""
    """The last value of the annotation that was acted on."""
    hold: Hold | None = None
    preview: Allotment | None = None
    """The revision that awaits approval. It is no part of `allotments`, which take traffic."""
    unrouted_since: dict[str, float] = Field(default_factory=dict)
    """For revisions with ready pods that the route does not name."""
    restarts: dict[str, int] = Field(default_factory=dict)
    """Those that were counted, by pod."""
    restarted_at: float | None = None

    def claims(self) -> dict[str, KubeObject]:
        """Of the revisions that have a workload, by the name of the template."""
        return {
            name: allotment.revision.claim
            for allotment in (*self.allotments.values(), self.preview)
            if allotment and allotment.revision.claim
            if (name := template_name(allotment.revision.template["spec"]))
        }

    def calm_for(self, seconds: float, now: float) -> bool:
        return self.calm_since is not None and now - self.calm_since >= seconds


def recall(stored: Mapping[str, Any], workloads: Sequence[KubeObject], running: set[str]) -> Memory:
    """`running` names the revisions that have pods. A workload with none may be the cache's ghost."""
    memory = _read(Memory, stored) if stored else None
    known = memory.allotments if memory else {}
    unknown = (w for w in workloads if w["metadata"]["labels"].get(REVISION_LABEL) not in known)
    found = [(allotment, w) for w in unknown if (allotment := _allotment_of(w))]
    if memory is None:
        memory = Memory(held=None if found else 0, replicas=max((a.replicas for a, _ in found), default=0))
        # Both are marked if the operator stopped between two applies; the one taking over is larger.
        for allotment, workload in sorted(found, key=lambda pair: pair[0].replicas + len(pair[0].nodes)):
            memory.allotments[allotment.revision.name] = allotment
            annotations = workload["metadata"]["annotations"]
            memory.hold = _read(Hold, annotations.get(HOLD_ANNOTATION, "")) or memory.hold
            if STABLE_ANNOTATION in annotations:
                memory.stable = allotment.revision.name
                memory.verdict = _read(Rejection, annotations.get(VERDICT_ANNOTATION, ""))
        memory.destination = memory.stable or next(reversed(memory.allotments), None)
    for allotment, _ in found:
        if allotment.revision.name in running:
            memory.allotments.setdefault(allotment.revision.name, allotment)
    return memory


def _read(kind: type[_R], stored: Mapping[str, Any] | str) -> _R | None:
    try:
        return kind.model_validate_json(stored) if isinstance(stored, str) else kind.model_validate(stored)
    except ValidationError:
        return None


def _allotment_of(workload: KubeObject) -> Allotment | None:
    revision = _read(Revision, workload["metadata"]["annotations"].get(REVISION_ANNOTATION, ""))
    if revision is None:
        return None
    if not revision.every_node:
        return Allotment(revision=revision, replicas=workload["spec"].get("replicas", 0))
    terms = required_terms(workload["spec"]["template"]["spec"])
    nodes = {name for term in terms for field in term.get("matchFields", ()) for name in field["values"]}
    return Allotment(revision=revision, nodes=sorted(nodes - {NO_NODE}))
