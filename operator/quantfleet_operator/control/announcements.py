"""Events, log lines and counters for what changed. A restart changes nothing, so it repeats none."""

import logging
import time
from collections.abc import Sequence

from quantfleet_operator.control import metrics
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.kube.kinds import EVENT, MODEL
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.builds.plan import LONGEST_NOTICE
from quantfleet_operator.plan.conditions import Standing, condition
from quantfleet_operator.plan.ledger import read_ledger
from quantfleet_operator.plan.reasons import Event
from quantfleet_operator.plan.reconcile import Desired
from quantfleet_operator.plan.rollouts.contract import Notice

logger = logging.getLogger(__name__)


def notices_for(
    desired: Desired, verdict: Standing, before: KubeObject, old_ledger: str | None
) -> list[Notice]:
    """Also counts the builds and rollouts that ended."""
    notices = [*_build_notices(desired, old_ledger), *(desired.serving.notices if desired.serving else ())]
    ready = condition(before, "Ready")
    changed = (ready.get("reason"), before.get("phase")) != (verdict.reason, verdict.phase)
    # A rollout announces its own steps.
    if changed and verdict.phase != "RollingOut" and all(n.reason != verdict.reason for n in notices):
        notices.append(Notice(verdict.reason, verdict.message, verdict.troubled))
    if desired.serving and desired.build and desired.build.state == "Built":
        serving = desired.serving.serving
        if serving and serving.name != before.get("servingRevision", {}).get("name"):
            metrics.ROLLOUTS.labels("completed").inc()
        elif changed and desired.serving.state == "Failed":
            metrics.ROLLOUTS.labels("failed").inc()
    return notices


def _build_notices(desired: Desired, old_ledger: str | None) -> list[Notice]:
    if desired.build is None:
        return []
    build = desired.build.build
    if not (build.summary or build.setback) or build in (known := read_ledger(old_ledger).builds):
        return []
    if build.setback:
        refused = build.summary and not build.passed
        outcome = "gate_failed" if refused else "retried" if build.setback.retry_at else "failed"
        metrics.BUILDS.labels(outcome).inc()
        return [Notice(build.setback.reason, desired.build.message, warning=True)]
    if any(
        old.passed and (old.id, old.digest, old.baseline) == (build.id, build.digest, build.baseline)
        for old in known
    ):
        return []  # Only its signing has moved on.
    assert build.summary
    if build.summary.unscored:
        metrics.BUILDS.labels("unscored").inc()
        return [Notice(Event.NOT_SCORED, f"The model was {build.summary.unscored.in_full()}", warning=True)]
    metrics.BUILDS.labels("passed").inc()
    gate = build.summary.gate
    assert gate
    warnings = [Notice(Event.BUILD_WARNING, text, warning=True) for text in build.summary.warnings]
    return [
        Notice(Event.GATE_PASSED, f"{gate.scores()}, on {gate.extent()} ({build.summary.recipe})"),
        *warnings,
    ]


async def announce(client: Client, resource: KubeObject, notices: Sequence[Notice]) -> None:
    """An Event that cannot be written is dropped: status has the same news."""
    subject = {key: resource["metadata"][key] for key in ("namespace", "name", "uid")}
    about = {"namespace": subject["namespace"], "model": subject["name"]}
    for notice in notices:
        level = logging.WARNING if notice.warning else logging.INFO
        logger.log(level, "%s", notice.message, extra={"fields": {**about, "reason": notice.reason}})
        now = timestamp_of(time.time())
        name = f"{subject['name'][:200].rstrip('-.')}.{time.time_ns():x}"
        event = {
            "metadata": {"namespace": subject["namespace"], "name": name},
            "involvedObject": {"apiVersion": MODEL.api_version, "kind": MODEL.name, **subject},
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "message": notice.message[:LONGEST_NOTICE],
            "source": {"component": "quantfleet"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await client.create(EVENT, event)
        except ApiError as error:
            logger.warning("Could not record an Event: %s", error, extra={"fields": about})
