"""The methods of the gRPC API."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import LINGER_SECONDS
from quantfleet_runtime.serving import codec
from quantfleet_runtime.serving.access_log import log_request
from quantfleet_runtime.serving.admission import Ticket
from quantfleet_runtime.serving.budget import Budget, Holding
from quantfleet_runtime.serving.certificate import Certificate
from quantfleet_runtime.serving.errors import RequestError, invalid
from quantfleet_runtime.serving.grpc_gathering import Gathering
from quantfleet_runtime.serving.grpc_intake import WINDOW_BYTES, Intake
from quantfleet_runtime.serving.grpc_messages import (
    MESSAGES,
    SERVICE,
    read_inputs,
    read_wanted,
    write_response,
)
from quantfleet_runtime.serving.grpc_wire import parsed_bytes, split_raw
from quantfleet_runtime.serving.service import LOOP_BYTES, Service

_Method = Callable[[bytes, Any], Awaitable[bytes]]

_CONNECTION_SECONDS = LINGER_SECONDS - 1
"""A Service balances connections, not calls, so renewing them gives new pods and canaries their share. It is
also the only way to send callers elsewhere before the linger ends: stopping cancels calls on their way."""
_PUBLIC = ("ServerLive", "ServerReady")
_LOOP_VALUES = 4096
_SPLIT_BYTES = 64 << 10
_UNCOUNTED_BYTES = 16 << 10


def new_server(service: Service) -> Any:
    api = _GrpcApi(service)
    methods = {
        "ModelInfer": api.infer,
        "ServerLive": api.query("ServerLive", lambda _: {"live": service.live()}),
        "ServerReady": api.query("ServerReady", lambda _: {"ready": service.ready()}),
        "ServerMetadata": api.query("ServerMetadata", lambda _: service.server_metadata()),
        "ModelReady": api.query("ModelReady", api.model_ready),
        "ModelMetadata": api.query("ModelMetadata", api.model_metadata),
    }
    handlers = {name: api.handler(name, method) for name, method in methods.items()}
    return grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
        options=[
            ("grpc.max_receive_message_length", service.max_bytes),
            ("grpc.max_send_message_length", -1),
            ("grpc.max_connection_age_ms", _CONNECTION_SECONDS * 1000),
            # Only for its own processes, or a second server would silently take half of the calls.
            ("grpc.so_reuseport", int(service.group.size > 1)),
            *_bounds(service.budget),
        ],
    )


def add_port(server: Any, host: str, port: int, certificate: Certificate | None) -> int:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if certificate:
            return int(server.add_secure_port(address, _credentials(certificate)))
        return int(server.add_insecure_port(address))
    except RuntimeError as error:
        raise Failure(
            Cause.INVALID_SPEC, f"cannot listen for gRPC on {address}; choose another port"
        ) from error


def _credentials(certificate: Certificate) -> Any:
    given = None

    def if_changed() -> Any:
        """grpc asks before each handshake, from a thread of its own."""
        nonlocal given
        if given is certificate.pair:
            return None
        given = certificate.pair
        return grpc.ssl_server_certificate_configuration([(given.key, given.chain)])

    return grpc.dynamic_ssl_server_credentials(if_changed(), if_changed)


def _bounds(budget: Budget) -> list[tuple[str, int]]:
    if budget.limit is None:
        return []
    return [
        # Probing would widen every call's window to megabytes, read or not.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
        # Nothing else takes an answer back from a caller that does not read. This leaves a call the time
        # for its turn, its message, its work and its answer.
        ("grpc.max_connection_age_grace_ms", int(4 * budget.patience * 1000)),
    ]


def _report(error: RequestError, context: Any) -> bytes:
    error.forget_frames()
    context.set_code(grpc.StatusCode[error.status.grpc])
    context.set_details(error.message)
    return b""


class _GrpcApi:
    """Takes and gives bytes, so that a full queue refuses a message before it is parsed."""

    def __init__(self, service: Service) -> None:
        self._service = service
        limit = service.budget.limit
        self._intake = None if limit is None else Intake(service.budget, limit, service.max_bytes)
        self._gathering = Gathering()

    def handler(self, name: str, method: _Method) -> Any:
        service, read = self._service, self._intake.read if self._intake else _read

        async def answer(data: bytes, context: Any) -> bytes:
            service.has_grpc_callers = True
            try:
                reply = await method(data, context)
            except RequestError as error:
                reply = _report(error, context)
            if len(reply) > _UNCOUNTED_BYTES and not context.done():
                unread = Holding(service.budget)
                unread.resize(2 * len(reply))  # grpc makes a copy.
                context.add_done_callback(lambda _: unread.release())
            if service.draining:
                await service.admission.answering.wait()
            return reply

        async def read_and_answer(_: Any, context: Any) -> bytes:
            try:
                data = await self._gathering.arrive(read(context))
            except RequestError as error:
                if name == "ModelInfer":
                    service.metrics.requests[error.status.outcome].inc()
                return _report(error, context)
            if data is None:
                return _report(invalid("the call has no message"), context)
            return await answer(data, context)

        # The same on the wire, but called before the message is read.
        return grpc.stream_unary_rpc_method_handler(self._logged(name, read_and_answer))

    def _logged(self, name: str, method: _Method) -> _Method:
        token = self._service.token
        if not self._service.access_log or name in _PUBLIC:
            return method

        async def logged(data: Any, context: Any) -> bytes:
            began, status = time.monotonic(), grpc.StatusCode.UNKNOWN
            caller = token.caller(_authorization(context)) if token else None
            # Such as ipv4:10.0.0.1:5000, or ipv6:%5Bfd00::1%5D:5000.
            peer = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
            try:
                reply = await method(data, context)
                status = context.code() or grpc.StatusCode.OK
                return reply
            except asyncio.CancelledError:
                status = grpc.StatusCode.CANCELLED
                raise
            finally:
                log_request(caller, peer, "gRPC", name, status.name, began)

        return logged

    async def infer(self, data: bytes, context: Any) -> bytes:
        service = self._service
        with Ticket(service.admission) as ticket:
            self._authenticate(context)
            ticket.hold(len(data))
            await self._gathering.wait()
            memory = ticket.memory
            if self._intake:
                memory.take(parsed_bytes(data) if len(data) > _UNCOUNTED_BYTES else 2 * len(data))
            rest, raw = split_raw(data) if len(data) > _SPLIT_BYTES else (data, None)
            request = _parse("ModelInferRequest", rest)
            service.require_model(request.model_name, request.model_version)
            service.require_working_engine()
            if (remaining := context.time_remaining()) is not None:
                ticket.shorten(remaining)
            if "timeout" in request.parameters:
                given = request.parameters["timeout"]
                if (microseconds := given.int64_param or given.uint64_param) > 0:
                    ticket.shorten(microseconds / 1e6)

            if len(data) > LOOP_BYTES and not request.raw_input_contents:
                inputs = await service.off_loop(memory, len(data), read_inputs, request, service.max_bytes)
            else:
                inputs = read_inputs(request, service.max_bytes, raw)
            outputs = await service.infer(inputs, memory, read_wanted(request))
            if not request.raw_input_contents and sum(t.size for t in outputs.values()) > _LOOP_VALUES:
                needs = codec.writing_bytes(outputs, binary=False)
                return await service.off_loop(
                    memory, needs, write_response, request, outputs, service.revision
                )
            if self._intake:
                memory.take(codec.writing_bytes(outputs, binary=True))
            return write_response(request, outputs, service.revision)

    def query(self, name: str, answer: Callable[[Any], dict[str, Any]]) -> _Method:
        async def method(data: bytes, context: Any) -> bytes:
            if name not in _PUBLIC:
                self._authenticate(context)
            if self._intake and len(data) > LOOP_BYTES:
                raise invalid(f"the message is too large for a {name}Request")
            response = MESSAGES[f"{name}Response"](**answer(_parse(f"{name}Request", data)))
            serialized: bytes = response.SerializeToString()
            return serialized

        return method

    def model_ready(self, request: Any) -> dict[str, Any]:
        self._service.require_model(request.name, request.version)
        return {"ready": self._service.ready()}

    def model_metadata(self, request: Any) -> dict[str, Any]:
        self._service.require_model(request.name, request.version)
        return self._service.model_metadata()

    def _authenticate(self, context: Any) -> None:
        if self._service.token:
            self._service.authenticate(_authorization(context))


async def _read(context: Any) -> bytes | None:
    message = await context.read()
    return None if message is grpc.aio.EOF else bytes(message)


def _authorization(context: Any) -> bytes:
    sent: str = dict(context.invocation_metadata() or ()).get("authorization", "")
    return sent.encode()


def _parse(name: str, data: bytes) -> Any:
    try:
        return MESSAGES[name].FromString(data)
    except DecodeError:
        raise invalid(f"the message is not a {name}") from None
