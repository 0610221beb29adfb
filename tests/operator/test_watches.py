"""The real client and watch, against a server on loopback that answers as it is told to."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest
import uvloop
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio.client import Configuration

from quantfleet_api.failures import Failure
from quantfleet_operator.control.watches import Watch, Watches
from quantfleet_operator.kube.cache import Cache
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.kinds import LEASE, MODEL, SERVICE
from quantfleet_operator.main import _require_access
from quantfleet_operator.naming import Key
from tests.support.tls import server_context


def service(name, version):
    labels = {"quantfleet.dev/model": name}
    metadata = {"namespace": "team", "name": name, "uid": name, "labels": labels}
    return {"metadata": {**metadata, "resourceVersion": str(version)}, "spec": {}}


def page(version, *items, rest=""):
    return json.dumps({"metadata": {"resourceVersion": str(version), "continue": rest}, "items": items})


def changes(*pairs):
    return "".join(json.dumps({"type": change, "object": obj}) + "\n" for change, obj in pairs)


@asynccontextmanager
async def watching(*answers):
    """Each answer is a text or an HTTP status. Enters when the watch has asked for one more."""
    answers, asked, cache, spent = list(answers), [], Cache(lambda _: None), asyncio.Event()

    async def answer(request):
        asked.append(request.query.get("resourceVersion") or f"list{request.query.get('continue', '')}")
        if not answers:
            spent.set()
            await asyncio.Future()
        text = answers.pop(0)
        if isinstance(text, int):
            return web.json_response({"message": "no"}, status=text)
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in (text[:40], text[40:]):
            await response.write(piece.encode())
        return response

    application = web.Application()
    application.router.add_get(SERVICE.path(), answer)
    async with TestServer(application) as server:
        client = Client(Configuration(host=str(server.make_url(""))))
        watch = Watch(client, cache, SERVICE, None)
        running = asyncio.create_task(watch.run())
        await asyncio.wait_for(spent.wait(), 30)
        yield watch, asked, {entry.name: entry.version for entry in cache.all(SERVICE)}
        running.cancel()
        await client.close()


def after(*answers):
    """Whether the watch is trusted, what it asked for, and the versions in the cache."""

    async def run():
        async with watching(*answers) as (watch, asked, cached):
            return watch.current, asked, cached

    return asyncio.run(run())


def test_a_watch_that_ends_in_good_order_goes_on_from_its_bookmark():
    assert after(
        page(10, service("a", 5), rest="+more"),
        page(10, service("b", 6)),
        changes(
            ("MODIFIED", service("a", 11)),
            ("DELETED", service("b", 12)),
            ("MODIFIED", service("a", 13)),
            ("BOOKMARK", {"metadata": {"resourceVersion": "20"}}),
        ),
    ) == (True, ["list", "list+more", "10", "20"], {"a": 13})


@pytest.mark.parametrize(
    "end", [changes(("ERROR", {"metadata": {}, "code": 410})), 503, "<html>\n", "<html>"]
)
def test_after_any_other_end_a_list_finds_what_was_deleted(end):
    first, second = page(10, service("a", 5), service("b", 6)), page(30, service("a", 5))
    assert after(first, end, second) == (False, ["list", "10", "list", "30"], {"a": 5})


def test_an_overloaded_api_server_is_not_asked_for_a_list():
    assert after(page(10), 429) == (False, ["list", "10", "10"], {})


def test_a_list_that_breaks_halfway_deletes_nothing():
    whole, half = page(10, service("a", 5), service("b", 6)), page(30, service("a", 5), rest="+more")
    assert after(whole, 503, half, 410)[2] == {"a": 5, "b": 6}


def test_a_cluster_restored_from_a_backup_is_believed():
    lived = changes(
        ("MODIFIED", service("a", 11)), ("DELETED", service("b", 12)), ("ADDED", service("c", 13))
    )
    backup = page(10, service("a", 5), service("b", 6))
    assert after(backup, lived, 503, backup, changes(("MODIFIED", service("b", 11))))[2] == {"a": 5, "b": 11}


def test_an_object_that_cannot_be_read_costs_only_itself():
    odd = service("odd", 4)
    odd["metadata"]["ownerReferences"] = 1
    assert after(page(10, odd, service("a", 5)))[2] == {"a": 5}


@asynccontextmanager
async def two_namespaces(forbidden):
    """Each has a Service, and answers 403 to the paths that contain a word of `forbidden`."""

    async def answer(request):
        if any(word in request.path for word in forbidden):
            return web.json_response({"message": "forbidden"}, status=403)
        if "watch" in request.query:
            return web.Response()
        if not request.path.endswith("/services"):
            return web.Response(text=page(10))
        namespace = request.path.split("/")[-2]
        obj = service("a", 5)
        obj["metadata"] |= {"namespace": namespace, "uid": namespace}
        return web.Response(text=page(10, obj))

    application = web.Application()
    application.router.add_get("/{path:.*}", answer)
    async with TestServer(application) as server:
        client = Client(Configuration(host=str(server.make_url(""))))
        try:
            yield client
        finally:
            await client.close()


async def until(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("lost", ["/gone/", "/gone/pods"])
def test_a_namespace_that_may_not_be_read_stops_no_other_and_comes_back(lost):
    async def run():
        forbidden, woken, gone = set(), [], Key("gone", "a")
        cache = Cache(woken.append)
        async with two_namespaces(forbidden) as client:
            watches = Watches(client, cache, ["gone", "team"])
            running = asyncio.create_task(watches.run())
            await until(watches.current)
            woken.clear()

            forbidden.add(lost)
            await until(lambda: not cache.family(gone))
            assert watches.current()
            assert watches.in_touch()
            assert cache.family(Key("team", "a"))
            assert set(woken) == {gone}

            forbidden.add("/team/")
            await until(lambda: not watches.current())

            woken.clear()
            forbidden.clear()
            await until(lambda: watches.current() and not cache.closed)
            assert cache.family(gone)
            assert gone in woken
            running.cancel()

    asyncio.run(run())


def test_the_operator_starts_if_it_may_read_one_of_its_namespaces():
    async def start(*forbidden):
        async with two_namespaces([MODEL.path(name) for name in forbidden]) as client:
            await _require_access(client, ["gone", "team"])

    asyncio.run(start("gone"))
    with pytest.raises(Failure, match="cannot list QuantizedModels: forbidden"):
        asyncio.run(start("gone", "team"))


def test_an_object_that_cannot_be_decoded_costs_only_itself():
    listed = page(10, service("odd", 4) | {"spec": "huge"}, service("a", 5)).replace('"huge"', "1e999")
    assert after(listed)[2] == {"a": 5}
    odd = service("odd", 11) | {"spec": "huge"}
    watched = changes(("ADDED", odd), ("ADDED", service("a", 12))).replace('"huge"', "1e999")
    assert after(page(10), watched) == (True, ["list", "10", "12"], {"a": 12})


def test_an_object_made_anew_is_read_though_its_name_is_known():
    anew = service("a", 12)
    anew["metadata"]["uid"] = "another"
    watched = changes(("DELETED", service("a", 11)), ("ADDED", anew))
    assert after(page(10, service("a", 5)), watched)[2] == {"a": 12}


def watched_over_tls(folder, objects, *, closes):
    """All but the first object arrive while the watch waits for its beat."""
    waiting = asyncio.Event()

    def until_next():
        waiting.set()
        return 0.2

    async def answer(request):
        response = web.StreamResponse()
        if closes:
            response.force_close()
        await response.prepare(request)
        for obj in objects:
            await response.write(changes(("ADDED", obj)).encode())
            await waiting.wait()
        await response.write_eof()
        if closes:
            request.transport.abort()
        return response

    async def run():
        application = web.Application()
        application.router.add_get(SERVICE.path(), answer)
        server = TestServer(application)
        await server.start_server(ssl=server_context(folder))
        client = Client(Configuration(host=str(server.make_url("")), ssl_ca_cert=str(folder / "ca.crt")))
        client.beat.until_next = until_next
        try:
            return [change.read() async for batch in client.watch(SERVICE, None, "0") for change in batch]
        finally:
            await client.close()
            await server.close()

    return uvloop.run(run())


def test_a_flood_that_is_larger_than_the_buffers_arrives_whole(tmp_path):
    flood = [service(f"m{n}", n) | {"spec": {"padding": "x" * 5000}} for n in range(1000)]
    assert watched_over_tls(tmp_path, flood, closes=False) == flood


def test_a_proxy_that_hangs_up_after_each_watch_costs_no_change(tmp_path):
    objects = [service("a", 1), service("b", 2)]
    assert watched_over_tls(tmp_path, objects, closes=True) == objects


def test_a_replica_without_the_lease_sends_no_write_but_the_leases_own():
    received = []

    async def answer(request):
        received.append(request.path)
        return web.json_response({})

    async def run():
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", answer)
        async with TestServer(application) as server:
            client, obj = Client(Configuration(host=str(server.make_url("")))), service("a", 1)
            client.may_write = lambda: False
            for write in (
                *(method(SERVICE, obj) for method in (client.create, client.replace, client.apply)),
                client.merge(SERVICE, "team", "a", obj),
                client.delete(SERVICE, "team", "a", "a"),
                client.set_status(obj, {}),
            ):
                with pytest.raises(ApiError, match="does not hold the Lease"):
                    await write
            await client.replace(LEASE, obj)
            await client.close()

    asyncio.run(run())
    assert received == [LEASE.path("team", "a")]


def test_a_proxys_page_in_place_of_an_object_is_an_error_that_the_lease_outlives():
    async def answer(_):
        return web.Response(text="<html>")

    async def run():
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", answer)
        async with TestServer(application) as server:
            client = Client(Configuration(host=str(server.make_url(""))))
            for request in (client.get(LEASE, "team", "a"), client.replace(LEASE, service("a", 1))):
                with pytest.raises(ApiError, match="cannot be read"):
                    await request
            await client.close()

    asyncio.run(run())
