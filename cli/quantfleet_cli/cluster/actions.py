"""`quantfleet retry`, `rebuild`, `undo` and `approve`. Each sets an annotation, as a manifest in git can."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any

from quantfleet_api import APPROVE_ANNOTATION, REBUILD_ANNOTATION, RETRY_ANNOTATION, UNDO_ANNOTATION
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.status import HistoryEntry
from quantfleet_cli.cluster.history import find
from quantfleet_cli.cluster.kubectl import MODELS, Kubectl
from quantfleet_cli.cluster.status import holds, status_of

_NOTICE_SECONDS = 15
_FIELD_MANAGER = "--field-manager=quantfleet-cli"
"""Flux removes what kubectl's own field managers have set."""

Model = dict[str, Any]


def retry(args: Namespace) -> None:
    kubectl = Kubectl(args)
    if holds(kubectl.model(args.name), "Ready"):
        print(f"{args.name} is ready; there is nothing to retry")
        return
    _start_again(kubectl, args.name, RETRY_ANNOTATION, "retry")


def rebuild(args: Namespace) -> None:
    _start_again(Kubectl(args), args.name, REBUILD_ANNOTATION, "rebuild")


def undo(args: Namespace) -> None:
    kubectl, name = Kubectl(args), args.name
    model = kubectl.model(name)
    _require_running(model)
    entries = _history(model)
    target = undo_target(entries, name) if args.to is None else find(entries, args.to, name)
    if not target.undoable:
        gone = "is no longer kept, or the chart's settings now forbid its pods; revert the manifest"
        why = gone if target.stable_at else "never became the serving one"
        raise Failure(
            Cause.INVALID_SPEC, f"revision {target.revision} {why}; see `quantfleet history {name}`"
        )
    if target.outcome == "Serving" and holds(model, "Ready"):
        print(f"{name} already serves revision {target.revision}")
        return

    def begun(now: Model) -> bool:
        going = [entry for entry in _history(now) if not entry.ended_at]
        return bool(going) and going[0].revision == target.revision

    if not _request(kubectl, name, UNDO_ANNOTATION, f"{target.revision} {_now()}", begun):
        raise _not_started(name, f"the undo to revision {target.revision}")
    verb = "staying with" if target.outcome == "Serving" else "going back to"
    print(
        f"{name}: {verb} revision {target.revision}, until the spec asks for another; "
        f"follow it with `quantfleet status {name} --watch`"
    )


def undo_target(entries: Sequence[HistoryEntry], name: str) -> HistoryEntry:
    """What served before the latest change. Two people who both undo must not go back twice."""
    at = next((at for at, entry in enumerate(entries) if entry.outcome == "Serving"), None)
    if at is None:
        raise Failure(
            Cause.INVALID_SPEC, f"no revision of {name} has served yet, so there is none to go back to"
        )
    serving, latest = entries[at], entries[0]
    before = [entry for entry in entries[at + 1 :] if entry.stable_at]
    if latest.outcome == "AwaitingApproval" and before:
        raise Failure(
            Cause.INVALID_SPEC,
            f"revision {latest.revision} of {name} only awaits approval, and takes no traffic; pass --to "
            f"{before[0].revision} to go back, or --to {serving.revision} to stay with what is serving",
        )
    if not latest.ended_at and latest is not serving:
        if any(entry.revision == latest.revision for entry in before):
            raise Failure(
                Cause.INVALID_SPEC,
                f"{name} is going back to revision {latest.revision} already; pass --to {latest.revision} to "
                f"skip any pauses, or --to {serving.revision} to stay with what is serving",
            )
        return serving
    if latest.outcome in ("RolledBack", "Undone") or (before and before[0].outcome == "Undone"):
        raise Failure(
            Cause.INVALID_SPEC,
            f"the latest change of {name} has been taken back already, and revision {serving.revision} is "
            f"serving; to go further back, pick one from `quantfleet history {name}` and pass --to",
        )
    if not before:
        raise Failure(Cause.INVALID_SPEC, f"{name} keeps no revision from before {serving.revision}")
    return find(entries, before[0].revision, name)


def approve(args: Namespace) -> None:
    kubectl, name = Kubectl(args), args.name
    model = kubectl.model(name)
    _require_running(model)
    waiting = _waiting(model)
    if waiting is None:
        raise Failure(
            Cause.INVALID_SPEC, f"no revision of {name} awaits approval; see `quantfleet status {name}`"
        )
    if args.revision is not None and find(_history(model), args.revision, name).revision != waiting:
        raise Failure(
            Cause.INVALID_SPEC, f"it is revision {waiting} that awaits approval, not {args.revision}"
        )
    if not _request(kubectl, name, APPROVE_ANNOTATION, waiting, lambda now: _waiting(now) != waiting):
        raise _not_started(name, f"the rollout of revision {waiting}")
    print(f"{name}: revision {waiting} approved; follow it with `quantfleet status {name} --watch`")


def _history(model: Model) -> list[HistoryEntry]:
    return status_of(model).history or []


def _waiting(model: Model) -> str | None:
    return next((entry.revision for entry in _history(model) if entry.outcome == "AwaitingApproval"), None)


def _require_running(model: Model) -> None:
    if model["spec"].get("suspend"):
        name = model["metadata"]["name"]
        raise Failure(
            Cause.INVALID_SPEC, f"{name} is suspended, so no pod would move; set spec.suspend: false"
        )


def _now() -> str:
    return datetime.now(timezone.utc).isoformat()


def _request(
    kubectl: Kubectl, name: str, annotation: str, value: str, begun: Callable[[Model], bool]
) -> bool:
    """An annotation makes no new generation, so a `kubectl wait` that came too soon would see old news."""
    kubectl.run("annotate", "--overwrite", _FIELD_MANAGER, MODELS, name, f"{annotation}={value}")
    return kubectl.wait_for(name, begun, _NOTICE_SECONDS) is not None


def _not_started(name: str, what: str) -> Failure:
    return Failure(
        Cause.SOURCE_UNAVAILABLE,
        f"{what} is requested, but has not started; check that the operator runs, and read the Events "
        f"in `kubectl describe qm {name}`",
    )


def _start_again(kubectl: Kubectl, name: str, annotation: str, action: str) -> None:
    before = kubectl.model(name).get("status")
    if _request(kubectl, name, annotation, _now(), lambda now: now.get("status") != before):
        print(f"{name}: {action} started; follow it with `quantfleet status {name} --watch`")
    else:
        print(f"{name}: {action} requested, but not started; is it suspended, or the operator down?")
