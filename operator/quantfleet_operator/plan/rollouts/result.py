"""Turns what a plan has decided, which is all in its memory, into objects and status."""

from collections.abc import Iterator, Mapping, Sequence

from quantfleet_api import status
from quantfleet_operator.kube.kinds import GRPC_ROUTE, HTTP_ROUTE
from quantfleet_operator.kube.naming import serving_labels
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts import objects, ports, preview, restarts, routes
from quantfleet_operator.plan.rollouts.contract import ServingInputs, ServingPlan
from quantfleet_operator.plan.rollouts.fleet import Seen, live_pods
from quantfleet_operator.plan.rollouts.health import state_of, unready_since
from quantfleet_operator.plan.rollouts.history import scores_of
from quantfleet_operator.plan.rollouts.memory import Allotment, Memory
from quantfleet_operator.plan.rollouts.moves import State
from quantfleet_operator.plan.rollouts.revisions import Revision
from quantfleet_operator.plan.rollouts.steps import CALM_SECONDS, WATCH_SECONDS
from quantfleet_operator.plan.rollouts.summary import Summary, coarse_steps
from quantfleet_operator.plan.rollouts.targets import rollout_policy
from quantfleet_operator.plan.rollouts.weights import Weigher

_RECHECK_SECONDS = 30


def result(
    memory: Memory,
    summary: Summary,
    asked: Revision | None,
    fleet: Mapping[str, Seen],
    weigher: Weigher,
    inputs: ServingInputs,
) -> ServingPlan:
    """`asked` is the revision of the spec."""
    model, route = inputs.model, inputs.model.spec.serving.route
    # The stable revision comes first, so that nothing wrong with a new one can hold it up.
    allotments = [memory.allotments[n] for n in sorted(memory.allotments, key=lambda n: n != memory.stable)]
    revisions = [allotment.revision for allotment in allotments]
    pods = [pod for found in live_pods(inputs.pods).values() for pod in found]
    wakes = [_wake_after(memory, pods, inputs), restarts.seconds_left(memory, inputs.now)]
    weights, wanted_routes = {}, []
    if route and allotments:
        weights = weigher.weights()
        wanted_routes = routes.routes(model, route, revisions, weights)
        wakes += [weigher.wake_after(), routes.reread_after(inputs)]
        if summary.state == "Settled" and (refused := routes.refusal(HTTP_ROUTE.name, inputs)):
            summary = Summary("Progressing", Reason.ROUTE_NOT_READY, f"{summary.message}. {refused}")
    restarted = restarts.warning(memory)

    def describe(revision: Revision) -> status.Revision:
        seen, built = fleet.get(revision.name), inputs.summaries.get(revision.artifact)
        return status.Revision(
            name=revision.name,
            artifact=revision.artifact,
            ready_replicas=len(seen.ready_pods()) if seen else 0,
            gate=scores_of(revision, memory, inputs),
            unscored=True if built and built.unscored else None,
            route_percent=weights.get(revision.name, 0)
            if route and HTTP_ROUTE.name in inputs.routes
            else None,
        )

    needed = (asked, memory.preview and memory.preview.revision, *revisions, *memory.retired.values())
    return ServingPlan(
        state=summary.state,
        reason=summary.reason,
        message=f"{summary.message}. {restarted}"
        if restarted and summary.state == "Settled"
        else summary.message,
        undone=memory.hold is not None,
        objects=list(_objects(memory, allotments, pods, inputs)) if allotments else [],
        routes=[wanted for wanted in wanted_routes if wanted["kind"] in inputs.routes],
        memory=memory.as_dict() if allotments else {},
        serving=describe(revisions[0]) if memory.stable else None,
        attempted=describe(asked) if asked else None,
        history=memory.terms,
        warnings=list(filter(None, (restarted, *_warnings(memory, fleet, wanted_routes, inputs)))),
        simulated=any(revision.simulated for revision in revisions),
        replicas=len(pods),
        ready_replicas=sum(state_of(pod) is State.READY for pod in pods),
        selector=",".join(f"{key}={value}" for key, value in sorted(serving_labels(model).items())),
        url=objects.url(model, revisions[0]) if allotments else None,
        preview_url=preview.url(model, memory.preview) if memory.preview else None,
        kept_artifacts=frozenset((*memory.history, *(revision.artifact for revision in needed if revision))),
        wake_after=min((seconds for seconds in wakes if seconds is not None), default=None),
    )


def _objects(
    memory: Memory, allotments: Sequence[Allotment], pods: Sequence[KubeObject], inputs: ServingInputs
) -> Iterator[KubeObject]:
    model, revisions = inputs.model, [allotment.revision for allotment in allotments]
    yield objects.service(model, revisions)
    # A budget cannot count a DaemonSet's pods, and a drain does not evict them.
    if model.spec.serving.disruption_budget.enabled and not any(r.every_node for r in revisions):
        overdue = inputs.now - rollout_policy(model.spec).deadline_seconds
        written_off = sum(state_of(p) is State.WAITING and unready_since(p) <= overdue for p in pods)
        yield objects.disruption_budget(model, sum(a.replicas for a in allotments), written_off)
    for allotment in allotments:
        if model.spec.serving.route:
            yield routes.backend(model, allotment.revision)
        yield objects.workload(model, allotment, memory)
    if memory.preview:
        yield from preview.objects_of(model, memory.preview)


def _warnings(
    memory: Memory, fleet: Mapping[str, Seen], wanted_routes: Sequence[KubeObject], inputs: ServingInputs
) -> Iterator[str | None]:
    yield ports.unused(inputs.model.spec.serving)
    if memory.destination:
        yield coarse_steps(inputs, fleet[memory.destination].group.size)
    for kind in (route["kind"] for route in wanted_routes):
        # Where the Gateway API is missing, one warning says it.
        if kind != GRPC_ROUTE.name or HTTP_ROUTE.name in inputs.routes:
            yield routes.refusal(kind, inputs) or routes.silence(kind, inputs)


def _wake_after(memory: Memory, pods: Sequence[KubeObject], inputs: ServingInputs) -> float | None:
    spec, now = inputs.model.spec, inputs.now
    if spec.suspend or not memory.allotments:
        return None
    if memory.progress and memory.progress.running:
        pause_left = (memory.progress.paused_at or 0) + spec.serving.rollout.pause_seconds - now
        return pause_left if 0 < pause_left < WATCH_SECONDS else WATCH_SECONDS
    moving = len(memory.allotments) > 1 and pods and not memory.calm_for(CALM_SECONDS, now)
    if memory.deviceless_since or moving:
        return WATCH_SECONDS
    shown = preview.look(memory.preview, inputs).pods if memory.preview else ()
    unready = any(state_of(pod) is not State.READY for pod in (*pods, *shown))
    # Why a DaemonSet's pod is missing shows only in an Event, and Events are not watched.
    missing = any(workload["status"].get("lacksPods") for workload in inputs.workloads)
    return _RECHECK_SECONDS if unready or missing else None
