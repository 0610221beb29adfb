"""grpc.aio alone, which KServe and MLServer use: it takes a message, and does nothing with it."""

import gc
import sys

import grpc
import uvloop


async def infer(message: bytes, context: object) -> bytes:
    return b"answer"


async def main() -> None:
    handlers = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)]
    )
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    await server.start()
    gc.freeze()
    await server.wait_for_termination()


uvloop.run(main())
