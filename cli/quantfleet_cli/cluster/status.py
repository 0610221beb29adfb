"""`quantfleet status`."""

import time
from argparse import Namespace
from typing import Any

from quantfleet_api.status import Condition, Revision, Status
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_cli.cluster.printing import print_data, print_table


def status(args: Namespace) -> int:
    kubectl = Kubectl(args)
    model = kubectl.model(args.name)
    if args.watch:
        return _watch(kubectl, args)
    if args.output:
        print_data(model.get("status", {}), args.output)
    else:
        _describe(model)
    return 0


def current_condition(model: dict[str, Any], kind: str) -> Condition | None:
    """None until the operator has seen this generation."""
    state = status_of(model)
    if state.observed_generation != model["metadata"]["generation"]:
        return None
    return next((condition for condition in state.conditions if condition.type == kind), None)


def holds(model: dict[str, Any], kind: str) -> bool:
    condition = current_condition(model, kind)
    return condition is not None and condition.status == "True"


def status_of(model: dict[str, Any]) -> Status:
    return Status.model_validate(model.get("status", {}))


def _watch(kubectl: Kubectl, args: Namespace) -> int:
    shown = None
    for model in kubectl.watch_model(args.name):
        if args.output:
            print_data(model.get("status", {}), args.output)
        elif (line := state_line(model)) != shown:
            print(f"{time.strftime('%H:%M:%S')} {line}", flush=True)
            shown = line
        if holds(model, "Ready") or holds(model, "Stalled"):
            break
    if not args.output:
        print()
        _describe(model)
    return 0 if holds(model, "Ready") else 1


def state_line(model: dict[str, Any]) -> str:
    ready = current_condition(model, "Ready")
    if ready is None:
        return "Waiting for the operator"
    return f"{status_of(model).phase} ({ready.reason}): {ready.message}"


def _revision(revision: Revision | None) -> str | None:
    if revision is None:
        return None
    parts = (
        revision.name,
        f"{revision.ready_replicas} ready",
        revision.route_percent is not None and f"{revision.route_percent}% of the route",
        revision.gate and f"{revision.gate.metric} {revision.gate.quantized:.2f}",
        revision.unscored and "not scored",
        f"artifact {revision.artifact}",
    )
    return ", ".join(part for part in parts if part)


def _describe(model: dict[str, Any]) -> None:
    state = status_of(model)
    gate, serving, attempted = state.gate, state.serving_revision, state.attempted_revision
    rows = {
        "Model": f"{model['metadata']['namespace']}/{model['metadata']['name']}",
        "Target": state.target or model["spec"]["target"],
        "State": state_line(model),
        "Gate": f"{gate.in_brief()} ({gate.extent()}, scored on the {gate.scored_on.lower()})"
        if gate
        else state.unscored and state.unscored.in_full(),
        "Serving": _revision(serving) or "nothing",
        "Attempted": _revision(attempted) if attempted != serving else None,
        "Replicas": f"{state.ready_replicas} of {state.replicas} ready",
        "URL": state.url,
        "Preview": state.preview_url,
    }
    lines = [*rows.items(), *(("Warning", warning) for warning in state.warnings or ())]
    # The message of a failed gate ends with the advice already.
    if state.advice and state.advice not in state_line(model):
        lines.append(("Advice", state.advice))
    print_table([(f"{label}:", text) for label, text in lines if text])
