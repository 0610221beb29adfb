import asyncio

from quantfleet_runtime.serving.delivery import Delivery


def test_an_answer_is_held_only_behind_a_long_queue_and_leaves_even_if_no_other_follows():
    async def scenario():
        delivery = Delivery()
        idle, busy = asyncio.Future(), asyncio.Future()
        delivery.send([(idle, "first")], run_seconds=0.01, runs_waiting=2)
        await asyncio.sleep(0)
        assert idle.result() == "first"
        delivery.send([(busy, "second")], run_seconds=0.01, runs_waiting=100)
        await asyncio.sleep(0)
        assert not busy.done()
        assert await asyncio.wait_for(busy, 30) == "second"

    asyncio.run(scenario())
