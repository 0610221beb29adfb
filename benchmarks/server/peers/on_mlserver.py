"""MLServer, in one process, with its access log and compression off."""

import logging
from typing import Any

import predictor
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Served(MLModel):  # type: ignore[misc]
    async def predict(self, payload: Any) -> Any:
        given = payload.inputs[0]
        if given.name == "text":
            y = predictor.from_text(given.data[0])
        else:
            y = predictor.from_tensor(NumpyCodec.decode_input(given))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


async def main() -> None:
    settings = Settings(
        debug=False,
        gzip_enabled=False,
        parallel_workers=0,
        host="127.0.0.1",
        http_port=predictor.HTTP_PORT,
        grpc_port=predictor.GRPC_PORT,
        metrics_port=predictor.GRPC_PORT + 1,
    )
    server = MLServer(settings)
    logging.disable(logging.INFO)
    await server.start([ModelSettings(name="model", implementation=Served)])


if __name__ == "__main__":
    uvloop.run(main())
