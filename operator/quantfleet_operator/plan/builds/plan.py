"""The next step of a build, as a pure function of its record and its Jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from quantfleet_api import RETRY_ANNOTATION
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import Stage, StageResult
from quantfleet_api.profiles import stages_of
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.status import Phase
from quantfleet_operator.kube.clock import seconds_of, timestamp_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.builds.baseline import Served, outdated
from quantfleet_operator.plan.builds.diagnosis import POD_LAG_SECONDS, Problem, blocker_of, outcome_of
from quantfleet_operator.plan.builds.job import TEMPLATE_ANNOTATION, job_name, options_hash, stage_job
from quantfleet_operator.plan.builds.signing import awaits_signature, key_exposure
from quantfleet_operator.plan.ledger import Build, Setback
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts.contract import GatedArtifact
from quantfleet_operator.settings import Settings

START_SECONDS = 3
"""A pod that has not started after this long may be stuck for a reason that only an Event gives."""

LONGEST_NOTICE = 1024
"""The most characters in an Event's message."""

_FIRST_PAUSE, _LONGEST_PAUSE = 10, 900
_SCHEDULING_SECONDS = 300
"""An unschedulable Job keeps its slot this long: a full cluster should not draw in the whole queue."""

_PHASES: dict[Stage, Phase] = {
    "prepare": "Preparing",
    "calibrate": "Calibrating",
    "quantize": "Quantizing",
    "import": "Importing",
    "sign": "Signing",
}


@dataclass(frozen=True)
class BuildInputs:
    model: QuantizedModel
    settings: Settings
    jobs: Sequence[KubeObject]
    pods: Sequence[KubeObject]
    warnings: Sequence[KubeObject]
    """The Warning Events of `slow_starter`, oldest first."""
    has_slot: bool
    now: float
    served: Served


@dataclass(frozen=True)
class BuildPlan:
    build: Build
    state: Literal["Built", "Building", "Failed"]
    phase: Phase = "Pending"
    reason: str = ""
    message: str = ""
    troubled: bool = False
    create: KubeObject | None = None
    running: str | None = None
    """The one unfinished Job that should exist."""
    wants_slot: bool = False
    follows_pod: bool = False
    """Whether even an uneventful change of the Job's pod would change this plan."""
    wake_after: float | None = None


def gated_artifact(build: Build) -> GatedArtifact | None:
    """The only way from a build to serving."""
    if build.digest and build.summary and build.summary.servable and not build.setback:
        return GatedArtifact(build.digest, build.summary)
    return None


def slow_starter(jobs: Sequence[KubeObject], pods: Sequence[KubeObject], now: float) -> str | None:
    """The UID of the Job or pod whose Events the next plan needs."""
    job = max((job for job in jobs if not job["ended"]), key=lambda job: job["created"], default=None)
    if job is None or now < seconds_of(job["created"]) + START_SECONDS:
        return None
    pod = _pod_of(job, pods)
    return None if pod and pod.keys() & {"started", "unschedulable"} else str((pod or job)["uid"])


def plan_build(build: Build, inputs: BuildInputs) -> BuildPlan:
    spec = inputs.model.spec
    if exposure := key_exposure(spec, inputs.settings):
        return BuildPlan(build, "Failed", "Failed", Cause.INVALID_SPEC.value, exposure, troubled=True)
    if outdated(build, spec, inputs.served):
        build = _next_attempt(build, build.retries)
    if build.passed and not awaits_signature(build, spec, inputs.settings):
        return BuildPlan(build.model_copy(update={"setback": None}) if build.setback else build, "Built")
    stage: Stage = "sign" if build.passed else next(s for s in stages_of(spec) if s not in build.stages)
    if build.setback:
        return _after_setback(build, build.setback, stage, inputs)
    name = job_name(inputs.model, build, stage)
    job = next((job for job in inputs.jobs if job["name"] == name), None)
    if job is None:
        return _start(build, stage, inputs)
    pod = _pod_of(job, inputs.pods)
    if not (job["ended"] or (pod and "outlived" in pod)):
        return (
            _running(build, stage, name) if pod and "started" in pod else _starting(build, stage, job, inputs)
        )
    outcome = outcome_of(stage, job, pod, inputs.now)
    if outcome is None:
        return replace(_running(build, stage, name), follows_pod=True, wake_after=POD_LAG_SECONDS / 3)
    if isinstance(outcome, Problem):
        return plan_build(_with_problem(build, outcome, job, inputs), inputs)
    if stage == "sign":
        return plan_build(_with_signature(build, job, inputs), inputs)
    advanced = _with_result(build, stage, outcome, job, inputs)
    if outdated(advanced, inputs.model.spec, inputs.served):
        advanced = _next_attempt(build, build.retries)  # From `build`, which still has the earlier stages.
    return plan_build(advanced, inputs)


def _next_attempt(build: Build, retries: int) -> Build:
    return Build(id=build.id, attempt=build.attempt + 1, retries=retries, stages=build.stages)


def _with_signature(build: Build, job: KubeObject, inputs: BuildInputs) -> Build:
    """The next key gets a Job of another name. So does this one, if the Job was made for an earlier key."""
    current = _job_for(build, "sign", inputs)["metadata"]["annotations"][TEMPLATE_ANNOTATION]
    signer = inputs.settings.signing_secret if job["template"] == current else None
    return build.model_copy(update={"attempt": build.attempt + 1, "signed_with": signer})


def _job_for(build: Build, stage: Stage, inputs: BuildInputs) -> KubeObject:
    return stage_job(inputs.model, build, stage, inputs.settings, inputs.served)


