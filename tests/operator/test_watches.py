"""The real client and watch, against a server on loopback that answers as it is told to."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio.client import Configuration

from quantfleet_operator.cluster.cache import Cache
from quantfleet_operator.cluster.client import Client
from quantfleet_operator.cluster.kinds import SERVICE
from quantfleet_operator.cluster.watches import Watch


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


@pytest.mark.parametrize("end", [changes(("ERROR", {"metadata": {}, "code": 410})), 503, "<html>\n"])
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
