"""The methods of the gRPC API."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.serving.admission import Ticket
from quantfleet_runtime.serving.errors import RequestError, invalid
from quantfleet_runtime.serving.grpc_messages import (
    MESSAGES,
    SERVICE,
    read_inputs,
    read_wanted,
    write_response,
)
from quantfleet_runtime.serving.service import LOOP_BYTES, Service

_Method = Callable[[bytes, Any], Awaitable[bytes]]

_CONNECTION_SECONDS = 60
"""A Service balances connections, not calls. Renewing them gives new pods and canaries their share."""
_LOOP_VALUES = 4096


async def start_grpc(service: Service, host: str, port: int) -> tuple[Any, int]:
    """The running server, and its port."""
    api = _GrpcApi(service)
    methods = {
        "ModelInfer": api.infer,
        "ServerLive": api.query("ServerLive", lambda _: {"live": service.live()}, public=True),
        "ServerReady": api.query("ServerReady", lambda _: {"ready": service.ready()}, public=True),
        "ServerMetadata": api.query("ServerMetadata", lambda _: service.server_metadata()),
        "ModelReady": api.query("ModelReady", api.model_ready),
        "ModelMetadata": api.query("ModelMetadata", api.model_metadata),
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(_reporting(m)) for name, m in methods.items()}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
        options=[
            ("grpc.max_receive_message_length", service.max_bytes),
            ("grpc.max_send_message_length", -1),
            ("grpc.max_connection_age_ms", _CONNECTION_SECONDS * 1000),
            # Or a second server on the same port would silently take half of the calls.
            ("grpc.so_reuseport", 0),
        ],
    )
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        bound: int = server.add_insecure_port(address)
    except RuntimeError as error:
        raise Failure(
            Cause.INVALID_SPEC, f"cannot listen for gRPC on {address}; choose another port"
        ) from error
    await server.start()
    return server, bound


def _reporting(method: _Method) -> _Method:
    async def handle(data: bytes, context: Any) -> bytes:
        try:
            return await method(data, context)
        except RequestError as error:
            context.set_code(grpc.StatusCode[error.status.grpc])
            context.set_details(error.message)
            return b""

    return handle


class _GrpcApi:
    """Takes and gives bytes, so that a full queue refuses a message before it is parsed."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def infer(self, data: bytes, context: Any) -> bytes:
        service = self._service
        with Ticket(service.admission) as ticket:
            self._authenticate(context)
            ticket.hold(len(data))
            request = _parse("ModelInferRequest", data)
            service.require_model(request.model_name, request.model_version)
            service.require_working_engine()
            if (remaining := context.time_remaining()) is not None:
                ticket.shorten(remaining)
            if "timeout" in request.parameters:
                given = request.parameters["timeout"]
                if (microseconds := given.int64_param or given.uint64_param) > 0:
                    ticket.shorten(microseconds / 1e6)

            if len(data) > LOOP_BYTES and not request.raw_input_contents:
                inputs = await service.off_loop(read_inputs, request, service.max_bytes)
            else:
                inputs = read_inputs(request, service.max_bytes)
            outputs = await service.infer(inputs, read_wanted(request))
            if not request.raw_input_contents and sum(t.size for t in outputs.values()) > _LOOP_VALUES:
                return await service.off_loop(write_response, request, outputs, service.revision)
            return write_response(request, outputs, service.revision)

    def query(self, name: str, answer: Callable[[Any], dict[str, Any]], *, public: bool = False) -> _Method:
        async def method(data: bytes, context: Any) -> bytes:
            if not public:
                self._authenticate(context)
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
            metadata = dict(context.invocation_metadata() or ())
            self._service.authenticate(metadata.get("authorization", "").encode())


def _parse(name: str, data: bytes) -> Any:
    try:
        return MESSAGES[name].FromString(data)
    except DecodeError:
        raise invalid(f"the message is not a {name}") from None
