"""The loop: take a key, look, decide with `reconcile`, write, and say what happened."""

import asyncio
import logging
import time
from collections.abc import Callable

from quantfleet_api.failures import Cause
from quantfleet_operator.control import metrics
from quantfleet_operator.control.announcements import announce, notices_for
from quantfleet_operator.control.cache import NODES, Cache
from quantfleet_operator.control.family import Family
from quantfleet_operator.control.pod_events import PodEvents
from quantfleet_operator.control.routes import LiveRoutes
from quantfleet_operator.control.scraper import Scraper
from quantfleet_operator.control.slices import Slices
from quantfleet_operator.control.workqueue import WorkQueue
from quantfleet_operator.control.writer import Writer
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.kinds import JOB, MODEL, POD
from quantfleet_operator.kube.naming import Key
from quantfleet_operator.plan.builds.plan import slow_starter
from quantfleet_operator.plan.builds.slots import Slots
from quantfleet_operator.plan.conditions import stalled, with_verdict
from quantfleet_operator.plan.reconcile import Desired, Observed, reconcile, unplanned_facts
from quantfleet_operator.settings import Settings

logger = logging.getLogger(__name__)

_WORKERS = 16
"""Workers mostly wait, for the API server or for a pod's metrics."""
_NODE_CALM_SECONDS = 0.5
"""Nodes change in bursts, and each change concerns many resources."""


