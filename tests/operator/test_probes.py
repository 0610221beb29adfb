import asyncio
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer

from quantfleet_operator.control import probes


@pytest.mark.parametrize(
    ("sees", "stuck", "expected"),
    [(True, False, [200, 200]), (False, False, [503, 200]), (False, True, [503, 503])],
)
def test_a_blind_operator_is_unready_and_restarted_only_if_it_has_stopped_trying(sees, stuck, expected):
    async def statuses():
        watches = SimpleNamespace(current=lambda: sees, stuck=lambda: stuck)
        async with TestClient(TestServer(probes.application(watches, bytes))) as client:
            return [(await client.get(path)).status for path in ("/readyz", "/healthz")]

    assert asyncio.run(statuses()) == expected
