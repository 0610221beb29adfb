"""The peer: a bare `kubernetes.aio` client that sends as many writes of each kind, and decides nothing."""

import asyncio
import json
import time
from collections.abc import Mapping
from pathlib import Path

from kubernetes.aio import client, config

from benchmarks.operator.api import Api, KubeObject
from hack.testbed.instance import Instance
from quantfleet_operator.cluster.kinds import EVENT, WATCHED

_SAMPLE = 400
"""Writes sent of each kind. Their cost is scaled to the operator's count."""
_AT_ONCE = 16


def direct_seconds(instance: Instance, writes: Mapping[str, int]) -> float:
    api, total = Api(instance), 0.0
    for kind in (kind for kind in (*WATCHED, EVENT) if kind.name in writes):
        obj = api.items(kind, "team-0", f"limit=1&labelSelector={kind.selector or ''}")[0]
        path = kind.path("team-0", obj["metadata"]["name"])
        metadata = {
            key: value
            for key, value in obj["metadata"].items()
            if key not in ("managedFields", "resourceVersion")
        }
        body = {key: value for key, value in obj.items() if key != "status"} | {"metadata": metadata}
        with instance.network():
            total += writes[kind.name] * asyncio.run(_seconds_each(instance.kubeconfig, path, body))
    return total


async def _seconds_each(kubeconfig: Path, path: str, body: KubeObject) -> float:
    configuration = client.Configuration()
    await config.load_kube_config(str(kubeconfig), client_configuration=configuration)
    configuration.client_session_kwargs = {"trust_env": False}
    token = (await configuration.auth_settings())["BearerToken"]["value"]
    headers = {"authorization": token, "Content-Type": "application/merge-patch+json"}

    async with client.ApiClient(configuration) as api:

        async def send(count: int) -> None:
            for _ in range(count):
                response = await api.call_api("PATCH", configuration.host + path, headers, body)
                answer = json.loads(await response.read())
                assert response.status == 200, answer

        await asyncio.gather(*(send(1) for _ in range(_AT_ONCE)))
        before = time.thread_time()
        await asyncio.gather(*(send(_SAMPLE // _AT_ONCE) for _ in range(_AT_ONCE)))
        return (time.thread_time() - before) / _SAMPLE
