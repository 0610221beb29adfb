"""What became of a Job, or why it does not start, in words that say what to do."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from quantfleet_api.failures import Cause
from quantfleet_api.jobs import FORMAT_VERSION, Stage, StageResult
from quantfleet_api.schema import Record
from quantfleet_operator.kube.clock import seconds_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts.health import IMAGE_FIX, IMAGE_WAITS

POD_LAG_SECONDS = 15
"""Jobs and pods come through separate watches, so a Job may be seen to end before its pod is."""

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_KILLED = (137, 143)


@dataclass(frozen=True)
class Problem:
    reason: Reason | Cause
    message: str
    transient: bool = False


def outcome_of(
    stage: Stage, job: KubeObject, pod: KubeObject | None, now: float
) -> StageResult | Problem | None:
    """For an ended stage. A result has a digest, and None means that the pod's end is not seen yet."""
    exited = pod.get("exited") if pod else None
    result = _result_in(exited["message"]) if exited else None
    if exited and exited["exitCode"] == 0:
        return _checked(stage, result)
    if job["timedOut"]:
        return Problem(
            Reason.JOB_DEADLINE_EXCEEDED,
            f"the {stage} Job ran out of time, or its pod never started; raise jobs.activeDeadlineSeconds",
        )
    if pod and exited and exited["reason"] == "OOMKilled":
        return Problem(Reason.JOB_OUT_OF_MEMORY, _out_of_memory(stage, pod.get("memoryLimit")))
    if pod and "disrupted" in pod:
        return _interrupted(stage, pod["disrupted"])
    if result:
        return _checked(stage, result) if result.cause else _interrupted(stage, "it was killed as it ended")
    if exited:
        return _died(stage, job, exited)
    if now < seconds_of(job["ended"]) + POD_LAG_SECONDS:
        return None
    return _interrupted(stage, "it is gone, and its result with it")


def blocker_of(
    stage: Stage, job: KubeObject, pod: KubeObject | None, warnings: Sequence[KubeObject]
) -> Problem | None:
    """Why a Job's pod has not started. `warnings` are the Events of the pod, or of a Job without one."""
    if job["suspended"]:
        return Problem(
            Reason.QUEUED, f"the {stage} Job is suspended until a queue, such as Kueue's, admits it"
        )
    latest = {warning["reason"]: warning["message"] for warning in warnings}
    if pod is None:
        if refusal := latest.get("FailedCreate"):
            # Each try names another pod, which would make status change for ever.
            refusal = re.sub(r'^.*?[pP]ods? "[^"]*" is (forbidden|invalid): ', "", refusal)
            return Problem(Reason.JOB_POD_REFUSED, f"the cluster refuses the {stage} Job's pod: {refusal}")
        return None
    if why := pod.get("unschedulable"):
        if claim := re.search(r'persistentvolumeclaim "[^"]+" not found', why):
            return _no_volume(stage, claim[0])
        why = re.sub(r"\s*(no new claims to deallocate, )?preemption:.*", "", why)
        return Problem(
            Reason.JOB_UNSCHEDULABLE,
            f"no node can run the {stage} Job: {why} See jobs.resources, nodeSelector and tolerations",
        )
    waiting = pod.get("waiting", {})
    if waiting.get("reason") in IMAGE_WAITS:
        message = f"the {stage} Job cannot pull {pod.get('image')}; {IMAGE_FIX}"
        return Problem(Reason.JOB_IMAGE_UNAVAILABLE, message)
    if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
        detail = waiting.get("message", waiting["reason"])
        return Problem(Reason.JOB_CONFIG_INVALID, f"the {stage} Job cannot start: {detail}; see jobs.env")
    failed_mount = latest.get("FailedMount") or latest.get("FailedAttachVolume")
    if failed_mount and "mounted" not in pod:
        return _no_volume(stage, failed_mount.rpartition(" : ")[2])
    if (no_sandbox := latest.get("FailedCreatePodSandBox")) and "mounted" not in pod:
        return Problem(Reason.JOB_POD_REFUSED, f"its node cannot set up the {stage} Job's pod: {no_sandbox}")
    return None


class _Versioned(Record):
    format_version: int = FORMAT_VERSION


def _result_in(message: str | None) -> StageResult | None:
    try:
        # Of another format, nothing else need fit.
        if (version := _Versioned.model_validate_json(message or "").format_version) != FORMAT_VERSION:
            return StageResult(format_version=version, cause=Cause.UNKNOWN_FORMAT)
        return StageResult.model_validate_json(message or "")
    except ValidationError:
        return None


def _checked(stage: Stage, result: StageResult | None) -> StageResult | Problem:
    if result is None:
        return _interrupted(stage, "it left no result that this operator can read")
    if result.format_version != FORMAT_VERSION:
        return Problem(
            Cause.UNKNOWN_FORMAT,
            f"the {stage} Job answered in format {result.format_version}, and this operator reads format "
            f"{FORMAT_VERSION}; use images of the operator's own release",
        )
    if result.cause in (None, Cause.GATE_FAILED) and _DIGEST.fullmatch(result.digest or ""):
        return result
    if result.cause:
        return Problem(result.cause, result.message, result.cause.transient)
    return Problem(Cause.INTERNAL_ERROR, f"the {stage} Job reported success without a digest")


def _died(stage: Stage, job: KubeObject, exited: KubeObject) -> Problem:
    code = exited["exitCode"]
    if code in _KILLED:
        return _interrupted(stage, f"it was killed (exit code {code})")
    last_words = " ".join((exited["message"] or "no output").split())[-500:]
    return Problem(
        Reason.JOB_CRASHED,
        f"the {stage} Job ended with exit code {code}: {last_words}; see `kubectl logs job/{job['name']}`",
    )


def _interrupted(stage: Stage, how: str) -> Problem:
    message = f"the {stage} Job's pod did not finish: {how.rstrip('. ')}"
    return Problem(Reason.JOB_INTERRUPTED, message, transient=True)


def _out_of_memory(stage: Stage, limit: str | None) -> str:
    if limit:
        return f"the {stage} Job needed more than {limit} of memory; raise jobs.resources.limits.memory"
    return f"the {stage} Job's node ran out of memory; raise jobs.resources.requests.memory"


def _no_volume(stage: Stage, why: str) -> Problem:
    return Problem(
        Reason.JOB_VOLUME_UNAVAILABLE,
        f"the {stage} Job cannot mount a volume: {why}; provide it in this namespace, "
        "or correct the uri or secretRef that names it",
    )
