"""One peer: a bare `kubernetes.aio` client that sends as many writes of each kind, and decides nothing.

It watches nothing and reads nothing first, and sends in one burst over open connections, which is the
cheapest way to send.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import uvloop
from kubernetes.aio import client, config

from benchmarks.operator.api import Api, KubeObject
from hack.testbed.instance import Instance
from quantfleet_operator.kube.kinds import EVENT, WATCHED, Kind

_SAMPLE = 160
"""Writes sent of each kind. Their cost is scaled to the operator's count."""
_AT_ONCE = 16


def direct_seconds(instance: Instance, namespace: str, writes: Mapping[str, int]) -> float:
    """The peer's CPU time."""
    api, direct = Api(instance), 0.0
    for kind in (kind for kind in (*WATCHED, EVENT) if kind.name in writes):
        obj = api.items(kind, namespace, f"limit=1&labelSelector={kind.selector or ''}")[0]
        metadata = {
            key: value
            for key, value in obj["metadata"].items()
            if key not in ("managedFields", "resourceVersion")
        }
        body = {key: value for key, value in obj.items() if key != "status"} | {"metadata": metadata}
        with instance.network():
            direct += writes[kind.name] * uvloop.run(_directly(instance.kubeconfig, kind, body))
    return direct


async def _directly(kubeconfig: Path, kind: Kind, body: KubeObject) -> float:
    configuration = client.Configuration()
    await config.load_kube_config(str(kubeconfig), client_configuration=configuration)
    configuration.client_session_kwargs = {"trust_env": False}
    token = (await configuration.auth_settings())["BearerToken"]["value"]
    headers = {"authorization": token, "Content-Type": "application/merge-patch+json"}
    url = configuration.host + kind.path(body["metadata"]["namespace"], body["metadata"]["name"])

    async with client.ApiClient(configuration) as api:

        async def send() -> None:
            response = await api.call_api("PATCH", url, headers, body)
            answer = json.loads(await response.read())
            assert response.status == 200, answer

        return await _seconds_each(send)


async def _seconds_each(send: Callable[[], Awaitable[object]]) -> float:
    async def repeat(count: int) -> None:
        for _ in range(count):
            await send()

    await asyncio.gather(*(repeat(1) for _ in range(_AT_ONCE)))
    before = time.thread_time()
    await asyncio.gather(*(repeat(_SAMPLE // _AT_ONCE) for _ in range(_AT_ONCE)))
    return (time.thread_time() - before) / _SAMPLE
