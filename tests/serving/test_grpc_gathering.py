"""Which gRPC calls wait for each other. The limits in time are set out of reach, or to nothing."""

import asyncio

import pytest

from quantfleet_runtime.serving import grpc_gathering
from quantfleet_runtime.serving.grpc_gathering import Gathering


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(grpc_gathering, "_BUSY_SECONDS", 3600)
    monkeypatch.setattr(grpc_gathering, "_GAP_SECONDS", 3600)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def begin(gathering, count):
    """The messages of calls that have begun, and the calls, which end when they stop waiting."""

    async def call(message):
        await gathering.arrive(message)
        await gathering.wait()

    messages = [asyncio.get_running_loop().create_future() for _ in range(count)]
    calls = [asyncio.create_task(call(message)) for message in messages]
    await settle()
    return messages, calls


def test_calls_go_on_in_eights_but_for_the_first_after_a_pause_and_the_last():
    async def scenario():
        messages, calls = await begin(Gathering(), 12)
        handled = []
        for message in messages:
            message.set_result(b"")
            await settle()
            handled.append(sum(call.done() for call in calls))
        return handled

    assert asyncio.run(scenario()) == [1, 1, 1, 1, 1, 1, 1, 1, 9, 9, 9, 12]


def test_a_stalled_sender_is_waited_for_only_once(monkeypatch):
    async def scenario():
        gathering = Gathering()
        monkeypatch.setattr(grpc_gathering, "_GAP_SECONDS", 0)
        (_, *messages), (stalled, *calls) = await begin(gathering, 3)
        for message, call in zip(messages, calls, strict=True):
            message.set_result(b"")
            await asyncio.wait_for(call, 60)
        monkeypatch.setattr(grpc_gathering, "_GAP_SECONDS", 3600)
        [message], [call] = await begin(gathering, 1)
        message.set_result(b"")
        await settle()
        assert (call.done(), stalled.done()) == (True, False)

    asyncio.run(scenario())
