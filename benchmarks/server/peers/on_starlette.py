"""The least that a Python server can do with a binary tensor: no validation, queue or metrics."""

from typing import Any

import msgspec
import numpy as np
import predictor
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route


async def infer(request: Any) -> Any:
    body = await request.body()
    length = int(request.headers["inference-header-content-length"])
    shape = msgspec.json.decode(body[:length])["inputs"][0]["shape"]
    y = predictor.from_tensor(np.frombuffer(body, np.uint8, offset=length).reshape(shape))
    output = {"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.ravel().tolist()}
    return Response(msgspec.json.encode({"outputs": [output]}), media_type="application/json")


async def ready(request: Any) -> Any:
    return Response()


routes = [Route("/v2/models/model/infer", infer, methods=["POST"]), Route("/v2/models/model/ready", ready)]
uvicorn.run(Starlette(routes=routes), port=predictor.HTTP_PORT, log_level="error", proxy_headers=False)
