"""The loop itself, with resources that need no write."""

import asyncio
from types import SimpleNamespace

from quantfleet_operator.beat import Beat
from quantfleet_operator.controller import Controller
from quantfleet_operator.main import load_settings
from quantfleet_operator.naming import Key
from quantfleet_operator.scraper import Scraper
from tests.support.build_world import BuildWorld


def test_a_long_queue_leaves_turns_for_the_lease_and_the_probes():
    async def depths():
        controller = Controller(SimpleNamespace(beat=Beat()), Scraper(None), load_settings(None))
        for number in range(1000):
            controller.queue.add(Key("team", str(number)))
        running, seen = asyncio.create_task(controller.run(lambda: True)), set()
        while len(controller.queue):
            seen.add(len(controller.queue))
            await asyncio.sleep(0)
        running.cancel()
        return seen

    assert len(asyncio.run(depths())) > 50


def test_nodes_concern_a_resource_only_once_it_has_something_to_serve():
    world = BuildWorld()
    for _ in range(2):
        world.succeed()
        assert not world.desired.follows_nodes
    world.succeed()
    assert world.desired.follows_nodes
