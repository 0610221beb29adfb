import asyncio

from aiohttp.test_utils import TestClient, TestServer

from quantfleet_operator.control import probes


def test_a_blind_operator_is_unready_at_once_and_restarted_only_if_it_stays_so(monkeypatch):
    class World:
        now, sees = 1.0, True

        def monotonic(self):
            return self.now

    world = World()
    monkeypatch.setattr(probes, "time", world)

    async def statuses(*moments):
        application, seen = probes.application(lambda: world.sees, lambda: world.sees, bytes), []
        async with TestClient(TestServer(application)) as client:
            for now, sees in moments:
                world.now, world.sees = now, sees
                seen.append([(await client.get(path)).status for path in ("/readyz", "/healthz")])
        return seen

    moments = (1, True), (10, False), (100, False), (140, False), (150, True), (160, False)
    assert asyncio.run(statuses(*moments)) == [
        [200, 200],
        [503, 200],
        [503, 200],
        [503, 503],
        [200, 200],
        [503, 200],
    ]