class Controller:
    def __init__(self, client: Client, scraper: Scraper, settings: Settings) -> None:
        self._client = client
        self._scraper = scraper
        self._pod_events = PodEvents(client)
        self._settings = settings
        self._node_followers: set[Key] = set()
        self._nodes_changed = False
        self._working = asyncio.Event()
        self._stopping = False
        self._busy = 0
        self.queue = WorkQueue()
        self.cache = Cache(self._on_change)
        self._slices = Slices(client, self.queue.add)
        self.slots = Slots(settings.max_concurrent_builds, self.queue.add)

    async def run(self, may_work: Callable[[], bool]) -> None:
        """Works only while `may_work`, and looks at everything again after each pause."""
        workers = (self._work() for _ in range(_WORKERS))
        await asyncio.gather(self._supervise(may_work), self._slices.follow(self._working), *workers)

    async def drain(self) -> None:
        self._stopping = True
        self._working.clear()
        while self._busy:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def _on_change(self, key: Key) -> None:
        if key == NODES:
            self._nodes_changed = True
        else:
            self.queue.add(key)

    async def _supervise(self, may_work: Callable[[], bool]) -> None:
        while not self._stopping:
            if may_work() != self._working.is_set():
                self._pause() if self._working.is_set() else self._resume()
            if self._nodes_changed:
                self._nodes_changed = False
                for key in self._node_followers:
                    self.queue.add(key)
            await asyncio.sleep(_NODE_CALM_SECONDS)

    def _pause(self) -> None:
        logger.warning("Paused: this replica does not see the cluster, or has lost the Lease")
        self._working.clear()

    def _resume(self) -> None:
        logger.info("Reconciling: this replica sees the cluster and leads")
        # Jobs that another leader started count against the limit before any new one is let in.
        for job in self.cache.all(JOB):
            if not job.read()["ended"]:
                self.slots.hold(job.key)
                self.queue.add(job.key)
        for model in self.cache.all(MODEL):
            self.queue.add(model.key)
        self._working.set()

    async def _work(self) -> None:
        while True:
            key = await self.queue.take()
            await self._working.wait()
            wake_after, failed = None, True
            self._busy += 1
            try:
                with metrics.RECONCILE_SECONDS.time():
                    wake_after, failed = await self._reconcile(key)
            except ApiError as error:
                if not error.stale:
                    metrics.RECONCILE_ERRORS.inc()
                logger.log(logging.DEBUG if error.stale else logging.WARNING, "%s", error, extra=_about(key))
            except Exception:
                metrics.RECONCILE_ERRORS.inc()
                logger.exception("Reconciling failed", extra=_about(key))
            finally:
                self._busy -= 1
            self.queue.done(key, wake_after, failed=failed)
            # A reconcile that writes nothing never waits, and thousands in a row would cost the Lease.
            await asyncio.sleep(0)

    async def _reconcile(self, key: Key) -> tuple[float | None, bool]:
        """When to come back, and whether to back off."""
        pages = await self._scraper.pages(key)
        # Until it is decided whether the pods matter, no change of theirs may be missed.
        self.cache.pod_followers.add(key)
        family = Family.of(self.cache, key)
        if family is None or "deletionTimestamp" in family.resource["metadata"]:
            self._note(key, None)
            self._pod_events.forget(key)
            return None, False

        slow = slow_starter(family.slims(JOB), family.slims(POD, part="build"), time.time())
        warnings = await self._pod_events.warnings(key.namespace, slow) if slow else []
        serving_warnings = await self._pod_events.about(family, time.time())
        routes = await LiveRoutes.of(self._client, family)
        if with_slices := key in self._slices.followers:
            await self._slices.refresh()
        nodes = self.cache.nodes()
        observed = family.observed(
            now=time.time(),
            nodes=self._slices.added_to(nodes) if with_slices else nodes,
            slices_unreadable=self._slices.unreadable if with_slices else None,
            metrics=pages,
            warnings=warnings,
            serving_warnings=serving_warnings,
            routes=routes.ours,
            has_slot=self.slots.open_to(key),
        )
        desired = self._decide(key, observed)
        if desired.serving and desired.serving.reads_slices and not with_slices:
            self._slices.followers.add(key)
            return await self._reconcile(key)
        unscraped = not self._scraper.has_order(key)
        self._note(key, desired)
        if unscraped and self._scraper.has_order(key):
            # After a restart too, a rollout is judged with its metrics, never without them.
            return await self._reconcile(key)

        writer = Writer(self._client, self.cache, family, routes)
        await writer.carry_out(desired)
        if writer.obstacle and desired.build and desired.build.create:
            self.slots.release(key)
        await self._report(family, desired, writer)
        return desired.wake_after, writer.obstacle is not None

    def _decide(self, key: Key, observed: Observed) -> Desired:
        try:
            return reconcile(observed, self._settings)
        except Exception as error:
            metrics.RECONCILE_ERRORS.inc()
            logger.exception("Deciding failed", extra=_about(key))
            message = (
                f"the operator failed on this resource ({type(error).__name__}); its log has the details"
            )
            return Desired(
                stalled(Cause.INTERNAL_ERROR.value, message), unplanned_facts(observed), wake_after=60
            )

    def _note(self, key: Key, desired: Desired | None) -> None:
        """Follows the decision with no await in between, so that two keys cannot take one slot."""
        build = desired.build if desired else None
        if build and build.wants_slot:
            self.slots.hold(key) if build.running else self.slots.request(key)
        else:
            self.slots.release(key)
        if not (build and build.follows_pod):
            self.cache.pod_followers.discard(key)
        self._scraper.order(key, desired.serving.scrape if desired and desired.serving else {})
        if not (desired and desired.serving and desired.serving.reads_slices):
            self._slices.followers.discard(key)
        if desired and desired.follows_nodes:
            self._node_followers.add(key)
        else:
            self._node_followers.discard(key)

    async def _report(self, family: Family, desired: Desired, writer: Writer) -> None:
        resource, verdict, facts = family.resource, desired.verdict, desired.facts
        if writer.obstacle:
            verdict = verdict if verdict.holds == "Stalled" else writer.obstacle
            # The plan was not carried out, so what it gave up may still be in use.
            kept = {*facts.get("keptDigests", ()), *resource["status"].get("keptDigests", ())}
            facts = {**facts, "keptDigests": sorted(kept)}
        status = with_verdict(facts, verdict, resource, time.time())
        if status != resource["status"]:
            entry = self.cache.put(MODEL, await self._client.set_status(resource, status), news=False)
            # The answer may be the first to tell of an edit.
            if entry and {**entry.read(), "status": resource["status"]} != resource:
                self.queue.add(family.key)
        elif not writer.decided:
            return
        await announce(
            self._client, resource, notices_for(desired, verdict, resource["status"], family.ledger)
        )


def _about(key: Key) -> dict[str, dict[str, str]]:
    return {"fields": {"namespace": key.namespace, "model": key.label}}
