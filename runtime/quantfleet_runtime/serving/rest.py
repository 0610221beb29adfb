"""The routes of the REST API."""

import re
from typing import Any

from quantfleet_api.server import HTTPS_PORT, LIVE_PATH, METRICS_PATH, PUBLIC_PATHS, READY_PATH
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving import codec, plain, search
from quantfleet_runtime.serving.admission import Ticket, overloaded
from quantfleet_runtime.serving.asgi import (
    PIECE_BYTES,
    Headers,
    Receive,
    Reply,
    Send,
    error_reply,
    json_reply,
    read_body,
    send_in_pieces,
    send_reply,
)
from quantfleet_runtime.serving.budget import Holding
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.json_limits import check_json
from quantfleet_runtime.serving.openapi import describe_api, render_page
from quantfleet_runtime.serving.rest_messages import (
    InferenceRequest,
    parse_request,
    read_inputs,
    read_wanted,
    wants_only_binary,
    write_response,
)
from quantfleet_runtime.serving.service import LOOP_BYTES, Service

_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?/?")
_FIXED_PATHS = ("/predict", "/v2", "/v2/", "/openapi.json", "/", "/docs")
_STARTS_AS_JSON = re.compile(rb'\s*\{\s*["}]')
_JSON_LENGTH = b"inference-header-content-length"
_LOOP_VALUES = 4096
"""Writing more numbers than this as JSON goes to a thread."""


