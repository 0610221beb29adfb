"""Whose gRPC message is read next, when memory has room for two at once."""

import asyncio

from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.grpc_intake import Intake
from quantfleet_runtime.serving.grpc_senders import Expected, Senders

GIB = 1 << 30
SMALL, LARGE = b"small", bytes(3 << 20)


class Call:
    """Its message arrives when the test says so."""

    def __init__(self, intake, peer, turns):
        self._peer, self._turns = peer, turns
        self._message = asyncio.get_running_loop().create_future()
        self._reading = asyncio.create_task(intake.read(self))

    def peer(self):
        return f"ipv4:{self._peer}"

    async def read(self):
        self._turns.append(self._peer)
        return await self._message

    async def send(self, message):
        self._message.set_result(message)
        await self._reading
        await asyncio.sleep(0)


def test_senders_of_small_messages_have_a_turn_of_their_own_and_those_of_large_ones_go_last():
    async def scenario():
        turns = []
        intake = Intake(Budget(3600, resident=lambda: 0), 6 * GIB, GIB)
        await Call(intake, "shop:1", turns).send(SMALL)
        await Call(intake, "flood:1", turns).send(LARGE)
        turns.clear()
        peers = ["flood:2", "flood:3", "flood:1", "flood:4", "newcomer:1", "shop:2"]
        calls = {peer: Call(intake, peer, turns) for peer in peers}
        await asyncio.sleep(0)
        assert turns == ["flood:2", "flood:3", "shop:2"]
        for peer in ("shop:2", "flood:3", "newcomer:1", "flood:4", "flood:2", "flood:1"):
            await calls[peer].send(SMALL)
        assert turns[3:] == ["newcomer:1", "flood:4", "flood:1"]

    asyncio.run(scenario())


def test_calls_that_came_before_their_host_was_known_go_behind_a_newcomer():
    async def scenario():
        turns = []
        intake = Intake(Budget(3600, resident=lambda: 0), 6 * GIB, GIB)
        calls = [
            Call(intake, peer, turns) for peer in ("flood:1", "other:1", "other:2", "flood:2", "newcomer:1")
        ]
        await asyncio.sleep(0)
        await calls[0].send(LARGE)
        intake._tick()
        await calls[2].send(SMALL)
        assert turns == ["flood:1", "other:1", "other:2", "newcomer:1"]

    asyncio.run(scenario())


def test_a_large_message_is_forgotten_in_time_and_so_is_the_oldest_of_many_senders():
    senders = Senders()
    senders.record("ipv4:shop:1", 0, large=True)
    senders.record("ipv4:shop:1", 1, large=False)
    assert [senders.expect("ipv4:shop:1", now) for now in (2, 60)] == [Expected.LARGE, Expected.SMALL]
    for port in range(5000):
        senders.record(f"ipv4:other:{port}", 60, large=False)
    assert senders.expect("ipv4:shop:1", 60) is Expected.UNKNOWN
