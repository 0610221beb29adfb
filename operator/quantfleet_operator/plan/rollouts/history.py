"""What was tried and how it ended, and which revisions are kept to go back to."""

from quantfleet_api.devices import REVISION_LABEL
from quantfleet_api.jobs import GateFigures, Origin
from quantfleet_api.spec.data import public_uri
from quantfleet_api.status import Outcome
from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.kube.encoding import sorted_json
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.memory import Memory, Term
from quantfleet_operator.plan.rollouts.revisions import Revision, ban, pod_options_hash

_RECENT_TERMS = 12
"""Beyond these, only the latest term of each kept revision stays."""
_TEMPLATE_BYTES = 300_000
"""For all retired revisions together, since a ConfigMap holds 1 MiB."""
_LONGEST_MESSAGE = 500


def was_stable(memory: Memory, revision: Revision, inputs: ServingInputs) -> bool:
    """Whether the spec, which asks for `revision`, goes back to what served before the stable one.

    An upgrade gives the same manifest another revision, so artifacts and options are compared too.
    """
    if revision.name in memory.retired:
        return True
    options = pod_options_hash(inputs.model)
    served = [term for term in memory.terms if term.stable_at and term.artifact == revision.artifact]
    if memory.allotments[memory.stable or ""].revision.artifact == revision.artifact:
        current = next((term.options for term in served if term.revision == memory.stable), None)
        return current not in (None, options) and any(term.options == options for term in served)
    if not served:
        return revision.artifact in memory.history
    return any(term.options in (None, options) for term in served)


def scores_of(revision: Revision, memory: Memory, inputs: ServingInputs) -> GateFigures | None:
    if summary := inputs.summaries.get(revision.artifact):
        return summary.gate
    return next((term.gate for term in memory.terms if term.artifact == revision.artifact), None)


def record(memory: Memory, asked: Revision | None, inputs: ServingInputs) -> None:
    """Brings the terms in line with what this plan decided. `asked` is the spec's revision."""
    current: dict[str, tuple[Revision, Outcome]] = {}
    for name in filter(None, (memory.stable, memory.destination)):
        current[name] = memory.allotments[name].revision, "Serving" if name == memory.stable else "RollingOut"
    if memory.preview:
        current[memory.preview.revision.name] = memory.preview.revision, "AwaitingApproval"

    now = timestamp_of(inputs.now)
    terms = [t if t.ended_at or t.revision in current else _ended(t, memory, now) for t in memory.terms]
    for name, (revision, outcome) in current.items():
        at = next((at for at, term in enumerate(terms) if term.revision == name and not term.ended_at), None)
        if at is None:
            at = 0
            terms.insert(at, _begun(revision, memory, inputs))
        changes: dict[str, object] = {}
        if terms[at].outcome != outcome:
            changes |= {"outcome": outcome, "stable_at": now if outcome == "Serving" else None}
        if terms[at].options is None and asked and asked.name == name:
            changes["options"] = pod_options_hash(inputs.model)
        if changes:
            terms[at] = terms[at].model_copy(update=changes)
    memory.terms = terms
    _forget(memory, inputs)


def _begun(revision: Revision, memory: Memory, inputs: ServingInputs) -> Term:
    earlier = next((term for term in memory.terms if term.artifact == revision.artifact), None)
    summary = inputs.summaries.get(revision.artifact)
    source = (summary and summary.origin) or (earlier and earlier.source)
    spec = inputs.model.spec
    if not source and inputs.artifact and inputs.artifact.digest == revision.artifact:
        # The artifact is of a release that did not note its origin.
        written = spec.model or spec.artifact
        source = Origin.of(public_uri(written.uri)) if written else None
    term = Term(
        revision=revision.name,
        outcome="RollingOut",
        artifact=revision.artifact,
        source=source,
        gate=scores_of(revision, memory, inputs),
        started_at=timestamp_of(inputs.now),
        options=next((term.options for term in memory.terms if term.revision == revision.name), None),
    )
    if revision.name != memory.stable:
        return term
    # It served before any history was kept, or the ledger was lost.
    made = {w["metadata"]["labels"].get(REVISION_LABEL): w["metadata"] for w in inputs.workloads}
    since = made.get(revision.name, {}).get("creationTimestamp", term.started_at)
    return term.model_copy(update={"outcome": "Serving", "started_at": since, "stable_at": since})


def _ended(term: Term, memory: Memory, now: str) -> Term:
    outcome: Outcome
    if memory.verdict and not term.stable_at:
        outcome, message = "RolledBack", f"{memory.verdict.reason}: {memory.verdict.message}"
    elif memory.hold:
        outcome, message = "Undone", f"`quantfleet undo` went back to {memory.hold.revision}"
    elif term.stable_at:
        outcome, message = "Replaced", f"the spec asked for {memory.stable}"
    else:
        outcome, message = "Cancelled", "the spec changed"
    return term.model_copy(
        update={"outcome": outcome, "message": message[:_LONGEST_MESSAGE], "ended_at": now}
    )


def _forget(memory: Memory, inputs: ServingInputs) -> None:
    limit = inputs.model.spec.serving.revision_history_limit
    if memory.stable:
        artifacts = dict.fromkeys((memory.allotments[memory.stable].revision.artifact, *memory.history))
        memory.history = list(artifacts)[: limit + 1]
    served = dict.fromkeys(term.revision for term in memory.terms if term.stable_at)
    earlier = [name for name in served if name != memory.stable and name in memory.retired]
    held, kept, size = memory.hold and memory.hold.revision, {}, 0
    for position, name in enumerate(earlier):
        size += len(sorted_json(memory.retired[name].template))
        if name == held or (position < limit and size <= _TEMPLATE_BYTES):
            kept[name] = memory.retired[name]
    memory.retired = kept

    unlisted, terms = {memory.stable, *kept}, []
    for position, term in enumerate(memory.terms):
        latest = bool(term.stable_at) and term.revision in unlisted
        if latest:
            unlisted.remove(term.revision)
        undoable = latest and not (term.revision in kept and ban(kept[term.revision], inputs.settings))
        if latest or position < _RECENT_TERMS:
            terms.append(
                term if term.undoable == undoable else term.model_copy(update={"undoable": undoable})
            )
    memory.terms = terms
