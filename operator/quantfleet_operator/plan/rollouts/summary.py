"""Puts the state of serving into one reason and one sentence."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from quantfleet_api.devices import DRA_DRIVER, DRIVER_LABEL
from quantfleet_api.failures import Cause
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts import ports
from quantfleet_operator.plan.rollouts.claims import CLAIMED
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.fleet import Seen, awaits_device
from quantfleet_operator.plan.rollouts.health import state_of, unready_since
from quantfleet_operator.plan.rollouts.llm_release import least_driver
from quantfleet_operator.plan.rollouts.memory import Memory
from quantfleet_operator.plan.rollouts.moves import State
from quantfleet_operator.plan.rollouts.revisions import device_choices
from quantfleet_operator.plan.rollouts.steps import Progress, width
from quantfleet_operator.plan.rollouts.targets import devices_per_copy, devices_per_replica, rollout_policy

_COARSE = 1.5
"""How many times its step a revision's share must be, to be worth a warning."""


@dataclass(frozen=True)
class Summary:
    state: Literal["Settled", "Progressing", "Failed"]
    reason: str
    message: str


def refusal(inputs: ServingInputs) -> Summary | None:
    """Why no revision can be made of this spec. Whatever is serving goes on."""
    spec, settings = inputs.model.spec, inputs.settings
    if spec.target == "RNGD" and not (settings.simulate_npus or settings.allow_unconfined_seccomp):
        return Summary(
            "Failed",
            Reason.SECCOMP_NOT_ALLOWED,
            "furiosa-llm runs only with the seccomp profile Unconfined, which this installation does not "
            "allow. Set the chart's rngd.allowUnconfinedSeccomp=true; the build goes on meanwhile",
        )
    if inputs.slices_unreadable and spec.serving.devices.device_class_name:
        return Summary(
            "Failed",
            Reason.CLAIMS_UNAVAILABLE,
            f"serving.devices.deviceClassName cannot be used: {inputs.slices_unreadable}, "
            "or remove the field to use Furiosa's device plugin",
        )
    if conflict := ports.conflict(spec.serving):
        return Summary("Failed", Cause.INVALID_SPEC.value, conflict)
    if inputs.artifact:
        least = devices_per_copy(spec, inputs.artifact.summary)
        if (asked := devices_per_replica(spec, inputs.artifact.summary)) % least:
            return Summary(
                "Failed",
                Cause.INVALID_SPEC.value,
                f"serving.devices.perReplica is {asked}, and one copy of this model takes {least} devices; "
                f"remove the field, or set a multiple of {least}",
            )
    return None


def summarize(memory: Memory, fleet: Mapping[str, Seen], inputs: ServingInputs, blocked: bool) -> Summary:
    seen = fleet[memory.destination or ""]
    group = seen.group
    if memory.verdict:
        return Summary("Failed", memory.verdict.reason, memory.verdict.message)
    if group.size == 0 and not group.pinned and not any(other.pods for other in fleet.values()):
        unproven = "" if group.name == memory.stable else f"; revision {group.name} is tried on scaling up"
        return Summary("Settled", Reason.SCALED_TO_ZERO, f"serving.replicas is 0{unproven}")
    if not group.nodes and not group.count(State.READY) and (group.size or group.pinned):
        return Summary("Progressing", Reason.NO_ELIGIBLE_NODE, _no_node(seen, inputs))
    if blocked:
        # The scheduler may object to something that no device would cure.
        trouble = seen.trouble(with_ready=False)
        return Summary(
            "Failed",
            Reason.DOWNTIME_NOT_ALLOWED,
            f"Revision {group.name} has no room unless the last old replica stops. Add a "
            f"{group.device or 'node'} and the rollout goes on by itself, or set "
            "serving.rollout.allowDowntime: true to accept a gap while the new pod starts"
            + (f". Now {trouble.message}" if trouble else ""),
        )
    if memory.progress:
        return _rolling(memory.progress, seen)
    return _at_rest(seen, any(other.pods for other in fleet.values() if other is not seen), inputs)


