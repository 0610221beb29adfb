"""kopf with the operator's handlers, and the client, on a real API server behind a proxy that can fail."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import pytest
from kubernetes.aio.client import Configuration

from benchmarks.operator.api import Api
from hack.host import ROOT, wait_for
from quantfleet_api.failures import Failure
from quantfleet_operator.control import access, handlers
from quantfleet_operator.control import watches as watches_module
from quantfleet_operator.control.cache import Cache
from quantfleet_operator.control.watches import Watches
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.credentials import load_configuration
from quantfleet_operator.kube.kinds import LEASE, MODEL, SERVICE, WATCHED
from quantfleet_operator.kube.naming import MANAGED_BY, MANAGED_BY_LABEL, MODEL_LABEL, Key
from tests.support.api_proxy import ApiProxy, in_thread

pytestmark = pytest.mark.slow


class Team:
    def __init__(self, control_plane):
        self.kube = control_plane.new_namespace()
        self.api, self.name = Api(self.kube.instance), self.kube.namespace

    def create(self, name, **metadata):
        labels = {MANAGED_BY_LABEL: MANAGED_BY, MODEL_LABEL: name}
        metadata |= {"namespace": self.name, "name": name, "labels": labels}
        return self.api.create(SERVICE, {"metadata": metadata, "spec": {"clusterIP": "None"}})

    def edit(self, name):
        return self.api.patch(SERVICE, self.name, name, {"metadata": {"annotations": {"edited": "yes"}}})

    def delete(self, name):
        self.api.delete(SERVICE, self.name, name)

    def allow(self, account, kinds=WATCHED):
        """Replaces what this namespace lets the service account of that namespace read."""
        rule = {"apiGroups": ["*"], "resources": [k.plural for k in kinds], "verbs": ["list", "watch"]}
        common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "read"}}
        subject = {"kind": "ServiceAccount", "namespace": account.name, "name": "default"}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "read"}
        binding = {"kind": "RoleBinding", "roleRef": role, "subjects": [subject]}
        self.kube.apply({**common, "kind": "Role", "rules": [rule] if kinds else []}, common | binding)

    def token(self):
        """Of its service account, which may read nodes."""
        self.kube.kubectl("create", "clusterrole", self.name, "--verb=list,watch", "--resource=nodes")
        account = f"--serviceaccount={self.name}:default"
        self.kube.kubectl("create", "clusterrolebinding", self.name, f"--clusterrole={self.name}", account)
        return self.kube.kubectl("create", "token", "default").strip()


@pytest.fixture(scope="module")
def cluster(control_plane):
    control_plane.kubectl(
        "apply", "--server-side", "--force-conflicts", "-f", ROOT / "crds/quantizedmodels.yaml"
    )
    control_plane.wait_for_crd()
    return control_plane


@pytest.fixture
def team(cluster):
    return Team(cluster)


def client_of(proxy, token=None):
    return Client(Configuration(host=proxy.url, api_key={"BearerToken": f"Bearer {token or proxy.token}"}))


@contextmanager
def watching(*teams, held_path=None, token=None):
    """Leaving it fails if kopf has ended."""
    proxy, woken, names = ApiProxy(teams[0].kube, held_path), [], [team.name for team in teams]
    cache = Cache(woken.append)

    @asynccontextmanager
    async def kopf_running():
        stop, watches = asyncio.Event(), Watches(cache, names, proxy.url)
        registry = handlers.watching(client_of(proxy, token).api, watches, lambda: asyncio.sleep(0))
        running = asyncio.create_task(handlers.run_kopf(registry, names, stop))
        yield watches
        assert not running.done(), running.exception()
        stop.set()
        await running

    with in_thread(teams[0].kube, proxy.running()), in_thread(teams[0].kube, kopf_running()) as watches:
        yield SimpleNamespace(proxy=proxy, cache=cache, watches=watches, woken=woken)


@pytest.fixture
def seen(team):
    """The Services `a` and `b` have been listed, and the request for their watch waits at the proxy."""
    objects = [team.create("a"), team.create("b")]
    with watching(team, held_path=SERVICE.path(team.name)) as seen:
        seen.a, seen.b = objects
        seen.proxy.pass_list()
        yield seen


def version(obj):
    return int(obj["metadata"]["resourceVersion"])


def holds(seen, *objects):
    wanted = {(obj["metadata"]["uid"], version(obj)) for obj in objects}
    return wait_for(
        "the cache", lambda: {(e.uid, e.version) for e in seen.cache.all(SERVICE)} == wanted, 30, 0.02
    )


def page(version, *items):
    return json.dumps({"metadata": {"resourceVersion": str(version)}, "items": items})


def changes(*pairs):
    return "".join(json.dumps({"type": change, "object": obj}) + "\n" for change, obj in pairs)


def test_a_watch_that_ends_in_good_order_goes_on_from_its_bookmark(team, seen):
    assert holds(seen, seen.a, seen.b)
    assert not seen.watches.current()
    team.delete("b")
    edited = team.edit("a")
    assert seen.proxy.answer() >= version(edited)
    assert holds(seen, edited)
    wait_for("every watch", seen.watches.current, 20, 0.02)
    later = version(edited) + 1000
    assert seen.proxy.answer(changes(("BOOKMARK", {"metadata": {"resourceVersion": str(later)}}))) == later


def test_the_echo_of_a_write_is_not_handed_to_kopf_but_what_follows_it_is(team, seen, monkeypatch):
    assert holds(seen, seen.a, seen.b)
    handed, receive = [], seen.watches.receive
    monkeypatch.setattr(seen.watches, "receive", lambda *event: (handed.append(event[1]), receive(*event)))
    seen.cache.put(SERVICE, team.edit("a"))
    team.delete("a")
    edited = team.edit("b")
    seen.proxy.answer()
    assert holds(seen, edited)
    assert sorted(handed) == ["DELETED", "MODIFIED"]


@pytest.mark.parametrize(
    "end",
    [*(changes(("ERROR", {"code": code})) for code in (410, 500)), 401, 503, "<html>\n", '{"type": "ADD'],
)
def test_after_any_other_end_a_list_finds_what_was_deleted(team, seen, end):
    seen.proxy.answer("")
    wait_for("every watch", seen.watches.current, 20, 0.02)
    team.delete("b")
    assert seen.proxy.answer(end) == "list"
    assert not seen.watches.current()
    seen.proxy.pass_list()
    assert holds(seen, seen.a)


@pytest.mark.parametrize("answer", [429, changes(("ERROR", {"code": 429}))])
def test_an_overloaded_api_server_is_not_asked_for_a_list(seen, answer):
    asked = seen.proxy.waiting()
    assert seen.proxy.answer(answer) == asked
    assert not seen.watches.current()
    assert seen.proxy.answer() >= asked


def test_a_list_that_breaks_halfway_deletes_nothing(seen):
    assert [seen.proxy.answer(answer) for answer in (503, None, 410)] == ["list", "more", "list"]
    assert holds(seen, seen.a, seen.b)


def test_a_cluster_restored_from_a_backup_is_believed(team, seen):
    backup = page(seen.proxy.waiting(), seen.a, seen.b)
    team.delete("b")
    lived = team.edit("a"), team.create("c")
    seen.proxy.answer()
    assert holds(seen, *lived)
    seen.proxy.answer(503)
    restored = seen.proxy.answer(backup)
    seen.b["metadata"]["resourceVersion"] = str(restored + 1)
    seen.proxy.answer(changes(("MODIFIED", seen.b)))
    assert holds(seen, seen.a, seen.b)


def test_an_object_that_cannot_be_read_costs_only_itself(team, seen, caplog):
    odd = team.create("odd")
    odd["metadata"]["ownerReferences"] = 1
    seen.proxy.answer(503)
    seen.proxy.answer(page(version(odd), odd | {"spec": "huge"}, seen.a).replace('"huge"', "1e999"))
    assert holds(seen, seen.a)
    edited = team.edit("a")
    odd["metadata"]["resourceVersion"] = edited["metadata"]["resourceVersion"]
    watched = changes(("MODIFIED", odd | {"spec": "huge"}), ("MODIFIED", edited)).replace('"huge"', "1e999")
    assert seen.proxy.answer(watched) == version(edited)
    assert holds(seen, edited)
    assert caplog.text.count(f"Ignoring Service {team.name}/odd") == 2


def test_an_object_made_anew_is_read_though_its_name_is_known(team, seen):
    team.delete("a")
    anew = team.create("a")
    seen.proxy.answer()
    assert holds(seen, anew, seen.b)


def test_a_flood_that_is_larger_than_the_buffers_arrives_whole_through_a_proxy_that_hangs_up(team, seen):
    seen.proxy.hangs_up = True
    flood = [team.create(f"m{number}", annotations={"padding": "x" * 250_000}) for number in range(20)]
    while seen.proxy.answer() < version(flood[-1]):
        pass
    assert holds(seen, seen.a, seen.b, *flood)


def test_no_outage_counts_as_stuck_but_a_watch_that_stops_asking_does(team, monkeypatch):
    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    monkeypatch.setattr(watches_module, "time", clock)
    with watching(team, held_path=SERVICE.path(team.name)) as seen:
        seen.proxy.waiting()
        clock.ahead = 600
        assert seen.watches.stuck()
        assert seen.proxy.answer(503) == "list"
        wait_for("the other kinds to ask again", lambda: not seen.watches.stuck(), 20)
        assert not seen.watches.current()


def test_an_outage_while_kopf_discovers_the_api_is_waited_out(team):
    with watching(team, held_path="/api") as seen:
        seen.proxy.answer("<html>")
        seen.proxy.answer(404)
        assert (seen.watches.current(), seen.watches.stuck()) == (False, False)
        seen.proxy.release()
        wait_for("every watch", seen.watches.current, 30)


@pytest.mark.parametrize("lost", ["everything", "pods"])
def test_a_namespace_that_may_not_be_read_stops_no_other_and_comes_back(cluster, team, lost):
    gone = Team(cluster)
    for each in (gone, team):
        each.create("a")
        each.allow(team)
    with watching(gone, team, token=team.token()) as seen:
        cache, watches, key = seen.cache, seen.watches, Key(gone.name, "a")
        wait_for("every watch", lambda: watches.current() and not cache.closed, 30)
        seen.woken.clear()

        gone.allow(team, [kind for kind in WATCHED if lost not in ("everything", kind.plural)])
        wait_for("it to be left out", lambda: not cache.family(key), 30)
        assert watches.current()
        assert cache.family(Key(team.name, "a"))
        assert {woken for woken in seen.woken if woken.namespace} == {key}

        team.allow(team, [])
        wait_for("nothing to be left", lambda: not watches.current(), 30)

        seen.woken.clear()
        for each in (gone, team):
            each.allow(team)
        wait_for("both to be back", lambda: watches.current() and not cache.closed, 30)
        assert cache.family(key)
        assert key in seen.woken


def with_client(team, monkeypatch, use, token=None):
    """Without the proxy."""

    async def run():
        configuration = await load_configuration()
        if token:
            configuration.api_key["BearerToken"] = f"Bearer {token}"
        client = Client(configuration)
        async with client.api:
            return await use(client)

    monkeypatch.setenv("KUBECONFIG", str(team.kube.kubeconfig))
    with team.kube.network():
        return asyncio.run(run())


def test_the_operator_starts_if_it_may_read_one_of_its_namespaces(team, monkeypatch):
    def start(*namespaces):
        with_client(team, monkeypatch, lambda client: access.wait_for_access(client, namespaces), token)

    team.allow(team)
    token = team.token()
    start("default", team.name)
    monkeypatch.setattr(access, "_PAUSE_SECONDS", 0)
    with pytest.raises(Failure, match=r"cannot list QuantizedModels: .* is forbidden"):
        start("default", "kube-system")


def test_at_the_start_neither_an_outage_nor_the_refusals_of_a_new_api_server_are_fatal(team, monkeypatch):
    monkeypatch.setattr(access, "_PAUSE_SECONDS", 0)
    proxy = ApiProxy(team.kube, MODEL.path())

    @asynccontextmanager
    async def starting():
        client = client_of(proxy)
        async with client.api:
            waiting = asyncio.create_task(access.wait_for_access(client, []))
            yield
            await waiting

    with in_thread(team.kube, proxy.running()), in_thread(team.kube, starting()):
        asked = {proxy.answer(answer) for answer in (*[503] * 10, "<html>", 429, 403, 403)}
        proxy.release()
    assert asked == {"list"}


def test_a_replica_without_the_lease_sends_no_write_but_the_leases_own(team, monkeypatch):
    obj, lease = team.create("a"), {"metadata": {"namespace": team.name, "name": "a"}}

    async def write(client):
        client.may_write = lambda: False
        for request in (
            *(method(SERVICE, obj) for method in (client.create, client.replace, client.apply)),
            client.merge(SERVICE, team.name, "a", {"metadata": {"labels": None}}),
            client.delete(SERVICE, team.name, "a", obj["metadata"]["uid"]),
            client.set_status(obj, {}),
        ):
            with pytest.raises(ApiError, match="does not hold the Lease"):
                await request
        return await client.create(LEASE, lease)

    assert with_client(team, monkeypatch, write) == team.api.get(LEASE, team.name, "a")
    assert team.api.get(SERVICE, team.name, "a") == obj


def test_a_proxys_page_in_place_of_an_object_is_an_error_that_the_lease_outlives(team):
    proxy, lease = ApiProxy(team.kube, LEASE.path(team.name, "a")), {"namespace": team.name, "name": "a"}

    async def ask():
        client = client_of(proxy)
        async with client.api:
            for request in (client.get(LEASE, **lease), client.replace(LEASE, {"metadata": lease})):
                answering = asyncio.create_task(asyncio.to_thread(proxy.release, "<html>"))
                with pytest.raises(ApiError, match="cannot be read"):
                    await request
                await answering

    with in_thread(team.kube, proxy.running()), team.kube.network():
        asyncio.run(ask())
