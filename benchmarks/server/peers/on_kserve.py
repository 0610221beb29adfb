"""KServe, with its access and latency logs off."""

import logging
from typing import Any

import predictor
from kserve import InferOutput, InferResponse, Model, ModelServer


class Served(Model):  # type: ignore[misc]
    async def predict(self, payload: Any, headers: Any = None, response_headers: Any = None) -> Any:
        given = payload.inputs[0]
        y = (
            predictor.from_text(given.data[0])
            if given.name == "text"
            else predictor.from_tensor(given.as_numpy())
        )
        output = InferOutput("y", list(y.shape), "FP32", y.ravel().tolist())
        return InferResponse(payload.id or "0", self.name, [output])


model = Served("model")
model.ready = True
server = ModelServer(
    http_port=predictor.HTTP_PORT, grpc_port=predictor.GRPC_PORT, enable_latency_logging=False
)
logging.disable(logging.INFO)
server.start([model])
