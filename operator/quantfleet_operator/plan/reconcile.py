"""From a resource and what exists to what should exist. Pure: no clock, no network, no state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec
from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.status import Status, Store
from quantfleet_operator.kube.encoding import sorted_json
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.builds.baseline import served
from quantfleet_operator.plan.builds.job import build_id, simulated
from quantfleet_operator.plan.builds.plan import BuildInputs, BuildPlan, gated_artifact, plan_build
from quantfleet_operator.plan.conditions import Standing, stalled
from quantfleet_operator.plan.ledger import Build, Ledger, ledger_object, read_ledger
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts.contract import ServingInputs, ServingPlan
from quantfleet_operator.plan.rollouts.fleet import live_pods
from quantfleet_operator.plan.rollouts.health import state_of
from quantfleet_operator.plan.rollouts.moves import State
from quantfleet_operator.plan.rollouts.plan import plan_serving
from quantfleet_operator.settings import Settings

_MOST_BUILDS = 100
"""Many builds can share one kept artifact, and a ConfigMap holds 1 MiB."""


@dataclass(frozen=True)
class Observed:
    resource: KubeObject
    now: float
    ledger: str | None = None
    jobs: Sequence[KubeObject] = ()
    job_pods: Sequence[KubeObject] = ()
    warnings: Sequence[KubeObject] = ()
    has_slot: bool = True
    workloads: Sequence[KubeObject] = ()
    pods: Sequence[KubeObject] = ()
    nodes: Sequence[KubeObject] = ()
    metrics: Mapping[str, str] = field(default_factory=dict)
    serving_warnings: Mapping[str, str] = field(default_factory=dict)
    routes: Mapping[str, KubeObject] = field(default_factory=dict)
    slices_unreadable: str | None = None


@dataclass(frozen=True)
class Desired:
    verdict: Standing
    facts: KubeObject
    """The status, without what the verdict decides."""
    ledger: KubeObject | None = None
    """Stored first, so that a crash repeats no decision. Without one, every child is left as it is."""
    build: BuildPlan | None = None
    delete_jobs: Sequence[str] = ()
    serving: ServingPlan | None = None
    follows_nodes: bool = False
    wake_after: float | None = None


def reconcile(observed: Observed, settings: Settings) -> Desired:
    try:
        model = _parsed(sorted_json({**observed.resource, "status": {}}))
        ledger = read_ledger(observed.ledger)
    except Failure as failure:
        return Desired(stalled(failure.cause.value, failure.message), unplanned_facts(observed))

    build = _plan_build(model, ledger, observed, settings)
    serving = _plan_serving(model, build, ledger, observed, settings)
    builds = _builds_to_keep(ledger, build.build, serving)
    verdict = _verdict(build, serving)
    return Desired(
        verdict=_suspended(verdict) if model.spec.suspend else verdict,
        facts=_facts(model, builds, observed.jobs, serving, settings),
        ledger=ledger_object(model, Ledger(builds=builds, serving=dict(serving.memory))),
        build=build,
        delete_jobs=[
            job["name"] for job in observed.jobs if not model.spec.suspend and _superseded(job, build)
        ],
        serving=serving,
        follows_nodes=_follows_nodes(model, serving),
        wake_after=min((s for s in (build.wake_after, serving.wake_after) if s is not None), default=None),
    )


def unplanned_facts(observed: Observed) -> KubeObject:
    """The last status, for when no plan can be made. The pods are counted anew, or Available would lie."""
    pods = [pod for revision in live_pods(observed.pods).values() for pod in revision]
    ready = sum(state_of(pod) is State.READY for pod in pods)
    return {**observed.resource["status"], "replicas": len(pods), "readyReplicas": ready}


@lru_cache(maxsize=256)
def _parsed(resource: bytes) -> QuantizedModel:
    try:
        return QuantizedModel.model_validate(msgspec.json.decode(resource))
    except ValidationError as error:
        found = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise Failure(Cause.INVALID_SPEC, found) from None


def _plan_build(model: QuantizedModel, ledger: Ledger, observed: Observed, settings: Settings) -> BuildPlan:
    wanted = build_id(model, settings)
    build = next((build for build in ledger.builds if build.id == wanted), None) or Build(id=wanted)
    inputs = BuildInputs(
        model=model,
        settings=settings,
        jobs=observed.jobs,
        pods=observed.job_pods,
        warnings=observed.warnings,
        has_slot=observed.has_slot,
        now=observed.now,
        served=served(ledger.serving, observed.workloads, observed.pods),
    )
    return plan_build(build, inputs)


def _plan_serving(
    model: QuantizedModel, build: BuildPlan, ledger: Ledger, observed: Observed, settings: Settings
) -> ServingPlan:
    inputs = ServingInputs(
        model=model,
        artifact=gated_artifact(build.build) if build.state == "Built" else None,
        settings=settings,
        workloads=observed.workloads,
        pods=observed.pods,
        nodes=observed.nodes,
        memory=ledger.serving,
        metrics=observed.metrics,
        now=observed.now,
        warnings=observed.serving_warnings,
        summaries={b.digest: b.summary for b in (*ledger.builds, build.build) if b.digest and b.summary},
        routes=observed.routes,
        slices_unreadable=observed.slices_unreadable,
    )
    return plan_serving(inputs)


def _builds_to_keep(ledger: Ledger, current: Build, serving: ServingPlan) -> list[Build]:
    """Remembering a kept revision's build is what lets the user go back to it without a Job."""
    kept = [b for b in ledger.builds if b.id != current.id and b.digest in serving.kept_artifacts]
    return [*kept, current][-_MOST_BUILDS:]


