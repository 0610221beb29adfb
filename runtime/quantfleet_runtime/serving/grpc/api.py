"""The methods of the gRPC API."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from quantfleet_runtime.serving import codec
from quantfleet_runtime.serving.access_log import log_request
from quantfleet_runtime.serving.admission import Ticket
from quantfleet_runtime.serving.asgi import decompress
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.grpc.call import Call
from quantfleet_runtime.serving.grpc.messages import (
    MESSAGES,
    SERVICE,
    read_inputs,
    read_wanted,
    write_response,
)
from quantfleet_runtime.serving.grpc.wire import parsed_bytes, split_raw
from quantfleet_runtime.serving.service import LOOP_BYTES, Service

_INFER = "ModelInfer"
_PUBLIC = ("ServerLive", "ServerReady")
_LOOP_VALUES = 4096
_SPLIT_BYTES = 64 << 10
_UNCOUNTED_BYTES = 16 << 10


class GrpcApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._queries: dict[str, Callable[[Any], dict[str, Any]]] = {
            "ServerLive": lambda _: {"live": service.live()},
            "ServerReady": lambda _: {"ready": service.ready()},
            "ServerMetadata": lambda _: service.server_metadata(),
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
        }
        self._methods: dict[str | None, str] = {f"/{SERVICE}/{m}": m for m in (_INFER, *self._queries)}

    async def __call__(self, call: Call) -> None:
        service, began, method = self._service, time.monotonic(), self._methods.get(call.path)
        status = Status.ABANDONED.grpc
        try:
            reply = await self._reply(method, call)
            status = reply.status.grpc if isinstance(reply, RequestError) else "OK"
        finally:
            if service.access_log and method not in (None, *_PUBLIC):
                caller = service.token.caller(call.authorization) if service.token else None
                log_request(caller, call.peer, "gRPC", method, status, began)
        with suppress(RequestError):  # The caller left, or was too slow to read.
            await (call.refuse(reply) if isinstance(reply, RequestError) else call.answer(reply))

    async def _reply(self, method: str | None, call: Call) -> bytes | RequestError:
        try:
            if method is None:
                raise RequestError(
                    Status.WRONG_METHOD, f"the methods are {', '.join(self._methods.values())}"
                )
            await call.begin(self._service.max_bytes)
            return await (self._infer(call) if method == _INFER else self._query(method, call))
        except RequestError as error:
            error.forget_frames()
            return error

    async def _infer(self, call: Call) -> bytes:
        service = self._service
        with Ticket(service.admission) as ticket:
            service.authenticate(call.authorization)
            if (seconds := call.timeout()) is not None:
                ticket.shorten(seconds)
            ticket.begin_receiving(call.size)
            data = await call.read(ticket.hold)
            ticket.end_receiving()
            if call.encoding:
                data = await service.decompress(data, call.encoding, ticket)
            memory, limited = ticket.memory, service.budget.limit is not None
            if limited:
                memory.take(parsed_bytes(data) if len(data) > _UNCOUNTED_BYTES else 2 * len(data))
            rest, raw = split_raw(data) if len(data) > _SPLIT_BYTES else (data, None)
            request = _parse("ModelInferRequest", rest)
            service.require_model(request.model_name, request.model_version)
            service.require_working_engine()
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
            if limited:
                memory.take(codec.writing_bytes(outputs, binary=True))
            return write_response(request, outputs, service.revision)

    async def _query(self, method: str, call: Call) -> bytes:
        if method not in _PUBLIC:
            self._service.authenticate(call.authorization)
        if call.size > LOOP_BYTES:
            raise invalid(f"the message is too large for a {method}Request")
        with call.waiting_for_caller():
            data = await call.read(call.memory.take)
        request = _parse(f"{method}Request", decompress(data, call.encoding or b"identity", LOOP_BYTES))
        serialized: bytes = MESSAGES[f"{method}Response"](
            **self._queries[method](request)
        ).SerializeToString()
        return serialized

    def _model_ready(self, request: Any) -> dict[str, Any]:
        self._service.require_model(request.name, request.version)
        return {"ready": self._service.ready()}

    def _model_metadata(self, request: Any) -> dict[str, Any]:
        self._service.require_model(request.name, request.version)
        return self._service.model_metadata()


def _parse(name: str, data: bytes) -> Any:
    try:
        return MESSAGES[name].FromString(data)
    except DecodeError:
        raise invalid(f"the message is not a {name}") from None
