"""What is written, and what status is told, when the API server says no."""

import asyncio
from dataclasses import replace

import pytest

from quantfleet_operator.control.cache import Cache
from quantfleet_operator.control.family import Family
from quantfleet_operator.control.writer import Writer
from quantfleet_operator.kube.client import ApiError
from quantfleet_operator.kube.kinds import JOB, MODEL, SERVICE
from quantfleet_operator.kube.naming import Key
from tests.support.build_world import BuildWorld


def stored(obj):
    return {**obj, "metadata": {"uid": obj["kind"], **obj["metadata"], "resourceVersion": "1"}}


class Server:
    """Stands in for the API server, and refuses what it is told to, by verb and kind."""

    def __init__(self, refusals=None, live=None):
        self.refusals, self.live, self.done = refusals or {}, live or {}, []

    def note(self, verb, kind):
        if error := self.refusals.get((verb, kind.name)):
            raise error
        self.done.append((verb, kind.name))

    async def get(self, kind, *_):
        return self.live.get(kind.name)

    async def apply(self, kind, obj):
        self.note("write", kind)
        return stored(obj)

    create = apply

    async def delete(self, kind, *_):
        self.note("delete", kind)
        return {}


@pytest.fixture
def world():
    world = BuildWorld()
    for _ in range(3):
        world.succeed()
    return world


def carry_out(world, desired, server, *children):
    cache = Cache(lambda _: None)
    for kind, obj in ((MODEL, world.resource), *children):
        cache.put(kind, stored(obj))
    writer = Writer(server, cache, Family.of(cache, Key("team", "model")))
    asyncio.run(writer.carry_out(desired))
    return writer.obstacle


def test_a_job_that_may_not_be_deleted_is_reported_and_does_not_hold_up_serving(world):
    server = Server({("delete", "Job"): ApiError(403, "denied by a policy")})
    desired = replace(world.desired, delete_jobs=[world.job["metadata"]["name"]])
    obstacle = carry_out(world, desired, server, (JOB, world.job))
    assert "refuses to delete Job model-quantize" in obstacle.message
    assert ("write", "Deployment") in server.done


@pytest.mark.parametrize(
    ("message", "holds"),
    [
        ("failed to create typed patch object (team/model): .typo: field not declared in schema", "Stalled"),
        ("failed calling webhook: connection refused", "Reconciling"),
    ],
)
def test_a_mistyped_field_stalls_and_a_webhook_that_is_down_does_not(world, message, holds):
    server = Server({("write", "Deployment"): ApiError(500, message)})
    assert carry_out(world, world.desired, server).holds == holds


def test_the_service_is_kept_when_no_revision_is_remembered(world):
    service, server = world.desired.serving.objects[0], Server()
    world.ledger, world.jobs = None, {}
    assert world.step().reason == "Preparing"
    carry_out(world, world.desired, server, (SERVICE, service))
    assert server.done == [("write", "ConfigMap"), ("write", "Job")]


def test_a_deleted_namesakes_service_that_lingers_is_reported_and_waited_for(world):
    service = stored(world.desired.serving.objects[0])
    (owner,) = service["metadata"]["ownerReferences"]
    service["metadata"]["ownerReferences"] = [{**owner, "uid": "deleted"}]
    server = Server(live={"Service": service})
    obstacle = carry_out(world, world.desired, server)
    assert (obstacle.holds, obstacle.reason) == ("Reconciling", "NameTaken")
    assert ("write", "Service") not in server.done
