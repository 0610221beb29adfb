import pytest

from quantfleet_operator.cluster.cache import Cache
from quantfleet_operator.cluster.drift import satisfies
from quantfleet_operator.cluster.kinds import NODE, SERVICE


def service(version, port=80, uid="u"):
    metadata = {"namespace": "team", "name": "a", "labels": {"quantfleet.dev/model": "a"}, "uid": uid}
    return {"metadata": {**metadata, "resourceVersion": str(version)}, "spec": {"port": port}}


def port_in(cache):
    entry = cache.find(SERVICE, "team", "a")
    return entry and entry.read()["body"]["spec"]["port"]


def test_a_late_event_does_not_undo_our_own_write():
    cache = Cache(lambda _: None)
    cache.put(SERVICE, service(10, port=81))
    cache.put(SERVICE, service(9))
    assert port_in(cache) == 81


def test_a_late_answer_does_not_revive_a_deleted_object():
    cache = Cache(lambda _: None)
    cache.deleted(SERVICE, service(11))
    cache.put(SERVICE, service(10))
    assert port_in(cache) is None


def test_the_late_deletion_of_a_predecessor_spares_its_replacement():
    cache = Cache(lambda _: None)
    cache.put(SERVICE, service(12, uid="new"))
    cache.deleted(SERVICE, service(11))
    assert port_in(cache) == 80


def test_a_nodes_heartbeat_wakes_nothing_and_a_new_device_does():
    woken = []
    cache = Cache(woken.append)
    for version, devices in ((1, "0"), (2, "0"), (3, "1")):
        status = {
            "allocatable": {"furiosa.ai/warboy": devices},
            "conditions": [{"lastHeartbeatTime": version}],
        }
        cache.put(NODE, {"metadata": {"name": "n", "uid": "n", "resourceVersion": version}, "status": status})
    assert len(woken) == 2


@pytest.mark.parametrize(
    ("live", "wanted", "same"),
    [
        ({"a": 1, "default": 2}, {"a": 1, "empty": [], "off": False}, True),
        ({"limits": {"cpu": "500m"}}, {"limits": {"cpu": "0.5"}}, True),
        ({"limits": {"cpu": "1"}}, {"limits": {"cpu": "0.5"}}, False),
        ({"value": "1000m"}, {"value": "1"}, False),
        ({"replicas": 3}, {"replicas": 0}, False),
        ({"ports": [{"port": 1}]}, {"ports": [{"port": 1}, {"port": 2}]}, False),
        ({"selector": {"a": "1", "b": "2"}}, {"selector": {"a": "1"}}, False),
    ],
)
def test_only_a_real_edit_counts_as_drift(live, wanted, same):
    assert satisfies(live, wanted) is same
