"""The loop itself, with no API server."""

import asyncio
from types import SimpleNamespace

import pytest

from quantfleet_operator.control.controller import Controller
from quantfleet_operator.control.metrics import REGISTRY
from quantfleet_operator.control.scraper import Scraper
from quantfleet_operator.kube.client import ApiError
from quantfleet_operator.kube.kinds import MODEL, SLICE
from quantfleet_operator.kube.naming import Key
from quantfleet_operator.main import load_settings
from quantfleet_operator.plan.conditions import condition
from tests.operator.serving.parts import CLAIMING
from tests.support.build_world import BuildWorld


def test_a_long_queue_leaves_turns_for_the_lease_and_the_probes():
    async def depths():
        controller = Controller(None, Scraper(None), load_settings(None))
        for number in range(1000):
            controller.queue.add(Key("team", str(number)))
        running, seen = asyncio.create_task(controller.run(lambda: True)), set()
        while len(controller.queue):
            seen.add(len(controller.queue))
            await asyncio.sleep(0)
        running.cancel()
        return seen

    assert len(asyncio.run(depths())) > 50


@pytest.mark.parametrize(
    ("failure", "counted"),
    [(ApiError(503, "etcd is down"), True), (KeyError("a bug"), True), (ApiError(409, "outdated"), False)],
)
def test_a_failed_reconcile_is_tried_again_and_counted_unless_it_lost_a_race(failure, counted):
    attempts = []

    async def create(_kind, obj):
        attempts.append(obj["metadata"]["name"])
        raise failure

    async def fail_twice():
        client = SimpleNamespace(create=create, get=lambda *_: asyncio.sleep(0))
        controller = Controller(client, Scraper(None), load_settings(None))
        resource = BuildWorld().resource
        resource["metadata"]["resourceVersion"] = "1"
        controller.cache.put(MODEL, resource)
        running = asyncio.create_task(controller.run(lambda: True))
        async with asyncio.timeout(30):
            while len(attempts) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        running.cancel()

    def errors():
        return REGISTRY.get_sample_value("quantfleet_operator_reconcile_errors_total")

    earlier = errors()
    asyncio.run(fail_twice())
    assert errors() - earlier == (len(attempts) if counted else 0)


@pytest.mark.parametrize(
    ("devices", "status", "reason"),
    [({}, 404, "Preparing"), (CLAIMING, 404, "ClaimsUnavailable"), (CLAIMING, 503, "Preparing")],
)
def test_slices_are_listed_only_for_a_claim_and_only_a_lasting_refusal_is_reported(devices, status, reason):
    lists, statuses = [], []

    async def select(kind, *_):
        lists.append(kind)
        if len(lists) == 1:
            raise ApiError(status, "no")
        return []

    async def create(_kind, obj):
        given = {"uid": obj["kind"], "resourceVersion": "2", "creationTimestamp": "2027-01-01T00:00:00Z"}
        return {**obj, "metadata": obj["metadata"] | given}

    async def set_status(resource, status):
        statuses.append(condition(status, "Ready"))
        await asyncio.Future()

    async def report():
        client = SimpleNamespace(select=select, create=create, set_status=set_status)
        controller = Controller(client, Scraper(None), load_settings(None))
        resource = BuildWorld(target="Warboy", serving={"devices": devices}).resource | {"status": {}}
        resource["metadata"]["resourceVersion"] = "1"
        controller.cache.put(MODEL, resource)
        running = asyncio.create_task(controller.run(lambda: True))
        async with asyncio.timeout(30):
            while not statuses:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        running.cancel()

    asyncio.run(report())
    assert (statuses[0]["reason"], set(lists)) == (reason, {SLICE} if devices else set())
    assert ("Upgrade Kubernetes to 1.34" in statuses[0]["message"]) == (reason == "ClaimsUnavailable")


def test_nodes_concern_a_resource_only_once_it_has_something_to_serve():
    world = BuildWorld()
    for _ in range(2):
        world.succeed()
        assert not world.desired.follows_nodes
    world.succeed()
    assert world.desired.follows_nodes
