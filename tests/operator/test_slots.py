from quantfleet_operator.kube.naming import Key
from quantfleet_operator.plan.builds.slots import Slots


def test_a_namespace_that_floods_the_queue_takes_turns_with_the_others():
    granted = []
    slots = Slots(1, granted.append)
    for key in [Key("big", str(n)) for n in range(4)] + [Key("a", "0"), Key("a", "1"), Key("b", "0")]:
        slots.request(key)
    slots.release(Key("big", "0"))
    while slots.queued:
        slots.release(granted[-1])
    assert [key.namespace + key.label for key in granted] == ["big1", "a0", "b0", "big2", "a1", "big3"]


def test_the_namespace_with_the_fewest_builds_goes_first():
    granted = []
    slots = Slots(2, granted.append)
    for key in (Key("big", "0"), Key("big", "1"), Key("big", "2"), Key("small", "0")):
        slots.request(key)
    slots.release(Key("big", "0"))
    assert granted == [Key("small", "0")]


def test_jobs_that_already_run_count_even_beyond_the_limit():
    granted = []
    slots = Slots(1, granted.append)
    slots.hold(Key("a", "0"))
    slots.hold(Key("a", "1"))
    slots.request(Key("b", "0"))
    slots.request(Key("b", "deleted"))
    slots.release(Key("b", "deleted"))
    slots.release(Key("a", "0"))
    assert granted == []
    slots.release(Key("a", "1"))
    assert (granted, slots.queued) == ([Key("b", "0")], 0)