def _superseded(job: KubeObject, build: BuildPlan) -> bool:
    """The current build's finished Jobs stay for their logs, until Kubernetes expires them."""
    return bool(job["build"] != build.build.id or (not job["ended"] and job["name"] != build.running))


def _follows_nodes(model: QuantizedModel, serving: ServingPlan) -> bool:
    if not (serving.memory or serving.attempted):
        return False
    counted_on_cpus = model.spec.target == "CPU" and model.spec.serving.placement != "EveryNode"
    return serving.state != "Settled" or not counted_on_cpus


def _verdict(build: BuildPlan, serving: ServingPlan) -> Standing:
    if build.state == "Failed" and not serving.undone:
        return stalled(build.reason, build.message)
    if build.state == "Building" and not (serving.refused or serving.undone):
        return Standing("Reconciling", build.phase, build.reason, build.message, build.troubled)
    if serving.state == "Failed":
        return stalled(serving.reason, serving.message)
    if serving.reason == Reason.AWAITING_APPROVAL:
        return Standing("Reconciling", "AwaitingApproval", serving.reason, serving.message)
    if serving.state == "Progressing":
        return Standing("Reconciling", "RollingOut", serving.reason, serving.message)
    return Standing("Ready", "Ready", serving.reason, serving.message)


def _suspended(verdict: Standing) -> Standing:
    """Both plans stand still by themselves. A failure stays in view, and nothing claims to progress."""
    if verdict.holds == "Stalled":
        return verdict
    ready = verdict.holds == "Ready"
    message = "spec.suspend is true" + ("" if ready else ", and this generation is not fully serving")
    return Standing("Ready" if ready else None, "Suspended", Reason.SUSPENDED.value, message)


def _facts(
    model: QuantizedModel,
    builds: list[Build],
    jobs: Sequence[KubeObject],
    serving: ServingPlan,
    settings: Settings,
) -> KubeObject:
    judged = next((build for build in reversed(builds) if build.summary), None)
    summary, current = judged.summary if judged else None, builds[-1]
    baselines = (job["baseline"] for job in jobs if not job["ended"])
    kept = {*serving.kept_artifacts, *current.stages.values(), *filter(None, [current.digest, *baselines])}
    return Status(
        target=model.spec.target
        + (" (Simulated)" if serving.simulated or simulated(model.spec, settings) else ""),
        gate=summary.gate if summary else None,
        unscored=summary.unscored if summary else None,
        warnings=[*(summary.warnings if summary else ()), *serving.warnings] or None,
        advice=summary.advice if summary else None,
        report=judged.digest if judged else None,
        serving_revision=serving.serving,
        attempted_revision=serving.attempted,
        history=list(serving.history) or None,
        kept_digests=sorted(kept),
        replicas=serving.replicas,
        ready_replicas=serving.ready_replicas,
        selector=serving.selector,
        url=serving.url,
        preview_url=serving.preview_url,
        store=Store(repository=settings.repository(model.metadata.namespace), bundled=settings.store_bundled),
    ).as_dict()
