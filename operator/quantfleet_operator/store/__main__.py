"""Runs the registry, its proxy and its clean-up, and exits when the registry does."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from kubernetes.aio import client, config
from kubernetes.utils.quantity import parse_quantity

from quantfleet_api import GROUP, PLURAL, VERSION
from quantfleet_api.jobs import STORE_READ_AUDIENCE, STORE_WRITE_AUDIENCE
from quantfleet_operator.store.callers import Callers
from quantfleet_operator.store.cleanup import Cleanup
from quantfleet_operator.store.disk import RegistryDisk
from quantfleet_operator.store.proxy import Proxy
from quantfleet_operator.store.pushes import Pushes
from quantfleet_operator.store.quota import Quota

log = logging.getLogger("quantfleet_operator.store")

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_AUDIENCES = [STORE_READ_AUDIENCE, STORE_WRITE_AUDIENCE]


class _Cluster:
    def __init__(self, api: Any) -> None:
        self._tokens = client.AuthenticationV1Api(api)
        self._objects = client.CustomObjectsApi(api)

    async def review(self, token: str) -> tuple[str, list[str]] | None:
        body = client.V1TokenReview(spec=client.V1TokenReviewSpec(token=token, audiences=_AUDIENCES))
        status = (await _answer(self._tokens.create_token_review(body))).status
        if not status.authenticated:
            return None
        return status.user.username, [name for name in status.audiences or () if name in _AUDIENCES]

    async def list_models(self, namespace: str) -> list[dict[str, Any]]:
        found = await _answer(self._objects.list_namespaced_custom_object(GROUP, VERSION, namespace, PLURAL))
        return list(found["items"])


async def _answer(call: Awaitable[Any]) -> Any:
    try:
        return await asyncio.wait_for(call, 20)
    except client.ApiException as error:
        raise ConnectionError(f"the API server answered {error.status} {error.reason}") from None
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise ConnectionError(f"the API server did not answer: {type(error).__name__}") from None


async def _clean_forever(cleanup: Cleanup, interval: float) -> None:
    while True:
        await asyncio.sleep(interval)
        try:
            await cleanup.run()
        except Exception:
            log.exception("Clean-up failed")


async def _serve(args: Namespace, scratch: Path) -> int:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config()
    else:
        await config.load_kube_config()
    disk = RegistryDisk(args.data, scratch / "registry.json", args.registry_port)
    pushes = Pushes(min(30, args.cleanup_interval))
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=300)
    upstream = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=timeout, auto_decompress=False, read_bufsize=1 << 18
    )
    async with client.ApiClient() as api, upstream:
        cluster = _Cluster(api)
        callers, quota = Callers(cluster.review), Quota(disk, args.quota)
        proxy = web.AppRunner(Proxy(disk, callers, pushes, quota, upstream).application(), access_log=None)
        await proxy.setup()
        await web.TCPSite(proxy, args.host or None, args.port).start()
        registry = await disk.start()
        cleanup = Cleanup(disk, pushes, upstream, cluster.list_models, args.retention)
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        work = (stop.wait(), registry.wait(), _clean_forever(cleanup, args.cleanup_interval))
        await asyncio.wait([asyncio.create_task(job) for job in work], return_when=asyncio.FIRST_COMPLETED)
        await proxy.cleanup()
        with suppress(ProcessLookupError):
            registry.terminate()
        await registry.wait()
        return 0 if stop.is_set() else 1


def _seconds(text: str) -> int:
    if not text[:-1].isdigit() or text[-1] not in _UNITS:
        raise ArgumentTypeError(f"{text} is not a duration such as 30m, 12h or 7d")
    return int(text[:-1]) * _UNITS[text[-1]]


def _bytes(text: str) -> int | None:
    try:
        return int(parse_quantity(text)) if text else None
    except ValueError:
        raise ArgumentTypeError(f"{text} is not a size such as 500Mi or 20Gi") from None


def main() -> int:
    parser = ArgumentParser(description="QuantFleet's bundled store")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--host", default="127.0.0.1", help="empty for every address")
    parser.add_argument("--port", type=int, default=5000)
    parser.add_argument("--registry-port", type=int, default=5001, help="on loopback")
    parser.add_argument("--retention", type=_seconds, required=True)
    parser.add_argument("--cleanup-interval", type=_seconds, required=True)
    parser.add_argument("--quota", type=_bytes, help="for each namespace; none when empty")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        return asyncio.run(_serve(parser.parse_args(), Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
