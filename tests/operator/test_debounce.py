import asyncio
from functools import partial
from types import SimpleNamespace

from quantfleet_operator.control.debounce import Debounce


def test_only_each_objects_last_change_is_taken_and_a_busy_fleet_waits_longer(monkeypatch):
    debounce, timers = Debounce(), []
    loop = SimpleNamespace(call_later=lambda *timer: timers.append(timer))
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)

    def seconds_for(objects):
        taken = []
        for version in range(50):
            for uid in range(objects):
                debounce.add(str(uid), partial(taken.append, version))
        seconds, flush = timers.pop()
        assert (taken, timers) == ([], [])
        flush()
        assert taken == [49] * objects
        return seconds

    assert [seconds_for(objects) for objects in (1, 1, 20, 20, 1, 1)] == [0.25, 0.25, 0.25, 1, 1, 0.25]
