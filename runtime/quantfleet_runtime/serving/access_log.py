"""A line for each request, which names its caller. It wraps the handlers, so when off it costs nothing.

No line repeats anything that a caller wrote: even a path or a query may hold a token or an input.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

from quantfleet_api.server import PUBLIC_PATHS
from quantfleet_runtime.serving.asgi import Receive, Send
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.connection import Application
from quantfleet_runtime.serving.errors import Status

_log = logging.getLogger("quantfleet_runtime.serving.access")


def log_request(
    caller: str | None, peer: str | None, method: str, route: str | None, status: int | str, began: float
) -> None:
    milliseconds = round((time.monotonic() - began) * 1000, 2)
    fields = {
        "caller": caller,
        "peer": peer,
        "method": method,
        "route": route,
        "status": status,
        "milliseconds": milliseconds,
    }
    shown = (caller or "-", peer or "-", method, route or "-", status, milliseconds)
    _log.info("%s %s %s %s %s %s ms", *shown, extra={"fields": fields})


def with_access_log(
    application: Application, token: BearerToken | None, route_of: Callable[[str], str | None]
) -> Application:
    async def logged(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope["path"] in PUBLIC_PATHS:
            return await application(scope, receive, send)
        began, status = time.monotonic(), Status.FAILED.http
        caller = token.caller(dict(scope["headers"]).get(b"authorization", b"")) if token else None

        async def noting_status(message: dict[str, Any]) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await application(scope, receive, noting_status)
        finally:
            peer = scope["client"][0].removeprefix("::ffff:") if scope["client"] else None
            log_request(caller, peer, scope["method"], route_of(scope["path"]), status, began)

    return logged
