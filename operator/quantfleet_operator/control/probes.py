"""The operator's HTTP endpoints. kopf's own has neither readiness nor metrics."""

from collections.abc import Callable

from aiohttp import web

from quantfleet_operator.control.watches import Watches


def application(watches: Watches, metrics: Callable[[], bytes]) -> web.Application:
    def answer(good: bool, otherwise: str) -> web.Response:
        return web.Response(text="ok\n") if good else web.Response(status=503, text=f"{otherwise}\n")

    async def ready(_: web.Request) -> web.Response:
        return answer(watches.current(), "does not see the cluster")

    async def live(_: web.Request) -> web.Response:
        return answer(not watches.stuck(), "a watch has stopped trying")

    async def page(_: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=metrics(), headers=headers)

    app = web.Application()
    app.add_routes([web.get("/readyz", ready), web.get("/healthz", live), web.get("/metrics", page)])
    return app
