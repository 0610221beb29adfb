"""One request's way to the engine and back. Bodies are passed on as bytes, never parsed."""

from collections.abc import Callable
from typing import Any

from quantfleet_runtime.llm_serving.engine import HOST_HEADER, Engine, Header
from quantfleet_runtime.llm_serving.errors import error_event, openai_reply
from quantfleet_runtime.serving.asgi import Send, send_reply
from quantfleet_runtime.serving.errors import RequestError, Status

_PER_CONNECTION = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_TO_ENGINE = _PER_CONNECTION | {b"authorization", b"content-length", b"expect", b"host"}
_NOT_TO_CALLER = _PER_CONNECTION | {b"date", b"server"}

# No generated text can look like these: inside JSON, its quotes and line breaks are escaped.
_FAILED_EVENT = b'\ndata: {"error"'
_LAST_EVENT = b"\ndata: [DONE]"
_ENGINE_FAULT = b'"message":"internal server error"'
"""furiosa-llm sends this with the status 400."""


class Relay:
    def __init__(
        self, engine: Engine, scope: dict[str, Any], send: Send, own_headers: Callable[[], list[Header]]
    ) -> None:
        self.answered = False
        """Whether the caller has all that it waits for. Some leave at a stream's last event."""
        self.failure: Status | None = None
        """How the engine's own answer counts, unless as a success."""
        self._engine, self._scope, self._send, self._own_headers = engine, scope, send, own_headers
        self._started = self._ended = self._streaming = False
        self._tail = b"\n"

    async def run(self, body: bytes) -> None:
        scope = self._scope
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        headers = [header for header in scope["headers"] if header[0] not in _NOT_TO_ENGINE]
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        try:
            async with self._engine.request(method, target.decode(), headers, body) as answer:
                await self._start(answer.status, [(k.lower(), v) for k, v in answer.raw_headers])
                while not self._ended:
                    # All that has arrived, so a caller that falls behind catches up in fewer writes.
                    chunk = await answer.content.readany()
                    self._inspect(chunk)
                    await self._write(chunk, last=answer.content.at_eof())
                self.answered = True
        except OSError:
            raise RequestError(Status.UNAVAILABLE, "this replica's engine has stopped; retry") from None

    async def refuse(self, error: RequestError) -> None:
        """As far as what has been sent allows. Half a body ends with its connection."""
        if not self._started:
            await send_reply(self._send, openai_reply(error), self._own_headers())
        elif self._streaming and not self._ended:
            await self._write(b"\n\n" + error_event(error), last=True)

    async def _start(self, status: int, headers: list[Header]) -> None:
        if status >= 400:
            self.failure = (
                Status.FAILED if status >= 500 else Status.OVERLOADED if status == 429 else Status.INVALID
            )
        self._streaming = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
        # A path that ends in a slash is redirected, to the engine's own idea of its address.
        kept = [
            (name, value.removeprefix(b"http://" + HOST_HEADER) if name == b"location" else value)
            for name, value in headers
            if name not in _NOT_TO_CALLER
        ]
        self._started = True
        await self._send(
            {"type": "http.response.start", "status": status, "headers": kept + self._own_headers()}
        )

    async def _write(self, chunk: bytes, *, last: bool) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not last})
        self._ended = last

    def _inspect(self, chunk: bytes) -> None:
        if not (self._streaming or self.failure):
            return
        seen = self._tail + chunk
        self._tail = seen[-len(_ENGINE_FAULT) :]
        if (_FAILED_EVENT if self._streaming else _ENGINE_FAULT) in seen:
            self.failure = Status.FAILED
        self.answered = self.answered or _LAST_EVENT in seen