def _pod_of(job: KubeObject, pods: Sequence[KubeObject]) -> KubeObject | None:
    return next((pod for pod in pods if pod.get("job") == job["uid"]), None)


def _running(build: Build, stage: Stage, name: str) -> BuildPlan:
    phase = _PHASES[stage]
    message = f"Job {name} runs the {stage} stage"
    return BuildPlan(build, "Building", phase, Reason(phase).value, message, running=name, wants_slot=True)


def _start(build: Build, stage: Stage, inputs: BuildInputs) -> BuildPlan:
    if inputs.model.spec.suspend:
        return BuildPlan(build, "Building", "Pending", Reason.SUSPENDED.value)
    if not inputs.has_slot:
        message = f"waiting for one of the cluster's {inputs.settings.max_concurrent_builds} build slots"
        return BuildPlan(build, "Building", "Pending", Reason.QUEUED.value, message, wants_slot=True)
    job = _job_for(build, stage, inputs)
    return replace(_running(build, stage, job["metadata"]["name"]), create=job, wake_after=START_SECONDS + 1)


def _starting(build: Build, stage: Stage, job: KubeObject, inputs: BuildInputs) -> BuildPlan:
    age = inputs.now - seconds_of(job["created"])
    plan = replace(_running(build, stage, job["name"]), wake_after=min(max(age / 2, START_SECONDS), 60))
    blocker = blocker_of(stage, job, _pod_of(job, inputs.pods), inputs.warnings)
    if blocker is None:
        return plan
    wanted = _job_for(build, stage, inputs)["metadata"]["annotations"]
    if wanted[TEMPLATE_ANNOTATION] != job["template"] and not inputs.model.spec.suspend:
        # A Job's pod cannot be edited, and the new options may be the cure.
        return plan_build(build.model_copy(update={"attempt": build.attempt + 1}), inputs)
    return replace(
        plan,
        reason=blocker.reason.value,
        message=blocker.message,
        troubled=blocker.reason is not Reason.QUEUED,
        follows_pod=True,
        # A pod that cannot start must not keep other builds waiting.
        wants_slot=blocker.reason is Reason.JOB_UNSCHEDULABLE and age < _SCHEDULING_SECONDS,
    )


def _after_setback(build: Build, setback: Setback, stage: Stage, inputs: BuildInputs) -> BuildPlan:
    asked = _retry_token(inputs.model) not in ("", setback.retry_token)
    changed = setback.options not in (None, options_hash(inputs.model.spec))
    if asked or changed or (setback.retry_at is not None and inputs.now >= setback.retry_at):
        again = _next_attempt(build, 0 if asked or changed else build.retries + 1)
        if build.passed:  # Only the signing failed, so the verdict stands.
            again = build.model_copy(
                update={"attempt": again.attempt, "retries": again.retries, "setback": None}
            )
        return plan_build(again, inputs)
    if setback.retry_at is None:
        return BuildPlan(build, "Failed", "Failed", setback.reason, setback.message, troubled=True)
    message = f"{setback.message} (retry {build.retries + 1} at {timestamp_of(setback.retry_at)})"
    wait = setback.retry_at - inputs.now
    return BuildPlan(build, "Building", _PHASES[stage], setback.reason, message, True, wake_after=wait)


def _with_result(
    build: Build, stage: Stage, result: StageResult, job: KubeObject, inputs: BuildInputs
) -> Build:
    if result.cause is None and stage != stages_of(inputs.model.spec)[-1]:
        return build.model_copy(update={"stages": {**build.stages, stage: result.digest}})
    if result.summary is None:
        problem = Problem(result.cause or Cause.INTERNAL_ERROR, result.message or "the Job gave no verdict")
        return _with_problem(build, problem, job, inputs)
    verdict = {"digest": result.digest, "summary": result.summary, "baseline": job["baseline"]}
    if result.cause is None and result.summary.servable:
        return build.model_copy(update={**verdict, "stages": {}})
    scores = result.summary.gate.scores() if result.summary.gate else "the Job gave no reason"
    setback = Setback(
        reason=Cause.GATE_FAILED.value,
        message=_with_advice(result.message or scores, result.summary.advice),
        retry_token=_retry_token(inputs.model),
    )
    return build.model_copy(update={**verdict, "setback": setback})


def _with_advice(message: str, advice: str | None) -> str:
    """Short enough for an Event, which would otherwise lose the advice at its end."""
    if not advice:
        return message
    ending = f". Advice: {_clipped(advice, LONGEST_NOTICE // 2)}"
    return _clipped(message.rstrip("."), LONGEST_NOTICE - len(ending)) + ending


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _with_problem(build: Build, problem: Problem, job: KubeObject, inputs: BuildInputs) -> Build:
    # The store lost or damaged what an earlier stage pushed, and only that stage can make it again.
    lost_input = bool(build.stages) and problem.reason in (Cause.ARTIFACT_NOT_FOUND, Cause.DIGEST_MISMATCH)
    message, retry_at = problem.message, None
    if problem.transient or lost_input:
        if build.retries < inputs.model.spec.jobs.backoff_limit:
            retry_at = round(inputs.now) + min(_FIRST_PAUSE * 2**build.retries, _LONGEST_PAUSE)
        else:
            message += f" (gave up after {build.retries} retries, which is jobs.backoffLimit)"
    setback = Setback(
        reason=problem.reason.value,
        message=message,
        retry_at=retry_at,
        options=job["options"],
        retry_token=_retry_token(inputs.model),
    )
    return build.model_copy(update={"setback": setback, "stages": {} if lost_input else build.stages})


def _retry_token(model: QuantizedModel) -> str:
    return model.metadata.annotations.get(RETRY_ANNOTATION, "")