def _no_node(seen: Seen, inputs: ServingInputs) -> str:
    waiting = "serving starts by itself when one appears"
    if inputs.artifact and (least := least_driver(inputs.artifact.summary, inputs.settings)):
        waiting += f". Its driver must be {least[0]}.{least[1]} or later, by the label {DRIVER_LABEL}"
    if seen.nodes.cordoned:
        return (
            f"{_cordoned(seen)}, and no other node fits; serving resumes by itself after `kubectl uncordon`"
        )
    if seen.nodes.resting:
        return (
            f"{_nodes_are(seen.nodes.resting)} not ready, or tainted against serving's tolerations, and no "
            f"other node fits; {waiting}"
        )
    if seen.group.device and awaits_device(seen, inputs):
        names = device_choices(inputs, inputs.artifact) if inputs.artifact else []
        count = devices_per_replica(inputs.model.spec, inputs.artifact.summary) if inputs.artifact else 1
        if seen.group.device in CLAIMED.values():
            return (
                f"No node's ResourceSlices of {DRA_DRIVER} offer {count} device{'s' * (count > 1)} with the "
                f"arch {seen.group.device.rpartition(':')[2]}; {waiting}. Check Furiosa's DRA driver, and "
                "serving's nodeSelector and tolerations, or remove serving.devices.deviceClassName"
            )
        return (
            f"No node advertises {f'{count} of ' if count > 1 else ''}"
            f"{' or '.join(names or [seen.group.device])}; {waiting}. Check Furiosa's device plugin, "
            "and serving's nodeSelector and tolerations, or set serving.devices.resourceName"
        )
    return f"No schedulable node fits serving's nodeSelector, affinity, tolerations and resources; {waiting}"


def _nodes_are(names: Collection[str]) -> str:
    first, *rest = sorted(names)
    return f"Node {first} and {len(rest)} more are" if rest else f"Node {first} is"


def _cordoned(seen: Seen) -> str:
    return f"{_nodes_are(seen.nodes.cordoned)} cordoned"


def coarse_steps(inputs: ServingInputs, size: int) -> str | None:
    """A warning, if a step that the user chose is far less than the share that whole pods get."""
    serving = inputs.model.spec.serving
    if serving.route or not (size and serving.rollout.has("steps") and serving.rollout.steps):
        return None
    step = min(serving.rollout.steps)
    # Where there is room, the canary joins the old pods and replaces none.
    share = 100 * width(step, size) // (size + (width(step, size) == 1))
    if share < _COARSE * step:
        return None
    return (
        f"serving.rollout.steps asks for {step}%, but the Service shares requests out by pod, so with "
        f"{size} replica{'s' * (size > 1)} a new revision gets {share}% or more. "
        "Set serving.route for exact shares"
    )


def _rolling(progress: Progress, seen: Seen) -> Summary:
    group = seen.group
    step = "the canary" if progress.percent == 0 else f"the {progress.percent}% step"
    wanted, ready = width(progress.percent, group.size), group.count(State.READY)
    if ready >= wanted:
        return Summary("Progressing", Reason.ROLLING_OUT, f"Watching revision {group.name} at {step}")
    trouble = seen.trouble(with_ready=False)
    message = f"Revision {group.name} has {ready} of {wanted} replicas ready for {step}"
    return Summary("Progressing", Reason.ROLLING_OUT, f"{message}; {trouble.message}" if trouble else message)


def _at_rest(seen: Seen, others_remain: bool, inputs: ServingInputs) -> Summary:
    group = seen.group
    ready = group.count(State.READY)
    message = f"Revision {group.name} has {ready} of {group.size} replicas ready"
    if ready >= group.size:
        if others_remain or (not group.pinned and len(seen.pods) > group.size):
            return Summary("Progressing", Reason.SCALING_DOWN, f"{message}; the other pods are stopping")
        return Summary("Settled", Reason.SERVING, message)
    trouble = seen.trouble(with_ready=False)
    # Room may come by itself at any time, so only pods that have it can be overdue.
    deadline = rollout_policy(inputs.model.spec).deadline_seconds
    starting = [unready_since(pod) for pod in seen.pods if state_of(pod) is State.STARTING]
    overdue = bool(starting) and inputs.now - min(starting) >= deadline
    failed = overdue or bool(trouble and trouble.fatal and not ready)
    if trouble:
        message += f"; {trouble.message}"
        if trouble.reason == Reason.UNSCHEDULABLE and seen.nodes.cordoned:
            message += f". {_cordoned(seen)}"
        return Summary("Failed" if failed else "Progressing", trouble.reason, message)
    if overdue:
        return Summary(
            "Failed", Reason.DEADLINE_EXCEEDED, f"{message} after {deadline} s; see the pods' events"
        )
    return Summary("Progressing", Reason.STARTING, message)
