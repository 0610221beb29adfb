"""An undo: a kept revision stands in for the spec's, until the spec asks for something else.

It is remembered here and not read from the annotation, which a GitOps tool may remove.
"""

from quantfleet_api import REBUILD_ANNOTATION, RETRY_ANNOTATION, UNDO_ANNOTATION
from quantfleet_operator.kube.naming import short_hash
from quantfleet_operator.plan.reasons import Event, Reason
from quantfleet_operator.plan.rollouts.contract import Notice, ServingInputs
from quantfleet_operator.plan.rollouts.memory import Hold, Memory
from quantfleet_operator.plan.rollouts.ports import offered
from quantfleet_operator.plan.rollouts.revisions import Revision, ban, pod_options_hash
from quantfleet_operator.plan.rollouts.summary import Summary

_UNDER_WAY = (Reason.ROLLING_OUT, Reason.SCALING_DOWN)


def follow(memory: Memory, asked: Revision | None, inputs: ServingInputs) -> list[Notice]:
    """Ends a hold that the spec has outlived, and begins one that the annotation asks for."""
    notices = []
    if memory.hold and (_outlived(memory.hold, memory, asked, inputs) or not held_revision(memory)):
        ended = f"The undo to {memory.hold.revision} has ended, and the spec counts again"
        notices.append(Notice(Event.UNDO_ENDED, ended))
        memory.hold = None
    token = inputs.model.metadata.annotations.get(UNDO_ANNOTATION, "").strip()
    if token in ("", memory.undo):
        return notices
    memory.undo, name = token, token.split()[0]
    if not inputs.memory:
        # A copied resource, or a lost ledger: the request may be an old one.
        return notices
    if objection := _objection(_kept(memory, name), memory, inputs):
        return [*notices, Notice(Event.UNDO_REFUSED, f"Cannot undo to {name}: {objection}", warning=True)]
    memory.hold = Hold(revision=name, request=_request(memory, inputs))
    return [*notices, Notice(Event.UNDO_STARTED, f"Going back to revision {name}")]


def held_revision(memory: Memory) -> Revision | None:
    if memory.hold is None:
        return None
    allotment = memory.allotments.get(memory.hold.revision)
    return allotment.revision if allotment else memory.retired.get(memory.hold.revision)


def described(summary: Summary, memory: Memory, hold: Hold, others_remain: bool) -> Summary:
    """The resource is never Ready while it serves something other than its spec."""
    if memory.verdict:
        return summary
    note = (
        f"An undo holds revision {hold.revision}, which differs from the spec. Revert or correct the "
        "manifest, or run `quantfleet retry` to roll it out as it is"
    )
    if summary.state == "Settled":
        return Summary("Failed", Reason.UNDONE, f"{summary.message}. {note}")
    under_way = summary.reason in _UNDER_WAY or (summary.reason == Reason.STARTING and others_remain)
    reason = Reason.UNDOING if under_way else summary.reason
    return Summary(summary.state, reason, f"{summary.message.rstrip('.')}. {note}")


def _outlived(hold: Hold, memory: Memory, asked: Revision | None, inputs: ServingInputs) -> bool:
    """An undo under way gives way only to another revision, or the one that it leaves would serve on."""
    under_way = hold.revision != memory.stable and not memory.verdict
    if under_way and (asked is None or asked.name == hold.revision):
        return False
    return hold.request != _request(memory, inputs)


def _request(memory: Memory, inputs: ServingInputs) -> str:
    """Neither an autoscaler, an upgrade, nor the `allowDowntime` that an undo may need changes it."""
    model = inputs.model
    retry = model.metadata.annotations.get(RETRY_ANNOTATION) or memory.retry
    rebuild = model.metadata.annotations.get(REBUILD_ANNOTATION, "")
    return short_hash([model.spec.build_fields(), pod_options_hash(model), retry, rebuild])


def _kept(memory: Memory, name: str) -> Revision | None:
    return memory.allotments[name].revision if name == memory.stable else memory.retired.get(name)


def _objection(revision: Revision | None, memory: Memory, inputs: ServingInputs) -> str | None:
    if revision is None:
        kept = ", ".join(filter(None, (memory.stable, *memory.retired))) or "none"
        return f"it is not a kept revision that has served (those are: {kept})"
    if revision.name == memory.stable:
        return None
    if inputs.model.spec.serving.route and "http" not in offered(revision):
        return "its pods take only TLS, so serving.route could not reach them"
    return ban(revision, inputs.settings)
