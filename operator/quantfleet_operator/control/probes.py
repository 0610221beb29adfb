"""The operator's HTTP endpoints."""

import time
from collections.abc import Callable

from aiohttp import web

_BLIND_SECONDS = 120
"""Watches mend themselves, so a restart is the last resort."""


def application(
    sees_cluster: Callable[[], bool], in_touch: Callable[[], bool], metrics: Callable[[], bytes]
) -> web.Application:
    blind_since: float | None = None

    def answer(good: bool) -> web.Response:
        return (
            web.Response(text="ok\n") if good else web.Response(status=503, text="does not see the cluster\n")
        )

    async def ready(_: web.Request) -> web.Response:
        return answer(sees_cluster())

    async def live(_: web.Request) -> web.Response:
        nonlocal blind_since
        blind_since = None if in_touch() else blind_since or time.monotonic()
        return answer(blind_since is None or time.monotonic() - blind_since < _BLIND_SECONDS)

    async def page(_: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=metrics(), headers=headers)

    app = web.Application()
    app.add_routes([web.get("/readyz", ready), web.get("/healthz", live), web.get("/metrics", page)])
    return app
