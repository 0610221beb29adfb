import pytest

from quantfleet_operator.control.cache import Cache
from quantfleet_operator.kube.drift import satisfies
from quantfleet_operator.kube.kinds import NODE, POD, SERVICE
from quantfleet_operator.kube.naming import STAGE_LABEL, Key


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


def test_a_list_spares_what_we_wrote_while_it_was_read():
    cache = Cache(lambda _: None)
    began = cache.tick()
    cache.put(SERVICE, service(12, port=81))
    assert cache.sweep(SERVICE, None, set(), 10, began) == []
    cache.put(SERVICE, service(9), began)
    assert port_in(cache) == 81


def test_a_late_answer_does_not_revive_what_a_newer_list_lacked():
    cache = Cache(lambda _: None)
    cache.sweep(SERVICE, "team", set(), 11, cache.tick())
    cache.put(SERVICE, service(10))
    assert port_in(cache) is None


def test_a_list_of_one_namespace_leaves_the_others_alone():
    cache = Cache(lambda _: None)
    cache.put(SERVICE, service(9))
    cache.sweep(SERVICE, "other", set(), 11, cache.tick())
    cache.put(SERVICE, service(10, port=81))
    assert port_in(cache) == 81


@pytest.mark.parametrize(
    ("state", "followed", "wakes"),
    [
        ({"waiting": {"reason": "ContainerCreating"}}, False, False),
        ({"running": {}}, False, False),
        ({"running": {}}, True, True),
        ({"waiting": {"reason": "ErrImagePull"}}, False, True),
    ],
)
def test_a_jobs_pod_wakes_its_build_when_in_trouble_or_awaited(state, followed, wakes):
    woken, pod = [], service(1)
    pod["metadata"]["labels"][STAGE_LABEL] = "prepare"
    pod |= {
        "spec": {"containers": []},
        "status": {"containerStatuses": [{"name": "prepare", "state": state}]},
    }
    cache = Cache(woken.append)
    if followed:
        cache.pod_followers.add(Key("team", "a"))
    cache.put(POD, pod)
    assert bool(woken) is wakes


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