class RestApi:
    """An ASGI application."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._revision = (b"quantfleet-revision", service.revision.encode())
        paths = ("/predict", f"/v2/models/{service.name}/infer")
        self._inference_lines = tuple(f"POST {path} HTTP/1.1\r\n".encode() for path in paths)
        full = error_reply(overloaded())
        lines = b"".join(b"%s: %s\r\n" % header for header in full.head(self._revision))
        self._refusal = b"HTTP/1.1 429 Too Many Requests\r\n%s\r\n%s" % (lines, full.body)

    def refusal(self, request: bytes) -> bytes | None:
        """The whole answer to a POST that the queue has no room for, which is counted here."""
        service = self._service
        if service.admission.has_room() or service.draining or not request.startswith(self._inference_lines):
            return None
        service.metrics.requests["rejected"].inc()
        return self._refusal

    def route_of(self, path: str) -> str | None:
        """The path as a log may show it: with none of the caller's own words."""
        route = _MODEL_ROUTE.fullmatch(path)
        if route and route[1] == self._service.name:
            return f"/v2/models/{route[1]}{route[3] or ''}"
        return path if path in _FIXED_PATHS or path in search.ROUTES else None

    async def only_over_tls(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        """The application, for a server whose plain port is for probes and metrics alone."""
        if scope["scheme"] == "https" or scope["path"] in PUBLIC_PATHS:
            await self(scope, receive, send)
        else:
            message = f"this port has only health and metrics; use HTTPS, on port {HTTPS_PORT}"
            await send_reply(send, json_reply({"error": message}, 403))

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        route = _MODEL_ROUTE.fullmatch(path)
        name, version, action = route.groups() if route else (self._service.name, None, None)
        searching = search.ROUTES.get(path)
        try:
            if action == "/infer" or path == "/predict":
                _require_method(method, "POST")
                reply = await self._infer(name, version, headers, receive, scope["query_string"])
            elif searching:
                _require_method(method, "POST")
                reply = await self._search(searching, headers, receive)
            else:
                if method == "POST" and path.startswith("/v1/"):
                    # A language model's callers, after a change of target. The canary must see them.
                    self._service.metrics.requests["invalid"].inc()
                reply = await self._probe(path) or self._describe(path, route, headers)
                _require_method(method, "GET", "HEAD")
        except RequestError as error:
            error.forget_frames()
            reply = searching.refuse(error) if searching else error_reply(error)
        service, connection = self._service, scope["state"]["connection"]
        sent = reply.head(self._revision)
        if service.draining:
            await service.admission.answering.wait()
        if service.draining or (scope["scheme"] == "https" and not connection.may_stay_open(len(reply.body))):
            sent.append((b"connection", b"close"))  # A stopping server's callers then go to another pod.
        await send({"type": "http.response.start", "status": reply.status, "headers": sent})
        if len(reply.body) > PIECE_BYTES:
            await send_in_pieces(send, reply.body, Holding(service.budget), connection.hang_up)
        else:
            await send({"type": "http.response.body", "body": reply.body})

    async def _probe(self, path: str) -> Reply | None:
        service = self._service
        if path == LIVE_PATH:
            return _verdict("live", service.live())
        if path == READY_PATH:
            return _verdict("ready", service.ready())
        if path == METRICS_PATH:
            text = await service.group.render(service.metrics)
            return Reply(text, content_type=b"text/plain; version=0.0.4; charset=utf-8")
        return None

    def _describe(self, path: str, route: re.Match[str] | None, headers: Headers) -> Reply:
        service = self._service
        service.authenticate(headers.get(b"authorization", b""))
        if route:
            service.require_model(route[1], route[2])
            if route[3]:
                return _verdict("ready", service.ready(), name=service.name)
            return json_reply(service.model_metadata())
        if path in ("/v2", "/v2/"):
            return json_reply(service.server_metadata())
        if path == "/openapi.json":
            return json_reply(describe_api(service))
        if path in ("/", "/docs"):
            return Reply(
                render_page(describe_api(service)).encode(), content_type=b"text/html; charset=utf-8"
            )
        raise RequestError(Status.NOT_FOUND, f"there is no route {path}; /docs lists them")

    async def _body(self, ticket: Ticket, headers: Headers, receive: Receive) -> bytes:
        service = self._service
        service.require_working_engine()
        body = await read_body(receive, headers, ticket, service.max_bytes)
        if encoding := headers.get(b"content-encoding"):
            return await service.decompress(body, encoding.lower(), ticket)
        return body

    async def _search(self, route: search.Route, headers: Headers, receive: Receive) -> Reply:
        service = self._service
        with Ticket(service.admission) as ticket:
            service.authenticate(headers.get(b"authorization", b""))
            route.require_task(service.task)
            return await route.answer(service, await self._body(ticket, headers, receive), ticket.memory)

    async def _infer(
        self, name: str, version: str | None, headers: Headers, receive: Receive, query: bytes
    ) -> Reply:
        service = self._service
        with Ticket(service.admission) as ticket:
            service.authenticate(headers.get(b"authorization", b""))
            service.require_model(name, version)
            body = await self._body(ticket, headers, receive)

            length, memory = _json_length(body, headers), ticket.memory
            if length > LOOP_BYTES:
                needs = codec.parsing_bytes(length, service.max_bytes) + len(body) - length
                request, inputs = await service.off_loop(memory, needs, self._parse, body, length, headers)
                memory.take(codec.bytes_of(inputs))
            else:
                # Binary data is copied unless it happens to be aligned.
                if length and service.budget.limit:
                    memory.take(len(body) + 3 * length)
                request, inputs = self._parse(body, length, headers)

            if isinstance(request, plain.PlainRequest):
                outputs = await service.infer(inputs, memory, plain.with_query(request.wanted, query))
            else:
                if request.parameters and request.parameters.timeout:
                    ticket.shorten(request.parameters.timeout / 1e6)
                outputs = await service.infer(inputs, memory, read_wanted(request))

            if sum(tensor.size for tensor in outputs.values()) > _LOOP_VALUES:
                binary = isinstance(request, InferenceRequest) and wants_only_binary(request)
                needs = codec.writing_bytes(outputs, binary=binary)
                return await service.off_loop(memory, needs, self._write, request, outputs, version)
            return self._write(request, outputs, version)

    def _parse(
        self, body: bytes, length: int, headers: Headers
    ) -> tuple[InferenceRequest | plain.PlainRequest, Tensors]:
        service = self._service
        if length == 0:
            easy = plain.read_file(body, headers.get(b"content-type", b""), service.signature)
            return easy, easy.inputs
        text = body[:length]
        check_json(text)
        request = parse_request(text)
        if request.inputs is None:
            easy = plain.read_json(text, service.signature, service.max_bytes)
            return easy, easy.inputs
        inputs = read_inputs(request.inputs, memoryview(body)[length:], service.max_bytes)
        return request, inputs

    def _write(
        self, request: InferenceRequest | plain.PlainRequest, outputs: Tensors, version: str | None
    ) -> Reply:
        service = self._service
        if isinstance(request, plain.PlainRequest):
            return Reply(plain.write_answer(request, outputs, service.signature))
        parts = write_response(request, outputs, service.name, version or service.revision)
        if len(parts) == 1:
            return Reply(parts[0])
        return Reply(
            b"".join(parts), 200, b"application/octet-stream", [(_JSON_LENGTH, b"%d" % len(parts[0]))]
        )


def _json_length(body: bytes, headers: Headers) -> int:
    """Goes by the body, not by Content-Type, which `curl -d` sets to a form's and `fetch` to text."""
    declared = headers.get(_JSON_LENGTH)
    if declared is None:
        return len(body) if _STARTS_AS_JSON.match(body) else 0
    if not (declared.isdigit() and len(declared) < 16 and int(declared) <= len(body)):
        raise invalid("Inference-Header-Content-Length must be the size of the JSON at the start of the body")
    return int(declared)


def _require_method(method: str, *allowed: str) -> None:
    if method not in allowed:
        raise RequestError(Status.WRONG_METHOD, f"this route takes {allowed[0]}, not {method}")


def _verdict(key: str, good: bool, **more: str) -> Reply:
    return json_reply({**more, key: good}, 200 if good else 503)
