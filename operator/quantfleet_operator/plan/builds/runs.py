"""The few facts about a Job and its pod that a build depends on."""

from quantfleet_operator.kube.naming import BUILD_LABEL, STAGE_LABEL
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.builds.job import BASELINE_ANNOTATION, OPTIONS_ANNOTATION, TEMPLATE_ANNOTATION

# A Job whose pod is stuck on a lost node gets FailureTarget, and may never get Failed.
_ENDINGS = ("Complete", "Failed", "FailureTarget")
_USUAL_WAITS = (None, "ContainerCreating", "PodInitializing")


def slim_job(job: KubeObject) -> KubeObject:
    metadata = job["metadata"]
    annotations = metadata.get("annotations", {})
    conditions = job.get("status", {}).get("conditions") or ()
    ending = next((c for c in conditions if c["type"] in _ENDINGS and c["status"] == "True"), None)
    return {
        "name": metadata["name"],
        "uid": metadata["uid"],
        "created": metadata["creationTimestamp"],
        "build": metadata["labels"].get(BUILD_LABEL),
        "options": annotations.get(OPTIONS_ANNOTATION),
        "template": annotations.get(TEMPLATE_ANNOTATION),
        "baseline": annotations.get(BASELINE_ANNOTATION),
        "suspended": job["spec"].get("suspend", False),
        "ended": ending and ending.get("lastTransitionTime", metadata["creationTimestamp"]),
        "timedOut": bool(ending and ending.get("reason") == "DeadlineExceeded"),
    }


def uneventful(pod: KubeObject) -> bool:
    """Whether a slim pod is on its usual way. Its Job's end, or a timer, then wakes the build in time."""
    waits_for = pod.get("waiting", {}).get("reason")
    return waits_for in _USUAL_WAITS and pod.keys().isdisjoint(("unschedulable", "disrupted", "outlived"))


def slim_job_pod(pod: KubeObject) -> KubeObject:
    metadata, status = pod["metadata"], pod.get("status", {})
    # An injected sidecar may come first, so the stage's container is found by its name.
    stage = metadata["labels"][STAGE_LABEL]
    container: KubeObject = next((c for c in pod["spec"]["containers"] if c["name"] == stage), {})
    state: KubeObject = next(
        (c["state"] for c in status.get("containerStatuses", ()) if c["name"] == stage), {}
    )
    conditions = {c["type"]: c for c in status.get("conditions", ())}
    scheduled, disrupted = conditions.get("PodScheduled", {}), conditions.get("DisruptionTarget", {})
    waiting, exited = state.get("waiting", {}), state.get("terminated")
    slim = {
        "name": metadata["name"],
        "uid": metadata["uid"],
        "job": next((owner["uid"] for owner in metadata.get("ownerReferences", ())), None),
        "started": "running" in state or exited is not None,
        "mounted": conditions.get("PodReadyToStartContainers", {}).get("status") == "True",
        "unschedulable": scheduled.get("reason") == "Unschedulable"
        and scheduled.get("message", "no node fits"),
        "waiting": {key: waiting[key] for key in waiting.keys() & {"reason", "message"}},
        "exited": exited and {key: exited.get(key) for key in ("exitCode", "reason", "message")},
        # A mesh's sidecar runs on after the stage, and so the Job never ends by itself.
        "outlived": exited is not None and len(pod["spec"]["containers"]) > 1,
        # The kubelet gives a reason to a pod that it evicts or turns away.
        "disrupted": (status.get("reason") and (status.get("message") or status["reason"]))
        or (disrupted.get("status") == "True" and disrupted.get("message", "it was evicted"))
        or ("deletionTimestamp" in metadata and "it was deleted"),
        "image": container.get("image"),
        "memoryLimit": container.get("resources", {}).get("limits", {}).get("memory"),
    }
    return {key: value for key, value in slim.items() if value}
